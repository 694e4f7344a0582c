//! Executes the engine's requests.

use chrono::Utc;
use k8s_openapi::api::{
    admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    core::v1::Event as KubernetesEvent,
};
use serde_json::json;
use taintsync_api::policy;
use taintsync_core::{drain::EvictionOutcome, index::LookupError, model::Scope};
use tokio::sync::OwnedSemaphorePermit;

use super::{consistent_read::read_declarations, shared::Shared, workloads};
use crate::{
    client::{ApiClient, CallError, Collection, patch_node},
    engine::{Event, Reply, Request},
};

/// `node_client` is for the cluster that has the Nodes, if it is connected. A write comes with its `permit`.
pub(super) async fn execute(
    request: Request,
    permit: Option<OwnedSemaphorePermit>,
    shared: &Shared,
    scope: &Scope,
    node_client: Option<&ApiClient>,
) -> Reply {
    let node_client = node_client.ok_or_else(|| CallError::Connection("there is no connection".into()));
    match request {
        Request::PatchNode { node, update, precondition } => {
            Reply::PatchNode(async { patch_node(node_client?, &node, &update, precondition, permit).await }.await)
        }
        Request::Evict(eviction) => Reply::Evict(match node_client {
            Ok(client) => workloads::evict(client, &eviction).await,
            Err(error) => EvictionOutcome::Refused(error.to_string()),
        }),
        Request::PatchObject { id, served, kind, patch } => Reply::PatchObject(
            shared.management.patch(&served.collection(Some(&scope.namespace)), &id.name, kind, &patch).await,
        ),
        Request::ConsistentRead { queries, crds } => {
            Reply::ConsistentRead(read_declarations(shared, scope, queries, crds).await)
        }
        Request::MaxNodeVersion { selector } => {
            let nodes = Collection::nodes().with_labels(&selector);
            Reply::MaxNodeVersion(async { node_client?.get_max_object_version(&nodes).await }.await)
        }
        Request::Lookup(lookup) => Reply::Lookup(match node_client {
            Ok(client) => workloads::look_up(client, lookup).await,
            Err(error) => Err(LookupError::Failed(error.to_string())),
        }),
        Request::EnsurePolicy => {
            let domain = shared.settings.rules(scope).conventions.names().domain;
            Reply::EnsurePolicy(async { ensure_policy(node_client?, domain).await }.await)
        }
        Request::CreateEvent(event) => {
            let client = if event.is_for_declaration() { Ok(&shared.management) } else { node_client };
            Reply::CreateEvent(async { create_event(client?, &event).await }.await)
        }
    }
}

async fn create_event(client: &ApiClient, event: &Event) -> Result<(), CallError> {
    // An Event describes the past, so unlike other writes it can wait.
    let _permit = client.permits.acquire().await;
    let event = event.to_kubernetes(Utc::now());
    client.create(&Collection::of::<KubernetesEvent>(event.metadata.namespace.as_deref()), &json!(event)).await
}

/// Creates the admission policy and its binding if they are missing, and returns true if both existed. An existing one
/// is never updated, since an administrator may have changed it on purpose.
async fn ensure_policy(client: &ApiClient, domain: &str) -> Result<bool, CallError> {
    let collections =
        [Collection::of::<ValidatingAdmissionPolicy>(None), Collection::of::<ValidatingAdmissionPolicyBinding>(None)];
    let mut existed = true;
    for (manifest, collection) in policy::manifests_for(domain).iter().zip(&collections) {
        if client.get_metadata(collection, manifest["metadata"]["name"].as_str().unwrap_or_default()).await?.is_none() {
            let _permit = client.permits.acquire().await;
            client.create(collection, manifest).await?;
            existed = false;
        }
    }
    Ok(existed)
}
