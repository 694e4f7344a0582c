//! The four reasons to remove a taint: it is no longer declared, is in `absentTaints`, is lifted, or is the startup taint.

use taintsync_api::{Kind, reserved, v1beta2::Reason};

use super::{context::ReconcilePass, node_predicate, one_time, taint_diff::TaintDiff};
use crate::{
    index::DesiredTaint,
    model::{Cause, Declaration, Diagnostic, Taint, TaintId},
};

/// Removes the managed taints that nothing declares any more. Orphans and deferred removals stay managed. Reserved
/// taints and those of another manager stay on the Node, unmanaged.
pub(super) fn remove_undeclared_taints(diff: &mut TaintDiff<'_>) {
    let mut undeclared: Vec<_> = diff.previously_managed.drain().collect();
    undeclared.sort_unstable();
    for taint_id in undeclared {
        let Some(taint) = diff.current_taint(taint_id) else { continue };
        if reserved::has_reserved_prefix(taint_id.key) || diff.other_managers.check_removal(taint_id).is_some() {
            continue;
        }
        if !is_removed_even_if_orphaned(diff, taint_id)
            && let Some(orphan) = diff.provenance.keep_if_orphaned(taint)
        {
            diff.decision.diagnostics.push(Diagnostic::for_taint(Cause::Orphaned(orphan.clone()), taint.clone(), None));
            report_to_absent_declarers(diff, taint, &Cause::OverriddenByOrphan(orphan.clone()));
            diff.decision.orphans.push(orphan);
            diff.managed.push(taint_id);
        } else if diff.context.pass == ReconcilePass::Provisional
            || diff.desired.is_externally_declared(taint_id)
            || !try_remove_taint(diff, taint, |diff, declaration| {
                diff.provenance.may_have_declared(declaration, taint_id)
            })
        {
            diff.keep_managed(taint_id);
        }
    }
}

/// `absentTaints` removes an orphan, unless it is a group's and the orphan's deleted declaration used to override it.
fn is_removed_even_if_orphaned(diff: &TaintDiff<'_>, taint_id: TaintId<'_>) -> bool {
    diff.desired.absent_taints.iter().find(|(absent, _)| *absent == taint_id).is_some_and(|(_, source)| {
        source.id.kind == Kind::Machine
            || !diff.provenance.was_overriding(taint_id)
            || diff.desired.declarations.iter().any(|declaration| declaration.declares(taint_id))
    })
}

pub(super) fn remove_absent_taints(diff: &mut TaintDiff<'_>) {
    for &(taint_id, source) in &diff.desired.absent_taints {
        let Some(taint) = diff.current_taint(taint_id) else { continue };
        if diff.desired.is_externally_declared(taint_id) || diff.managed.contains(&taint_id) {
            continue;
        }
        match diff.other_managers.check_removal(taint_id) {
            Some(cause) => report_to_absent_declarers(diff, &taint_id.into(), &cause),
            None => drop(try_remove_taint(diff, taint, |_, declaration| declaration.id == source.id)),
        }
    }
}

fn report_to_absent_declarers(diff: &mut TaintDiff<'_>, taint: &Taint, cause: &Cause) {
    let declarers = diff.desired.declarations.iter().filter(|each| each.declares_absent(taint.id()));
    let diagnostics = declarers.map(|each| Diagnostic::for_taint(cause.clone(), taint.clone(), Some(&each.id)));
    diff.decision.diagnostics.extend(diagnostics);
}

/// Removes each taint whose `lift` entries are all satisfied.
pub(super) fn lift_taints(diff: &mut TaintDiff<'_>) {
    let (node, desired) = (diff.node, diff.desired);
    let find_lifts = |taint: &Taint| -> Vec<_> {
        let lifts = desired.declarations.iter().flat_map(|&source| source.lift.iter().map(move |lift| (lift, source)));
        lifts.filter(|(lift, _)| lift.names(&taint.key, taint.effect)).collect()
    };
    let taints: Vec<_> = diff.resulting_taints().filter(|taint| !find_lifts(taint).is_empty()).cloned().collect();
    for taint in taints {
        let (taint_id, lifts) = (taint.id(), find_lifts(&taint));
        let mut unmet = lifts.iter().map(|(lift, _)| node_predicate::list_unmet(&lift.when, node, &taint, diff.reader));
        let cause = if let Some(always) = desired.taint(taint_id).filter(DesiredTaint::is_always) {
            Cause::LiftOfAlwaysTaint(taint_id.into(), always.source.id.clone())
        } else if diff.managed.contains(&taint_id) || desired.is_externally_declared(taint_id) {
            continue;
        } else if let Some(unmet) = unmet.find(|unmet| !unmet.is_empty()) {
            one_time::update_overdue_time(diff, &taint);
            Cause::AwaitingLift { node: node.name.clone(), taint: taint_id.into(), unmet }
        } else if let Some(cause) = diff.other_managers.check_removal(taint_id) {
            cause
        } else {
            try_remove_taint(diff, &taint, |_, _| false);
            continue;
        };
        let diagnostics =
            lifts.iter().map(|(_, source)| Diagnostic::for_taint(cause.clone(), taint.clone(), Some(&source.id)));
        diff.decision.diagnostics.extend(diagnostics);
    }
}

/// Removes the startup taint in the write that sets the last declared taint.
pub(super) fn remove_startup_taint(diff: &mut TaintDiff<'_>) {
    if diff.desired.declarations.is_empty() || diff.has_rejected_taint || !diff.awaiting_drain.is_empty() {
        return;
    }
    let conventions = &diff.context.rules.conventions;
    for taint in diff.node.managed.taints.iter().filter(|taint| conventions.is_startup_taint(taint)) {
        match diff.freeze_cause().or_else(|| diff.other_managers.check_removal(taint.id())) {
            Some(cause) => diff.decision.diagnostics.push(Diagnostic::for_taint(cause, taint.clone(), None)),
            None => diff.remove_taint(taint),
        }
    }
}

/// Removes `taint` and returns true, unless the Node is frozen or its replacement still waits for a drain. A
/// replacement has the same key, or comes from a declaration for which `causes_removal` is true.
fn try_remove_taint<'a>(
    diff: &mut TaintDiff<'a>,
    taint: &Taint,
    causes_removal: impl Fn(&TaintDiff<'a>, &Declaration) -> bool,
) -> bool {
    let is_replacement = |desired: &DesiredTaint<'a>| {
        desired.taint.key == taint.key || diff.desired.declarers(*desired).any(|each| causes_removal(diff, each))
    };
    let deferral = diff.awaiting_drain.iter().map(|paced| paced.desired).find(is_replacement).map(|replacement| {
        let of_replacement = |each: &&Diagnostic| each.taint.as_ref().is_some_and(|it| it.id() == replacement.id());
        let blocker =
            diff.decision.diagnostics.iter().filter(of_replacement).find(|it| it.cause.reason() == Reason::Blocked);
        let replacement = Box::new(replacement.taint.into());
        let deferral = Cause::RemovalDeferred { node: diff.node.name.clone(), taint: taint.clone(), replacement };
        blocker.map(|blocker| Cause::DrainBlocked(format!("{deferral}; {}", blocker.cause))).unwrap_or(deferral)
    });
    let Some(cause) = diff.freeze_cause().or(deferral) else {
        diff.remove_taint(taint);
        return true;
    };
    diff.decision.diagnostics.push(Diagnostic::for_taint(cause, taint.clone(), None));
    false
}
