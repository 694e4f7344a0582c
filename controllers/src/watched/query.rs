//! Lists of one cluster's objects, as narrow as each API's selectors allow.

use taintsync_api::{
    Kind,
    names::cluster_api::{CLUSTER_NAME, POOL_NAME},
};
use taintsync_core::{
    index::ClusterIndex,
    model::{Conventions, Mode, Name, Origin, Scope},
};

use super::{
    kind::{ServedKind, WatchedKind},
    object::{KubeconfigSecret, WatchedObject},
};
use crate::client::{ApiClient, CallError, Listing};

/// Up to this many Machines, listing all is as cheap as selecting one.
const MAX_UNFILTERED_MACHINES: usize = 30;
const MAX_LABEL_VALUE_LENGTH: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub served: ServedKind,
    pub filter: Filter,
}

/// Which of a cluster's objects a [`Query`] needs. The result may contain more of them, but never fewer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Filter {
    All,
    Name(Name),
    /// The Machines of Cluster API's MachinePool with this name.
    MachinesOfPool(Name),
    MachinesOfNode {
        name: Name,
        provider_id: Option<String>,
    },
}

/// Returns the queries that list every declaration of the kind `served` that may select one of `nodes`.
pub(crate) fn plan_queries(
    served: ServedKind,
    object_count: usize,
    nodes: &[Name],
    index: &ClusterIndex,
    conventions: &Conventions,
) -> Vec<Query> {
    let filters = match served.kind {
        _ if nodes.is_empty() => Some(Vec::new()),
        WatchedKind::Declarations(origin, Kind::Machine) if object_count > MAX_UNFILTERED_MACHINES => {
            let filters = nodes.iter().map(|node| build_machine_filters(node, origin, index, conventions));
            filters.collect::<Option<Vec<_>>>().map(|filters| filters.concat())
        }
        _ => None,
    };
    filters.unwrap_or_else(|| vec![Filter::All]).into_iter().map(|filter| Query { served, filter }).collect()
}

/// Returns `None` if all Machines must be listed. Only taintsync's Machines have field selectors.
fn build_machine_filters(
    name: &Name,
    origin: Origin,
    index: &ClusterIndex,
    conventions: &Conventions,
) -> Option<Vec<Filter>> {
    let node = index.node(name)?;
    let find_selecting =
        |kind| index.selecting_declarations(name).iter().find(|id| (id.kind, id.origin) == (kind, origin));
    let cached = find_selecting(Kind::Machine).map(|machine| Filter::Name(machine.name.clone()));
    let uncached = match origin {
        // A Node with the startup taint runs nothing that a second Machine could protect, and this keeps a join cheap.
        _ if cached.is_some() && conventions.has_startup_taint(node) => None,
        // A second Machine may declare the taint now, as when a Machine is renamed.
        Origin::Taintsync => Some(Filter::MachinesOfNode { name: name.clone(), provider_id: node.provider_id.clone() }),
        Origin::ClusterApi if cached.is_none() => {
            find_selecting(Kind::MachinePool).map(|pool| Filter::MachinesOfPool(pool.name.clone()))
        }
        _ => None,
    };
    let filters: Vec<_> = cached.into_iter().chain(uncached).collect();
    (!filters.is_empty()).then_some(filters)
}

pub(crate) async fn list_query(
    client: &ApiClient,
    scope: &Scope,
    mode: Mode,
    Query { served, filter }: &Query,
    exact_version: Option<u64>,
) -> Result<Listing<WatchedObject>, CallError> {
    let all = served.collection(Some(&scope.namespace));
    let cluster = scope.cluster_name.as_deref().unwrap_or_default();
    let selections = match (filter, served.kind) {
        (_, WatchedKind::Kubeconfigs) => {
            let secrets = all.with_name(&format!("{cluster}-kubeconfig")).with_labels(CLUSTER_NAME);
            return client.list(&secrets, exact_version, KubeconfigSecret::into_object).await;
        }
        (Filter::Name(name), _) => vec![all.clone().with_name(name)],
        (Filter::MachinesOfPool(pool), _) if pool.len() <= MAX_LABEL_VALUE_LENGTH => {
            vec![all.clone().with_labels(&format!("{POOL_NAME}={pool}"))]
        }
        (Filter::MachinesOfNode { name, provider_id }, _) => all.select_machines_of(name, provider_id.as_deref()),
        (Filter::All, WatchedKind::Clusters) => vec![all.clone().with_name(cluster)],
        (Filter::MachinesOfPool(_), _) | (Filter::All, WatchedKind::Declarations(Origin::Custom(_), _)) => {
            vec![all.clone()]
        }
        // Cluster API's webhook sets this label, but it may not be installed.
        (Filter::All, WatchedKind::Declarations(Origin::ClusterApi, _)) => {
            [format!("{CLUSTER_NAME}={cluster}"), format!("!{CLUSTER_NAME}")]
                .map(|labels| all.clone().with_labels(&labels))
                .into()
        }
        (Filter::All, _) => vec![all.clone().with_field("spec.clusterName", cluster)],
    };
    let decode =
        |object| Some(WatchedObject::decode(served.kind, mode, &object)).filter(|object| object.scope == *scope);
    client.list_union(&selections, &all, exact_version, decode).await
}
