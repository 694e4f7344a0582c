//! Decides whether and what to write to a declaration's status.
//!
//! A status waits only for its own Nodes. A transient state is written only if it lasts, and progress is rate-limited.

use std::time::{Duration, Instant};

use serde_json::Value;
use taintsync_api::{Kind, v1beta2::Reason};
use taintsync_core::{
    model::{Cause, TaintSource},
    status::{DeclarationStatus, build_conditions, compute_status},
};

use super::{
    cache::ClusterCache,
    context::{Context, Timer},
    event::Event,
    node_reconciler::NodeReconciler,
    protocol::{Command, ReportUpdate},
    watch_catch_up::WatchCatchUp,
};
use crate::watched::{CachedObject, ServedKind, StatusSink};

/// Groups that roll out together share this interval between progress updates, which would otherwise compete with
/// their Nodes' writes.
const SHARED_PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const MIN_PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PROGRESS_INTERVAL: Duration = Duration::from_secs(15);
/// A group's status is computed at most this often, unless it is edited.
const RECOMPUTE_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct StatusInputs<'a> {
    pub(super) cache: &'a ClusterCache,
    pub(super) reconciler: &'a NodeReconciler,
    pub(super) catch_up: &'a mut WatchCatchUp,
    /// Applies to every declaration of the cluster.
    pub(super) cluster_cause: Option<Cause>,
}

/// The state for one object.
#[derive(Default)]
pub(super) struct StatusWriter {
    /// When to write its progress, if it is still rolling out by then.
    pub(super) progress_due_at: Option<Instant>,
    pub(super) recompute_at: Option<Instant>,
    /// The cause in the last Event, for an object whose status we do not write.
    last_event: Option<Box<Cause>>,
}

pub(super) struct StatusPatch {
    pub(super) patch: Value,
    pub(super) status: DeclarationStatus,
    /// Set if the reason changes.
    pub(super) event: Option<Event>,
}

/// Returns true if someone may be waiting for `object` to report `Applied` for its current generation.
pub(super) fn awaits_applied(object: &CachedObject) -> bool {
    match &object.status {
        StatusSink::Subresource(observed) => observed.taints_applied() != Some((Reason::Applied, object.generation)),
        StatusSink::Report => true,
        StatusSink::None => false,
    }
}

impl StatusWriter {
    /// Returns the patch for the `status` subresource. An object without one gets a report or an Event here instead.
    pub(super) fn sync_status(
        &mut self,
        served: ServedKind,
        object: &CachedObject,
        inputs: &mut StatusInputs<'_>,
        cx: &mut Context,
    ) -> Option<StatusPatch> {
        let status = self.compute_if_due(object, inputs, cx)?;
        let (cache, cause, generation) = (inputs.cache, &status.cause, object.generation);
        let build_event = || Event::for_declaration(served, &cache.scope.namespace, object, cause);
        let StatusSink::Subresource(observed) = &object.status else {
            let event_cause = needs_event(object, cause).then(|| Box::new(cause.clone()));
            cx.events.extend((event_cause.is_some() && event_cause != self.last_event).then(build_event));
            self.last_event = event_cause;
            if let StatusSink::Report = object.status {
                let (id, uid, are_nodes_listed) =
                    (object.declaration.id.clone(), object.uid.clone(), cache.nodes.is_listed());
                let status = Box::new(status);
                cx.commands.push(Command::Report(ReportUpdate::Set { id, uid, generation, status, are_nodes_listed }));
            }
            return None;
        };
        let conditions = build_conditions(cause, generation, cx.now.wall);
        let diff = observed.diff(&conditions, cache.nodes.is_listed().then_some(&status), generation)?;
        let mut patch = object.build_conditional_patch(Value::Null);
        patch["status"] = diff;
        let has_new_reason = get_observed_reason(object).unwrap_or(Reason::Applied) != cause.reason();
        Some(StatusPatch { patch, event: (has_new_reason && !cause.is_transient()).then(build_event), status })
    }

    /// Returns `None`, and sets the object's timer, while it is rolling out and no progress update is due.
    fn compute_if_due(
        &mut self,
        object: &CachedObject,
        inputs: &mut StatusInputs<'_>,
        cx: &mut Context,
    ) -> Option<DeclarationStatus> {
        let StatusInputs { cache, reconciler, .. } = *inputs;
        let (declaration, id, now) = (&*object.declaration, &object.declaration.id, cx.now.instant);
        let is_progress_due = self.progress_due_at.is_some_and(|due_at| due_at <= now);
        let mut defer = || {
            let group_count = u32::try_from(reconciler.queued_group_count()).unwrap_or(u32::MAX);
            let interval = (SHARED_PROGRESS_INTERVAL * group_count).clamp(MIN_PROGRESS_INTERVAL, MAX_PROGRESS_INTERVAL);
            cx.timers.set(&Timer::Object(id.clone()), Some(*self.progress_due_at.get_or_insert(now + interval)));
            None
        };
        // Nodes are written in name order, so an unfinished one is found soonest from the end.
        let mut nodes = cache.index.selected_nodes(id).rev().chain(cache.index.former_nodes(id).rev());
        if !is_progress_due && inputs.cluster_cause.is_none() && nodes.any(|node| !reconciler.is_idle(node)) {
            return defer();
        }
        let cluster_cause = inputs.cluster_cause.as_ref();
        let mut status =
            compute_status(&cache.index, declaration, &cache.rules, cluster_cause, |node| reconciler.diagnostics(node));
        if status.cause.reason() == Reason::Applied && !inputs.catch_up.ensure_caught_up(declaration, &cache.index) {
            status.cause = Cause::WriteInProgress;
        }
        let is_still_rolling_out =
            status.cause.reason() == Reason::RollingOut && get_observed_reason(object) == Some(Reason::RollingOut);
        if !is_progress_due && (status.cause.is_transient() || is_still_rolling_out) {
            return defer();
        }
        self.progress_due_at = None;
        if id.kind != Kind::Machine && !status.cause.is_transient() {
            self.recompute_at = Some(now + RECOMPUTE_INTERVAL);
        }
        Some(status)
    }
}

fn get_observed_reason(object: &CachedObject) -> Option<Reason> {
    let StatusSink::Subresource(observed) = &object.status else { return None };
    observed.taints_applied().map(|(reason, _)| reason)
}

/// For an object whose status we do not write, Events report errors and waits.
fn needs_event(object: &CachedObject, cause: &Cause) -> bool {
    match cause.reason() {
        Reason::Invalid => true,
        Reason::Applied | Reason::Paused => false,
        _ => !cause.is_transient() && object.declaration.taint_source != TaintSource::Unspecified,
    }
}
