//! The Node reconciler: it decides each changed Node, and writes it.
//!
//! ```text
//! enqueue --> dirty --reconcile--> WorkQueue --WriteLimiter--> reconcile again --> start_write --> finish_write
//!               ^          |                                                                          |
//!               |          +--> waits for a consistent read, the UIDs, a lookup or its backoff        |
//!               +-------------------------------------------------------------------------------------+
//! ```
//!
//! The second decision is the one that is written, so a change that arrives while the Node is queued takes effect.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use taintsync_api::{Kind, v1beta2::Reason};
use taintsync_core::{
    model::{Cause, Diagnostic, Edit, ManagedNodeFields, Name, NodeView, SharedNodeFields},
    reconcile::{Decision, ReconcilePass, WriteRisk, patch::Precondition},
    status::describe_unselected_node,
};
use tracing::{debug, debug_span, warn};

use super::{
    cache::ClusterCache,
    context::{Context, Timer},
    event::Event,
    gauges::{Gauge, GaugeValues},
    next_step::{NextStep, ReconcileInputs},
    node_state::NodeState,
    protocol::{Command, Metric, Request, RequestId},
    work_queue::{Lane, Priority, QueueEntry, WorkQueue},
    workloads::Workloads,
    write_conflict::ChangeHash,
    write_limiter::{InFlightWrite, WriteLimiter},
    write_summary::WriteSummary,
};
use crate::client::{CallError, PatchOutcome};

/// How many Nodes one poll decides, so that new inputs are handled in between.
const BATCH_SIZE: usize = 128;
/// A write without a reply for this long is reported.
const HUNG_WRITE_THRESHOLD: Duration = Duration::from_secs(5);

/// The diagnostic of a Node that is enqueued or being written.
static WRITE_IN_PROGRESS: Diagnostic = Diagnostic { cause: Cause::WriteInProgress, taint: None, declaration: None };

#[derive(Default)]
pub(super) struct NodeReconciler {
    states: HashMap<Name, NodeState>,
    dirty: BTreeSet<(Priority, Name)>,
    queue: WorkQueue,
    limiter: WriteLimiter<WriteDetails>,
    /// Set from a 429 until the next successful write.
    throttling: Option<Diagnostic>,
    /// The sum of the Nodes' gauges.
    pub(super) gauges: GaugeValues,
    /// The Nodes whose diagnostics may have changed. The leader enqueues their declarations' statuses.
    pub(super) status_updates: Vec<(Name, Priority)>,
}

struct WriteDetails {
    /// The Node with the written fields.
    expected: NodeView,
    /// The fields that the patch tests, unless it tests the resourceVersion.
    tested: Option<SharedNodeFields>,
    changes: Vec<ChangeHash>,
    summary: WriteSummary,
    /// Whether the Nodes were relisted since it started. Its reply may then be from before a restore of etcd.
    predates_relist: bool,
}

impl NodeReconciler {
    pub(super) fn enqueue(&mut self, name: &Name, priority: Priority, cx: &Context) {
        let state = self.states.entry(name.clone()).or_default();
        state.enqueued_at.get_or_insert(cx.now.instant);
        if priority < state.priority {
            self.dirty.remove(&(std::mem::replace(&mut state.priority, priority), name.clone()));
        }
        self.dirty.insert((state.priority, name.clone()));
    }

    /// For a Node whose declarations have changed, so that its next patch will differ from the failed one.
    pub(super) fn skip_backoff(&mut self, name: &Name) {
        self.states.get_mut(name).into_iter().for_each(NodeState::skip_backoff);
    }

    pub(super) fn remove(&mut self, name: &Name, cx: &mut Context) {
        if let Some(state) = self.states.remove(name) {
            self.gauges = self.gauges - state.gauges;
            self.dirty.remove(&(state.priority, name.clone()));
        }
        self.queue.remove(name);
        cx.timers.set(&Timer::Node(name.clone()), None);
    }

