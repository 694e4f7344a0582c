//! Consistent lists of one cluster's declarations.

use futures::future::try_join_all;
use taintsync_api::Kind;
use taintsync_core::model::Scope;

use super::shared::Shared;
use crate::{
    client::{CallError, Listing, WatchEvent},
    engine::{ConsistentRead, Input},
    watched::{FetchedUids, Filter, Query, WatchedKind, list_query},
};

/// Lists the Machines, and then the other kinds at the same resourceVersion. So a taint that moves from one kind to
/// another appears in at least one list.
pub(super) async fn read_declarations(
    shared: &Shared,
    scope: &Scope,
    mut queries: Vec<Query>,
    crds: Option<Vec<WatchedKind>>,
) -> Result<ConsistentRead, CallError> {
    let list = async |query: Query, exact_version| {
        let listing = list_query(&shared.management, scope, shared.settings.mode, &query, exact_version).await?;
        Ok::<_, CallError>((query, listing))
    };
    let is_machine = |query: &mut Query| matches!(query.served.kind, WatchedKind::Declarations(_, Kind::Machine));
    let machine_queries: Vec<_> = queries.extract_if(.., is_machine).collect();
    let mut listings = try_join_all(machine_queries.into_iter().map(|query| list(query, None))).await?;
    let exact_version = listings.iter().map(|(_, listing)| listing.resource_version).max();
    listings.extend(try_join_all(queries.into_iter().map(|query| list(query, exact_version))).await?);
    // After the lists, because a namespace or CRD gets its deletionTimestamp before its objects are deleted.
    let uids = match crds {
        Some(crds) => Some(FetchedUids::fetch(&shared.management, &scope.namespace, crds).await?),
        None => None,
    };
    Ok(ConsistentRead { listings, uids })
}

/// Returns the inputs that fill a restarted engine's cache. The shared watches would have to relist for all clusters.
pub(super) async fn list_cluster_objects(shared: &Shared, scope: &Scope) -> Result<Vec<Input>, CallError> {
    let mut inputs = Vec::new();
    for kind in WatchedKind::all(&shared.settings) {
        let is_relevant = scope.cluster_name.is_some() || !kind.is_only_for_workload_clusters();
        let listing = match kind.discover(&shared.management).await?.filter(|_| is_relevant) {
            Some(served) => {
                list_query(
                    &shared.management,
                    scope,
                    shared.settings.mode,
                    &Query { served, filter: Filter::All },
                    None,
                )
                .await?
            }
            None => Listing::empty(),
        };
        inputs.push(Input::Objects(kind, WatchEvent::Listed(listing)));
    }
    Ok(inputs)
}
