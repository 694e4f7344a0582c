//! The conditional write to a Node.

use kube::core::Status;
use taintsync_core::{
    model::{ManagedNodeFields, NodeView},
    reconcile::patch::{Precondition, build_patch},
};

use super::{
    collection::Collection,
    error::CallError,
    request::{ApiClient, PatchKind},
};

pub enum PatchOutcome {
    /// The Node's new resourceVersion.
    Written(u64),
    /// The precondition failed. This is the current Node, or `None` if it is deleted.
    PreconditionFailed(Option<NodeView>),
}

pub(crate) async fn patch_node(
    client: &ApiClient,
    node: &NodeView,
    update: &ManagedNodeFields,
    precondition: Precondition,
    permit: impl Send,
) -> Result<PatchOutcome, CallError> {
    let nodes = Collection::nodes();
    let result = client.patch(&nodes, &node.name, PatchKind::Json, &build_patch(node, update, precondition)).await;
    // The GET below acquires its own.
    drop(permit);
    match result {
        Ok(resource_version) => Ok(PatchOutcome::Written(resource_version)),
        // A failed `test` has the same code as an admission denial, so the current Node decides which it was.
        Err(error) if matches!(error.code(), Some(404 | 409 | 422)) => {
            match client.get::<NodeView>(&nodes, &node.name).await? {
                Some(current) if current.has_same_inputs(node) && !error.has_status(is_failed_test) => Err(error),
                current => Ok(PatchOutcome::PreconditionFailed(current)),
            }
        }
        Err(error) => Err(error),
    }
}

/// Detects a Node that changed and changed back. An admission denial always has a specific message.
fn is_failed_test(status: &Status) -> bool {
    status.message == "the server rejected our request due to an error in our request"
}