    pub(super) fn handle_relist(&mut self) {
        self.limiter.in_flight.values_mut().for_each(|write| write.details.predates_relist = true);
    }

    pub(super) fn handle_timeout(&mut self, name: &Name, workloads: &mut Workloads, cx: &Context) {
        let now = cx.now.instant;
        let is_hanging =
            self.limiter.in_flight.get(name).is_some_and(|write| write.started_at + HUNG_WRITE_THRESHOLD <= now);
        if let Some(state) = self.states.get_mut(name).filter(|_| is_hanging) {
            state.record_hanging_write(name, now);
            workloads.defer_node(name, now + HUNG_WRITE_THRESHOLD * 4, cx);
            self.status_updates.push((name.clone(), Priority::Bulk));
        }
        self.enqueue(name, Priority::Bulk, cx);
    }

    pub(super) fn poll(&mut self, inputs: &mut ReconcileInputs<'_>, cx: &mut Context) {
        let (cache, now) = (inputs.cache, cx.now.instant);
        for _ in 0..BATCH_SIZE {
            let Some((_, name)) = self.dirty.pop_first() else { break };
            let Some(node) = cache.index.node(&name) else { continue };
            if self.is_writing(&name) {
                // The reply enqueues it again, but that can take until the request's timeout.
                inputs.workloads.recompute_destination(&cache.index, node);
            } else if let Some(write) = self.reconcile(node, inputs, cx) {
                let lane = self.choose_bulk_lane(&name, cache);
                let priority = if self.limiter.is_stalled(&lane, now) { Priority::Bulk } else { write.priority };
                self.queue.push(&name, lane, priority);
            }
        }
        while let Some((name, entry)) = self.limiter.admit_next(&mut self.queue, cache.settings.max_in_flight, now) {
            let Some(node) = cache.index.node(&name) else { continue };
            if let Some(write) = self.reconcile(node, inputs, cx) {
                let queued_in = QueueEntry { bulk_lane: self.choose_bulk_lane(&name, cache), ..entry };
                self.start_write(node, write, queued_in, cache, cx);
            }
        }
    }

    /// Decides `node`, registers what it waits for, and returns its write if that may start.
    fn reconcile(
        &mut self,
        node: &NodeView,
        inputs: &mut ReconcileInputs<'_>,
        cx: &mut Context,
    ) -> Option<PendingWrite> {
        let (name, now) = (&node.name, cx.now);
        let declarations = inputs.cache.index.selecting_declarations(name);
        let declarations =
            std::fmt::from_fn(|f| f.debug_list().entries(declarations.iter().map(ToString::to_string)).finish());
        let _span = debug_span!("node", name = &**name, ?declarations).entered();

        let state = self.states.entry(name.clone()).or_default();
        let mut decision = inputs.decide(node, state, ReconcilePass::Full, cx);
        let step = inputs.choose_next_step(node, state, &mut decision, cx);
        let is_draining = inputs.workloads.is_draining(name);
        let is_joining = decision.is_initializing() && state.priority == Priority::Urgent;
        let priority = if is_draining || is_joining { Priority::Critical } else { state.priority };

        inputs.read_barrier.cancel_wait(name);
        // A draining Node needs the read for its evictions, whatever its next step is.
        if matches!(step, NextStep::AwaitConsistentRead) || (is_draining && inputs.needs_consistent_read(node)) {
            debug!("waits for a consistent read of its declarations");
            inputs.read_barrier.wait_for_read(name, priority);
        }
        let deadline =
            [decision.expires_at, decision.overdue_at].into_iter().flatten().filter(|time| now.wall < *time).min();
        let deadline = deadline.and_then(|time| now.to_instant(time));
        cx.timers.set(&Timer::Node(name.clone()), deadline);
        self.store_decision(node, decision, &step, inputs);

        match step {
            NextStep::Write(update, risk) => {
                let write = self.prepare_write(node, update, risk, priority, inputs, cx);
                if write.is_some() {
                    return write;
                }
            }
            NextStep::Done => self.finish_node(node, deadline, inputs, cx),
            NextStep::AwaitUids => inputs.read_barrier.wait_for_uids(name),
            NextStep::AwaitConsistentRead | NextStep::AwaitLookup => {}
        }
        self.queue.remove(name);
        None
    }

