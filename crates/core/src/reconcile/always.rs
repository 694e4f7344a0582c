//! Taints with `propagation: Always`, which are restored if someone removes them.

use taintsync_api::Effect;

use super::{context::ReconcilePass, taint_diff::TaintDiff};
use crate::{
    drain::{DrainFields, DrainPolicy, DrainRequest},
    index::DesiredTaint,
    model::Cause,
};

pub(super) fn sync_taint<'a>(diff: &mut TaintDiff<'a>, desired: DesiredTaint<'a>) {
    let taint_id = desired.id();
    let was_managed = diff.previously_managed.remove(&taint_id);
    let current = diff.current_taint(taint_id);
    let is_in_sync = current.is_some_and(|taint| taint.has_value_of(desired.taint));
    let exclusive_manager = diff.other_managers.check_exclusive(taint_id);

    let is_managed = if diff.context.pass == ReconcilePass::Provisional {
        let is_harmless = taint_id.effect != Effect::NoExecute && current.is_none() && exclusive_manager.is_none();
        if is_harmless {
            diff.set_taint(desired.taint.into());
        }
        is_harmless || was_managed
    } else if let Some(cause) = exclusive_manager {
        if !is_in_sync {
            reject_taint(diff, desired, &cause);
        }
        false
    } else if is_in_sync {
        // An adopted taint may later be removed, and during a freeze its declaration may be stale.
        let freeze = if was_managed { None } else { diff.freeze_cause() };
        freeze.inspect(|cause| reject_taint(diff, desired, cause)).is_none()
    } else if let Some(current) = current.filter(|_| was_managed)
        && let Some(orphan) = diff.provenance.keep_if_higher_priority(current, desired)
    {
        reject_taint(diff, desired, &Cause::OverriddenByOrphan(orphan.clone()));
        diff.decision.orphans.push(orphan);
        // The orphan's provenance stays, not that of `desired`.
        diff.managed.push(taint_id);
        false
    } else if let Some(cause) = current.and_then(|_| diff.other_managers.check_shared(taint_id)) {
        reject_taint(diff, desired, &cause);
        was_managed
    } else if let Some(paced) = diff.desired.paced_taint(taint_id) {
        diff.awaiting_drain.push(paced);
        was_managed
    } else if let Some(cause) = diff.find_blocking_freeze(desired) {
        reject_taint(diff, desired, &cause);
        was_managed
    } else {
        diff.set_taint(desired.taint.into());
        true
    };
    if is_managed {
        record_managed(diff, desired);
    }
}

/// Asks `drain_policy` which of `diff.awaiting_drain` may be set now, and sets those.
pub(super) fn sync_paced_taints(diff: &mut TaintDiff<'_>, drain_policy: &mut dyn DrainPolicy) -> DrainFields {
    let (missing, freeze) = (std::mem::take(&mut diff.awaiting_drain), diff.freeze_cause());
    let request = DrainRequest {
        node: diff.node,
        desired: diff.desired,
        rules: diff.context.rules,
        now: diff.context.now,
        missing: &missing,
        is_initializing: diff.phase.is_initializing(),
        freeze: freeze.as_ref(),
    };
    let mut drain = drain_policy.decide_drain(&request, diff.reader);
    for paced in missing {
        if drain.ready_taints.iter().any(|taint| taint.id() == paced.desired.id()) {
            diff.set_taint(paced.desired.taint.into());
            record_managed(diff, paced.desired);
        } else {
            diff.awaiting_drain.push(paced);
        }
    }
    diff.decision.awaits_lookup |= drain.awaits_lookup;
    diff.decision.diagnostics.append(&mut drain.diagnostics);
    drain.fields
}

fn record_managed<'a>(diff: &mut TaintDiff<'a>, desired: DesiredTaint<'a>) {
    diff.managed.push(desired.id());
    diff.provenance.record_declarers(desired);
}

fn reject_taint<'a>(diff: &mut TaintDiff<'a>, desired: DesiredTaint<'a>, cause: &Cause) {
    diff.has_rejected_taint = true;
    diff.report(desired, cause);
}
