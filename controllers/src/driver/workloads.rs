//! Executes the engine's lookups and evictions.

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Pod};
use serde_json::json;
use taintsync_core::{
    drain::{Eviction, EvictionOutcome},
    index::LookupResult,
    model::PodView,
};

use crate::{
    client::{ApiClient, CallError, Collection, is_webhook_denial},
    engine::{Lookup, LookupResponse},
};

pub(super) async fn look_up(client: &ApiClient, lookup: Lookup) -> LookupResult<LookupResponse> {
    match lookup {
        Lookup::PodsOn(node) => list_pods_on(client, &node)
            .await
            .map(LookupResponse::Pods)
            .map_err(|error| error.to_lookup_error("list pods")),
        Lookup::DaemonSet(workload) => {
            let result = client.get(&Collection::of::<DaemonSet>(Some(&workload.namespace)), &workload.name).await;
            result.map(LookupResponse::DaemonSet).map_err(|error| error.to_lookup_error("get daemonsets.apps"))
        }
    }
}

/// The nominated Pods are listed first, so that one that is bound between the two lists is not missed.
async fn list_pods_on(client: &ApiClient, node: &str) -> Result<Vec<PodView>, CallError> {
    let nominated = Collection::of::<Pod>(None).with_field("status.nominatedNodeName", node);
    let mut pods = client.list(&nominated, None, |pod: PodView| (!pod.is_bound()).then_some(pod)).await?.items;
    pods.extend(client.list(&Collection::pods_on(node), None, Some::<PodView>).await?.items);
    Ok(pods)
}

pub(super) async fn evict(client: &ApiClient, eviction: &Eviction) -> EvictionOutcome {
    let Eviction { namespace, name, uid, resource_version, .. } = eviction;
    let preconditions = json!({"uid": uid, "resourceVersion": resource_version.map(|version| version.to_string())});
    let body = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        "deleteOptions": {"preconditions": preconditions},
    });
    let Err(error) = client.evict(&Collection::of::<Pod>(Some(namespace)), name, &body).await else {
        return EvictionOutcome::Evicted;
    };
    match &error {
        CallError::Budget(_) => EvictionOutcome::RefusedByPdb,
        CallError::Refused(status) if is_webhook_denial(status) => EvictionOutcome::Refused(error.to_string()),
        CallError::Refused(status) if status.is_not_found() => EvictionOutcome::NotFound,
        CallError::Refused(status) if status.is_conflict() => EvictionOutcome::PreconditionFailed,
        // Admission and PDBs answer 403 too, and only the message identifies the authorizer.
        CallError::Refused(status) if status.is_forbidden() && status.message.contains("cannot create resource") => {
            EvictionOutcome::Forbidden
        }
        // Admission precedes the deletion, so this 500 is certain to have had no effect.
        CallError::Refused(status) if status.message.contains("failed calling webhook") => {
            EvictionOutcome::Refused(error.to_string())
        }
        CallError::Refused(status) if (400..500).contains(&status.code) => EvictionOutcome::Refused(error.to_string()),
        CallError::Throttled { .. } | CallError::NotLeading => EvictionOutcome::Refused(error.to_string()),
        _ => EvictionOutcome::Unknown(error.to_string()),
    }
}