    /// Keeps the diagnostics and gauges of `decision`.
    fn store_decision(&mut self, node: &NodeView, decision: Decision, step: &NextStep, inputs: &ReconcileInputs<'_>) {
        let Some(state) = self.states.get_mut(&node.name) else { return };
        if *state.diagnostics != *decision.diagnostics {
            decision.diagnostics.iter().for_each(|each| debug!(reason = %each.cause.reason(), "{}", each.cause));
            state.diagnostics = decision.diagnostics.into();
            self.status_updates.push((node.name.clone(), Priority::Bulk));
        }
        let rules = inputs.context.rules;
        let is_ours = !inputs.cache.index.selecting_declarations(&node.name).is_empty()
            || node.managed.annotation(rules.conventions.names().owner) == rules.owner.as_deref();
        let reasons = || state.diagnostics.iter().map(|diagnostic| diagnostic.cause.reason());
        let is_in_sync = matches!(step, NextStep::Done) && reasons().all(|reason| reason == Reason::Applied);
        let gauges = [
            (Gauge::OutOfSync, is_ours && !is_in_sync),
            (Gauge::WithStartupTaint, rules.conventions.has_startup_taint(node)),
            (Gauge::InRollout, reasons().any(|reason| matches!(reason, Reason::RollingOut | Reason::Blocked))),
            (Gauge::Blocked, reasons().any(|reason| reason == Reason::Blocked)),
            (Gauge::WithOrphans, !decision.orphans.is_empty()),
            (Gauge::WithOverdueTaint, decision.overdue_at.is_some_and(|time| time <= inputs.context.now)),
        ];
        let gauges = gauges.into_iter().filter_map(|(gauge, is_counted)| is_counted.then_some(gauge)).collect();
        self.gauges = self.gauges + gauges - std::mem::replace(&mut state.gauges, gauges);
    }

    /// Returns the part of `update` that is not backed off, or sets the Node's timer if there is none.
    fn prepare_write(
        &mut self,
        node: &NodeView,
        mut update: ManagedNodeFields,
        risk: WriteRisk,
        priority: Priority,
        inputs: &mut ReconcileInputs<'_>,
        cx: &mut Context,
    ) -> Option<PendingWrite> {
        let state = self.states.get_mut(&node.name)?;
        state.write_history.omit_backed_off_taints(&node.managed, &mut update, cx.now.instant);
        let changes = ChangeHash::from_write(&node.managed, &update, inputs.context.rules.conventions.names());
        let Some(retry_at) = state.check_backoff(&node.name, &changes, cx.now.instant) else {
            return Some(PendingWrite {
                update,
                changes,
                precondition: state.choose_precondition(node, risk),
                priority,
            });
        };
        inputs.workloads.defer_node(&node.name, retry_at, cx);
        cx.timers.set(&Timer::Node(node.name.clone()), Some(retry_at));
        self.mark_idle(&node.name);
        None
    }

