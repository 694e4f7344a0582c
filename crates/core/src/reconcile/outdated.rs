//! The outdated-revision taint, which steers Pods away from the Nodes of a MachineSet that is being replaced.

use super::taint_diff::TaintDiff;
use crate::{
    index::DesiredState,
    model::{Profile, Rules, Taint, TaintId},
};

const OUTDATED: TaintId<'static> = TaintId::OUTDATED_REVISION;

/// Without Cluster API it is a managed taint like any other, and so is removed once it is undeclared.
pub(super) fn sync_managed_taint(diff: &mut TaintDiff<'_>) {
    if diff.context.rules.conventions.profile != Profile::Standalone || diff.desired.is_outdated != Some(true) {
        return;
    }
    let is_missing = diff.current_taint(OUTDATED).is_none();
    if is_missing {
        diff.set_taint(OUTDATED.into());
    }
    // One that is present but not managed by us is Cluster API's, and is not adopted.
    if diff.previously_managed.remove(&OUTDATED) || is_missing {
        diff.managed.push(OUTDATED);
    }
}

/// Cluster API sets and removes it without listing it in the managed-taints annotation.
pub(super) fn sync_cluster_api_taint(taints: &mut Vec<Taint>, desired: &DesiredState<'_>, rules: &Rules) {
    match desired.is_outdated.filter(|_| rules.conventions.profile == Profile::ClusterApi) {
        Some(true) if taints.iter().all(|taint| taint.id() != OUTDATED) => taints.push(OUTDATED.into()),
        Some(false) => taints.retain(|taint| taint.id() != OUTDATED),
        _ => {}
    }
}
