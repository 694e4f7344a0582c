//! The patches to a declaration other than its status.

use serde_json::{Value, json};
use taintsync_api::names::{INHERITED_ANNOTATION, cluster_api};

use super::cache::ClusterCache;
use crate::watched::CachedObject;

/// Returns the next merge patch that `object` needs.
pub(super) fn build_next_patch(object: &CachedObject, cache: &ClusterCache) -> Option<Value> {
    let declarations = &cache.declarations;
    if cache.rejection.is_some()
        || declarations.watch_failure().is_some()
        || declarations.find_cluster_pause(&cache.scope).is_some()
    {
        return None;
    }
    build_taints_patch(object, cache)
        .or_else(|| build_managed_fields_patch(object))
        .or_else(|| build_move_label_patch(object, cache))
}

/// In `instead` mode, copies the owner's template taints into a MachineSet or Machine.
fn build_taints_patch(object: &CachedObject, cache: &ClusterCache) -> Option<Value> {
    let declaration = &object.declaration;
    let inherited = cache.index.declarations().compute_inherited_taints(declaration)?;
    let is_in_sync =
        declaration.taints == inherited.taints && declaration.copied_taint_ids() == Some(&inherited.record);
    if is_in_sync || !cache.rules.gates.machine_taint_propagation {
        return None;
    }
    let annotation = Some(&inherited.record).filter(|taint_ids| !taint_ids.is_empty());
    let mut patch = object.build_conditional_patch(json!({"annotations": {INHERITED_ANNOTATION: annotation}}));
    let parent = declaration.id.kind.taints_parent().iter().fold(&mut patch, |value, field| &mut value[field]);
    parent["taints"] = json!(Some(&inherited.taints).filter(|taints| !taints.is_empty()));
    Some(patch)
}

/// Transfers those copies to Cluster API's field manager, so that it can remove them if it takes over again.
fn build_managed_fields_patch(object: &CachedObject) -> Option<Value> {
    Some(object.build_conditional_patch(json!({"managedFields": object.managed_fields_transfer.as_ref()?})))
}

/// Makes `clusterctl move` move the object if, and only if, it is for a workload cluster.
fn build_move_label_patch(object: &CachedObject, cache: &ClusterCache) -> Option<Value> {
    let needs_label = cache.is_workload_cluster();
    (object.has_move_label? != needs_label && !object.is_being_moved && cache.settings.serves_workload_clusters())
        .then(|| object.build_conditional_patch(json!({"labels": {cluster_api::MOVE: needs_label.then_some("")}})))
}
