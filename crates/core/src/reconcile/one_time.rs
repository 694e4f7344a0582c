//! Taints with `propagation: OnInitialization`, which are set at most once and never restored.

use taintsync_api::Effect;

use super::{context::ReconcilePass, node_phase::NodePhase, taint_diff::TaintDiff};
use crate::{
    drain,
    index::{DesiredTaint, LookupError},
    model::{Cause, Profile, Taint},
    support::time,
};

enum Attempt {
    Set,
    Skipped,
    /// A later write can still set it.
    Postponed,
}

pub(super) fn sync_taint<'a>(diff: &mut TaintDiff<'a>, desired: DesiredTaint<'a>) {
    let (node, taint_id, conventions) = (diff.node, desired.id(), &diff.context.rules.conventions);
    let current = diff.current_taint(taint_id);
    if let Some(current) = current {
        update_overdue_time(diff, current);
    }
    if diff.previously_managed.remove(&taint_id) {
        // Its propagation was `Always` before. It stays on the Node, but is no longer managed.
        return if diff.is_complete() { diff.set_once.push(taint_id) } else { diff.keep_managed(taint_id) };
    }

    // Cluster API removes its startup taint from a MachinePool's Node by writing back the taints that it had read. So
    // a taint of ours that disappears together with that one was overwritten by accident, and is set again.
    let mut managers = diff.desired.declarations.iter().filter_map(|each| each.external_manager.as_ref());
    let is_overwritable = node.has_cluster_api_startup_taint() && managers.any(|manager| manager.overwrites_taints);
    let was_overwritable = diff.provenance.previous().is_some_and(|old| old.overwritable_taints.contains(&taint_id));
    let was_overwritten = was_overwritable && !is_overwritable && current.is_none();

    let has_set_once_annotation = conventions.profile != Profile::ClusterApi;
    let was_set =
        has_set_once_annotation && node.managed.taint_ids_in(conventions.names.set_once).any(|id| id == taint_id);
    let is_due = diff.phase.is_initializing()
        || (diff.phase == NodePhase::RecentlyInitialized && diff.provenance.has_new_declarer(desired));

    match if was_overwritten || (is_due && !was_set) { try_set_taint(diff, desired) } else { Attempt::Skipped } {
        Attempt::Set => {
            diff.set_once.push(taint_id);
            diff.provenance.overwritable_taints.extend(is_overwritable.then_some(taint_id));
        }
        Attempt::Postponed if was_overwritten => diff.provenance.overwritable_taints.push(taint_id),
        Attempt::Postponed => diff.provenance.postpone_declarers(desired),
        Attempt::Skipped if was_overwritable && is_overwritable && current.is_some() => {
            diff.provenance.overwritable_taints.push(taint_id);
        }
        Attempt::Skipped if current.is_none() && !was_set && has_set_once_annotation => {
            diff.report(desired, &Cause::OneTimeTaintSkipped(node.name.clone(), taint_id.into()));
        }
        Attempt::Skipped => {}
    }
}

fn try_set_taint<'a>(diff: &mut TaintDiff<'a>, desired: DesiredTaint<'a>) -> Attempt {
    let (taint_id, taint) = (desired.id(), Taint::from(desired.taint));
    let current = diff.current_taint(taint_id);
    if current.is_some_and(|current| current.has_value_of(desired.taint)) {
        return Attempt::Set;
    }
    let managers = &diff.other_managers;
    if managers.check_exclusive(taint_id).or_else(|| current.and(managers.check_shared(taint_id))).is_some() {
        return Attempt::Skipped;
    }
    if diff.context.pass == ReconcilePass::Provisional && (current.is_some() || taint.effect == Effect::NoExecute) {
        return Attempt::Postponed;
    }
    if let Some(cause) = diff.find_blocking_freeze(desired) {
        diff.report(desired, &cause);
        return Attempt::Postponed;
    }
    // No Node is drained for a one-time taint: it is set only if it deletes no Pod.
    if diff.desired.paced_taint(taint_id).is_some() {
        match drain::needs_drain(diff.node, &taint, diff.phase.is_initializing(), diff.reader) {
            Ok(false) => {}
            Ok(true) => return Attempt::Skipped,
            Err(error) => {
                // Writing the rest would end the initialization, and so skip this taint permanently.
                diff.decision.awaits_lookup = true;
                let message = format!("Node {} waits for {taint_id}: {error}", diff.node.name);
                match error {
                    LookupError::Pending => {}
                    LookupError::Forbidden(_) => diff.report(desired, &Cause::DrainBlocked(message)),
                    LookupError::Failed(_) => diff.report(desired, &Cause::DrainWaiting(message)),
                }
                return Attempt::Postponed;
            }
        }
    }
    diff.set_taint(taint);
    Attempt::Set
}

/// Lowers `Decision::overdue_at` to when `taint` will have been on the Node for the initialization window.
pub(super) fn update_overdue_time(diff: &mut TaintDiff<'_>, taint: &Taint) {
    let added_at = taint.time_added.as_deref().map_or(diff.node.created_at, time::parse);
    let overdue_at = time::saturating_add(added_at, diff.context.rules.initialization_window);
    diff.decision.overdue_at = diff.decision.overdue_at.into_iter().chain([overdue_at]).min();
}
