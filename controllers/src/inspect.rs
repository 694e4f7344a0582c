//! Reads what the controller watches, for the commands that report on a cluster.

use futures::{
    StreamExt,
    future::try_join_all,
    stream::{self},
};
use k8s_openapi::api::core::v1::Secret;
use kube::{Client, core::Status};
use taintsync_api::Kind;
use taintsync_core::{
    decode::{ClusterView, RawObject},
    model::{Cause, NodeView, Origin, Scope, ScopeUids},
};

use crate::{
    client::{
        ApiClient, CallError, Collection, Listing,
        kubeconfig::{self, KubeconfigError},
        list_watch::{WatchStream, Watchable, watch_from},
    },
    settings::Settings,
    watched::{FetchedUids, KubeconfigSecret, WatchedKind, WatchedObject},
};

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    ReadSecret(#[from] CallError),
    #[error(transparent)]
    Kubeconfig(#[from] KubeconfigError),
}

/// An object of a kind that contains declarations.
#[derive(Clone, Debug)]
pub struct DeclarationObject {
    pub origin: Origin,
    pub kind: Kind,
    pub object: RawObject,
}

/// A list, and the events after it. The watch starts when `events` is first polled, and never lists again.
pub struct WatchedList<T> {
    pub items: Vec<T>,
    pub events: WatchStream<T>,
}

impl<T: Send + 'static> WatchedList<T> {
    fn new<Raw: Watchable>(
        client: ApiClient,
        (collection, Listing { resource_version, items }): (Collection, Listing<T>),
        convert: impl Fn(Raw) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let events = stream::once(async move { watch_from(client, collection, resource_version, convert) }).flatten();
        Self { items, events: events.boxed() }
    }
}

pub async fn watch_nodes(client: &ApiClient) -> Result<WatchedList<NodeView>, CallError> {
    let listing = client.list(&Collection::nodes(), None, Some).await?;
    Ok(WatchedList::new(client.clone(), (Collection::nodes(), listing), Some))
}

/// Lists and watches the declarations in `namespace`, or in all. A kind whose CRD is not installed has none.
pub async fn watch_declarations(
    client: &ApiClient,
    settings: &Settings,
    namespace: Option<&str>,
) -> Result<WatchedList<DeclarationObject>, CallError> {
    let lists = settings.mode.kinds().into_iter().map(async |(origin, kind)| {
        let convert = move |object| Some(DeclarationObject { origin, kind, object });
        let list = list_kind(client, WatchedKind::Declarations(origin, kind), namespace, None, convert).await?;
        Ok::<_, CallError>(list.map(|list| WatchedList::new(client.clone(), list, convert)))
    });
    let (items, events): (Vec<_>, Vec<_>) =
        try_join_all(lists).await?.into_iter().flatten().map(|list| (list.items, list.events)).unzip();
    Ok(WatchedList { items: items.into_iter().flatten().collect(), events: stream::select_all(events).boxed() })
}

/// Lists the declarations in `namespace`, or in all. With a `node`, the Machines of other Nodes may be omitted.
pub async fn list_declarations(
    client: &ApiClient,
    settings: &Settings,
    namespace: Option<&str>,
    node: Option<&NodeView>,
) -> Result<Vec<DeclarationObject>, CallError> {
    let lists = settings.mode.kinds().into_iter().map(async |(origin, kind)| {
        let node = node.filter(|_| (origin, kind) == (Origin::Taintsync, Kind::Machine));
        let convert = |object| Some(DeclarationObject { origin, kind, object });
        list_kind(client, WatchedKind::Declarations(origin, kind), namespace, node, convert).await
    });
    Ok(try_join_all(lists).await?.into_iter().flatten().flat_map(|(_, listing)| listing.items).collect())
}

pub async fn fetch_scope_uids(
    client: &ApiClient,
    settings: &Settings,
    namespace: &str,
) -> Result<ScopeUids, CallError> {
    let kinds = settings.mode.kinds().into_iter().map(|(origin, kind)| WatchedKind::Declarations(origin, kind));
    Ok(FetchedUids::fetch(client, namespace, kinds.collect()).await?.into())
}

/// Returns why nothing would be written to a cluster that Cluster API manages.
pub async fn find_cluster_pause(
    client: &ApiClient,
    settings: &Settings,
    scope: &Scope,
) -> Result<Option<Cause>, CallError> {
    if scope.cluster_name.is_none() || !WatchedKind::all(settings).contains(&WatchedKind::Clusters) {
        return Ok(None);
    }
    let convert = |object: RawObject| Some(ClusterView::from(&object)).filter(|cluster| cluster.scope == *scope);
    let clusters = list_kind(client, WatchedKind::Clusters, Some(&scope.namespace), None, convert).await?;
    Ok(ClusterView::find_pause(clusters.as_ref().and_then(|(_, listing)| listing.items.first()), scope))
}

/// Returns a client for a workload cluster, with the controller's restrictions on its kubeconfig.
pub async fn connect(client: &ApiClient, namespace: &str, cluster: &str) -> Result<Client, ConnectError> {
    let secret = client.get(&Collection::of::<Secret>(Some(namespace)), &format!("{cluster}-kubeconfig")).await?;
    let kubeconfig = secret.and_then(KubeconfigSecret::into_object).and_then(WatchedObject::into_kubeconfig);
    Ok(kubeconfig::connect(&kubeconfig.ok_or_else(|| KubeconfigError::Missing(cluster.into()))?).await?)
}

/// Tries each version of `kind`, which unlike discovery needs no permission to read CRDs.
async fn list_kind<T>(
    client: &ApiClient,
    kind: WatchedKind,
    namespace: Option<&str>,
    node: Option<&NodeView>,
    convert: impl Fn(RawObject) -> Option<T>,
) -> Result<Option<(Collection, Listing<T>)>, CallError> {
    for collection in kind.versions().map(|served| served.collection(namespace)) {
        let selections = match node {
            Some(node) => collection.select_machines_of(&node.name, node.provider_id.as_deref()),
            None => vec![collection.clone()],
        };
        match client.list_union(&selections, &collection, None, &convert).await {
            Err(error) if error.has_status(Status::is_not_found) => {}
            result => return result.map(|listing| Some((collection, listing))),
        }
    }
    Ok(None)
}