    /// Handles a Node that needs no write, and must be decided again by `deadline`.
    fn finish_node(
        &mut self,
        node: &NodeView,
        deadline: Option<Instant>,
        inputs: &ReconcileInputs<'_>,
        cx: &mut Context,
    ) {
        let (cache, rules) = (inputs.cache, inputs.context.rules);
        let Some(state) = self.states.get_mut(&node.name) else { return };
        if let Some(expires_at) = state.expire_failure(cx.now.instant) {
            cx.timers.set(&Timer::Node(node.name.clone()), deadline.into_iter().chain([expires_at]).min());
        }
        // In `instead` mode there is no owner, and a Node without a Machine is not our concern.
        let is_unselected = rules.owner.is_some()
            && inputs.context.cluster_freeze.is_none()
            && rules.conventions.has_startup_taint(node)
            && cache.index.selecting_declarations(&node.name).is_empty();
        if is_unselected && !std::mem::replace(&mut state.has_unselected_event, true) {
            let message = describe_unselected_node(rules, &cache.scope.namespace);
            cx.events.push(Event::for_node(node, "NotCovered", message).into_warning());
        }
        self.mark_idle(&node.name);
    }

    fn mark_idle(&mut self, name: &Name) {
        if let Some(state) = self.states.get_mut(name) {
            state.enqueued_at = None;
            self.dirty.remove(&(state.priority, name.clone()));
            self.status_updates.push((name.clone(), std::mem::take(&mut state.priority)));
        }
    }

    fn choose_bulk_lane(&self, name: &Name, cache: &ClusterCache) -> Lane {
        if self.states.get(name).is_some_and(NodeState::has_hung) {
            return Lane::Hung;
        }
        Lane::Groups(
            cache.index.selecting_declarations(name).iter().filter(|id| id.kind != Kind::Machine).cloned().collect(),
        )
    }

    fn start_write(
        &mut self,
        node: &NodeView,
        write: PendingWrite,
        queued_in: QueueEntry,
        cache: &ClusterCache,
        cx: &mut Context,
    ) {
        let PendingWrite { update, changes, precondition, .. } = write;
        let details = WriteDetails {
            expected: node.with_managed_fields(update.clone()),
            tested: (precondition != Precondition::ResourceVersion).then(|| node.managed.clone()),
            changes,
            summary: WriteSummary::new(
                &Edit::between(&node.managed.taints, &update.taints),
                node,
                &cache.index,
                &cache.rules,
            ),
            predates_relist: false,
        };
        let id = cx.send_request(Request::PatchNode { node: Box::new(node.clone()), update, precondition });
        self.limiter
            .in_flight
            .insert(node.name.clone(), InFlightWrite { id, queued_in, started_at: cx.now.instant, details });
        cx.timers.set(&Timer::Node(node.name.clone()), Some(cx.now.instant + HUNG_WRITE_THRESHOLD));
    }

    /// Handles [`Reply::NotSent`](super::protocol::Reply::NotSent).
    pub(super) fn cancel_write(&mut self, id: RequestId, cx: &Context) {
        if let Some(write) =
            self.limiter.remove_write(id).filter(|write| self.states.contains_key(&write.details.expected.name))
        {
            self.enqueue(&write.details.expected.name, Priority::Bulk, cx);
        }
    }

    /// Returns the expected Node and the outcome, if the cache should apply them.
    pub(super) fn finish_write(
        &mut self,
        id: RequestId,
        result: Result<PatchOutcome, CallError>,
        cache: &ClusterCache,
        cx: &mut Context,
    ) -> Option<(NodeView, PatchOutcome)> {
        let InFlightWrite { started_at, details, .. } = self.limiter.remove_write(id)?;
        let WriteDetails { expected, tested, changes, summary, predates_relist } = details;
        let (name, now) = (&expected.name, cx.now.instant);
        cx.commands.push(Command::Metric(Metric::NodeWrite(get_result_label(&result))));
        match &result {
            Ok(PatchOutcome::Written(_)) => {
                self.limiter.record_latency(now - started_at);
                self.throttling = None;
                summary.emit(&expected, cx);
            }
            Err(error @ CallError::Throttled { pause, .. }) => {
                self.limiter.record_throttling(*pause, cache.settings.max_in_flight, now);
                if self.throttling.replace(Cause::Throttled(error.to_string()).into()).is_none() {
                    warn!("{error}");
                }
            }
            _ => {}
        }
        // The Node may have been deleted meanwhile.
        let state = self.states.get_mut(name)?;
        match &result {
            Ok(PatchOutcome::Written(_)) => {
                state.record_success(name, &changes, now);
                cx.commands
                    .extend(state.enqueued_at.take().map(|since| Command::Metric(Metric::Propagation(now - since))));
            }
            Ok(PatchOutcome::PreconditionFailed(current)) => {
                if current.as_ref().is_some_and(|current| Some(&current.managed) == tested.as_ref()) {
                    state.require_version_precondition();
                }
                state.record_failed_precondition(name, cx);
            }
            Err(CallError::Throttled { .. }) => {}
            Err(error) => state.record_error(name, error, cx),
        }
        self.enqueue(name, Priority::Bulk, cx);
        (!predates_relist).then_some((expected, result.ok()?))
    }

    pub(super) fn update_timer(&self, cx: &mut Context) {
        let now = cx.now.instant;
        let queue_deadline = || if self.queue.is_empty() { None } else { self.limiter.next_deadline(now) };
        cx.timers.set(&Timer::NodeReconciler, (!self.dirty.is_empty()).then_some(now).or_else(queue_deadline));
    }

    /// How many evictions the writes in flight leave room for.
    pub(super) fn spare_capacity(&self, cache: &ClusterCache, now: Instant) -> usize {
        self.limiter.concurrency(cache.settings.max_in_flight, now).saturating_sub(self.limiter.in_flight.len())
    }

    pub(super) fn is_writing(&self, name: &str) -> bool {
        self.limiter.in_flight.contains_key(name)
    }

    pub(super) fn is_result_of_own_write(&self, node: &NodeView) -> bool {
        self.limiter.in_flight.get(&node.name).is_some_and(|write| write.details.expected.managed == node.managed)
    }

    /// Returns true if the Node needs no write, or its write is backed off.
    pub(super) fn is_idle(&self, name: &str) -> bool {
        self.states.get(name).is_none_or(|state| state.enqueued_at.is_none())
    }

    pub(super) fn has_no_pending_write(&self, name: &str, now: Instant) -> bool {
        self.states.get(name).is_some_and(|state| state.enqueued_at.is_none() && state.retry_at(now).is_none())
    }

    pub(super) fn diagnostics(&self, name: &str) -> impl Iterator<Item = &Diagnostic> + use<'_> {
        self.states.get(name).into_iter().flat_map(|state| {
            let in_progress =
                state.enqueued_at.into_iter().flat_map(|_| self.throttling.iter().chain([&WRITE_IN_PROGRESS]));
            state.diagnostics.iter().chain(state.write_failure()).chain(in_progress)
        })
    }

    /// Returns true if every Node has been decided since it was enqueued or relisted.
    pub(super) fn has_decided_all(&self) -> bool {
        self.dirty.is_empty() && self.limiter.in_flight.values().all(|write| !write.details.predates_relist)
    }

    /// Returns true while Nodes are being written. Statuses and Events are then rate-limited.
    pub(super) fn is_busy(&self, now: Instant) -> bool {
        !self.dirty.is_empty() || self.limiter.has_active_write(now)
    }

    /// Approximately how many groups have Nodes queued.
    pub(super) fn queued_group_count(&self) -> usize {
        self.queue.lane_count()
    }
}

struct PendingWrite {
    update: ManagedNodeFields,
    changes: Vec<ChangeHash>,
    precondition: Precondition,
    priority: Priority,
}

fn get_result_label(result: &Result<PatchOutcome, CallError>) -> &'static str {
    match result {
        Ok(PatchOutcome::Written(_)) => "written",
        Ok(PatchOutcome::PreconditionFailed(_)) => "stale",
        Err(CallError::Throttled { .. }) => "throttled",
        Err(CallError::Refused(_)) => "refused",
        Err(_) => "failed",
    }
}
