//! Decides one Node: it advances the state of each of its drains, and computes what to write and what to evict.

use std::{cell::OnceCell, collections::BTreeSet};

use chrono::TimeDelta;
use taintsync_api::{Effect, v1beta2::Strategy};

use super::{
    annotation::{DrainRecord, DrainedTaint},
    context::{DrainContext, RequeueTimer},
    disruption::{ABANDONED_TIMEOUT, Disruption, Disruptions},
    eviction::{Eviction, Evictions},
    health::{PodHealth, deletion_deadline},
    message::{Severity, Wait, describe_blockers},
    placement::Destinations,
    policy::{DrainDecision, DrainRequest, needs_drain},
    queue::{DrainQueue, PendingTaintState, QueueEntry, TaintDrain},
    state::{DrainEstimate, DrainEvent, DrainState},
    step::{Release, Step, choose_step},
};
use crate::{
    index::{ClusterIndex, LookupError, LookupResult, PacedTaint, WorkloadReader},
    model::{Cause, DeclarationState, Name, PodRole, PodView, Taint},
};

/// How long a Node without its pending taint keeps its groups from starting a drain.
const PENDING_TAINT_TIMEOUT: TimeDelta = TimeDelta::seconds(30);
/// A drain that is recorded to start later than this from now was not recorded by us.
const MAX_CLOCK_SKEW: TimeDelta = TimeDelta::minutes(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteHealth {
    Healthy,
    /// The Node starts no drain, and no other Node waits for it.
    Failing,
    /// It also loses its place among `maxEvictingNodes`, although that cannot be written.
    TimedOut,
}

pub(super) struct NodePlanner<'a> {
    pub(super) request: &'a DrainRequest<'a>,
    pub(super) reader: &'a dyn WorkloadReader,
    /// The annotation as it is on the Node.
    pub(super) record: Option<&'a DrainRecord>,
    pub(super) write_health: WriteHealth,
    pub(super) index: &'a ClusterIndex,
    pub(super) destinations: &'a OnceCell<Destinations>,
    pub(super) queue: &'a DrainQueue,
    pub(super) evictions: &'a Evictions,
    pub(super) timer: &'a RequeueTimer,
}

#[derive(Default)]
pub(super) struct NodePlan {
    pub(super) decision: DrainDecision,
    pub(super) entry: QueueEntry,
    /// They may be sent once the Node has `decision.fields`.
    pub(super) evictions: Vec<Eviction>,
}

/// The outcome for one missing taint.
enum Verdict {
    SetTaint,
    /// The Node gets the pending taint.
    Wait(Cause),
    /// The Node keeps the pending taint if it has it.
    Suspend(Cause),
    /// It is not known yet whether the taint would delete a Pod.
    AwaitLookup,
}

impl<'a> NodePlanner<'a> {
    pub(super) fn plan(&self, previous: Vec<TaintDrain>, disruptions: &mut Disruptions) -> NodePlan {
        let DrainRequest { node, desired, missing, .. } = *self.request;
        let planned = self.refresh_disruptions(&previous, disruptions);
        let (mut plan, mut previous) = (NodePlan::default(), previous);
        for paced in missing {
            let taint = Taint::from(paced.desired.taint);
            let (state, pending_taint) = match previous.extract_if(.., |drain| drain.taint == taint).next() {
                Some(drain) => (drain.state, drain.pending_taint),
                None => (self.resume_drain(&taint), PendingTaintState::Done),
            };
            let mut drain = TaintDrain { taint, groups: paced.groups.clone(), state, pending_taint };
            let verdict = self.advance_drain(paced, &mut drain, &planned, disruptions, &mut plan.evictions);
            drain.pending_taint = self.update_pending_taint_state(drain.pending_taint, &verdict);
            self.add_to_decision(paced, &drain, verdict, &mut plan.decision);
            plan.entry.drains.push(drain);
        }
        // A Node that has its taint can still have a disruption, from a deleted Node or from another value.
        for paced in desired.paced_taints.iter().filter(|it| node.managed.has_declared_taint(it.desired.taint)) {
            let cause = self.describe_disruptions(paced, disruptions);
            plan.decision.diagnostics.extend(cause.iter().flat_map(|cause| desired.diagnose(paced.desired, cause)));
        }
        if self.request.freeze.is_some() && self.request.has_pending_taint() {
            plan.decision.fields.pending.insert(Effect::PreferNoSchedule);
        }
        let record = &mut plan.decision.fields.record;
        *record = DrainRecord { taints: std::mem::take(&mut record.taints), ..disruptions.to_record(&node.name) };
        record.taints.sort_by(|one, other| one.taint.cmp(&other.taint));
        if plan.decision.ready_taints.len() == missing.len() && self.request.freeze.is_none() {
            record.backoffs.clear();
        }
        plan.entry.held_groups = self.list_held_groups(disruptions);
        plan.entry.created_at = node.created_at;
        plan
    }

    fn get_health(&self) -> LookupResult<PodHealth<'a>> {
        Ok(PodHealth { pods: self.reader.pod_index()?, evictions: self.evictions, now: self.request.now })
    }

    /// Adopts, ends and expires the Node's disruptions and backoffs. Removes and returns the planned disruptions.
    fn refresh_disruptions(&self, drains: &[TaintDrain], disruptions: &mut Disruptions) -> Vec<Disruption> {
        let DrainRequest { node, desired, missing, freeze, .. } = *self.request;
        let is_draining = drains.iter().any(|drain| drain.state.is_active());
        disruptions.retain(None, |orphan| {
            let shares_group = desired.paced_taints.iter().any(|paced| orphan.record.rollouts.shares_group(paced));
            if self.write_health == WriteHealth::Healthy && (shares_group || is_draining) {
                orphan.node = Some(node.name.clone());
            }
            true
        });
        // A frozen declaration has no missing taint, but that is no edit.
        if freeze.is_none() {
            let is_declared = |hash| missing.iter().any(|paced| hash_declaration(paced) == hash);
            disruptions.assign_backoffs(&node.name, is_declared, self.request.now);
        }
        disruptions.retain(Some(&node.name), |Disruption { record, gone_at, pod, .. }| {
            // No taint may keep the replacement from returning, even one that was declared after the eviction.
            for paced in missing.iter().filter(|paced| paced.rollout.strategy == Strategy::Paced) {
                if pod.as_ref().is_some_and(|pod| pod.is_deleted_by(&paced.desired.taint.into())) {
                    record.rollouts.insert(paced);
                }
            }
            let awaiting = desired.paced_taints.iter().find(|paced| record.rollouts.contains(paced));
            // This follows a renamed group, so that the right Nodes adopt it if this one is deleted.
            awaiting
                .filter(|paced| !record.rollouts.shares_group(paced))
                .inspect(|paced| record.rollouts.insert(paced));
            awaiting.is_some() || !gone_at.is_some_and(|time| self.timer.check_or_schedule(time + ABANDONED_TIMEOUT))
        });
        let Some(Ok(health)) = disruptions.of_node(&node.name).next().map(|_| self.get_health()) else {
            return Vec::new();
        };
        let planned = disruptions.refresh(&node.name, health);
        for each in disruptions.of_node(&node.name) {
            let times = health.list_availability_times(&each.record.workload);
            let times = times.chain(each.find_pod(health.pods).and_then(|pod| deletion_deadline(pod)));
            for time in times.chain(self.evictions.may_take_effect_until(&each.record.uid, health.now)) {
                self.timer.check_or_schedule(time);
            }
        }
        planned
    }

    /// The state of a drain that is not in memory. Version 0.1 started a drain without an annotation.
    fn resume_drain(&self, taint: &Taint) -> DrainState {
        let DrainRequest { node, now, .. } = *self.request;
        let started_at = match self.record {
            Some(record) => record.find_start(taint).filter(|&start| start <= now + MAX_CLOCK_SKEW),
            None => node.managed.has_taint(self.request.names().pending, Effect::NoSchedule).then_some(now),
        };
        started_at.map_or_default(|started_at| DrainState::draining(started_at, now))
    }

    fn advance_drain(
        &self,
        paced: &PacedTaint<'_>,
        drain: &mut TaintDrain,
        planned: &[Disruption],
        disruptions: &mut Disruptions,
        evictions: &mut Vec<Eviction>,
    ) -> Verdict {
        let (node, now) = (self.request.node, self.request.now);
        if drain.state.progress().is_none() || self.find_suspension(paced, &drain.taint).is_some() {
            let (event, verdict) = self.check_eligibility(paced, drain, disruptions);
            drain.handle_event(event, now);
            if drain.state.progress().is_none() {
                return verdict;
            }
        }
        let TaintDrain { taint, state: DrainState::Draining(progress), .. } = drain else {
            return Verdict::AwaitLookup;
        };
        let is_unschedulable = self.is_start_recorded(taint)
            && if paced.rollout.cordon {
                node.managed.is_cordoned
            } else {
                node.managed.has_taint(self.request.names().pending, Effect::NoSchedule)
            };
        progress.unschedulable_since = is_unschedulable.then(|| progress.unschedulable_since.unwrap_or(now));
        let health = match self.get_health() {
            Ok(health) => health,
            Err(error) => return Verdict::Wait(self.describe_lookup(taint, error)),
        };
        let final_taints = self.request.desired.list_always_taints();
        let context = self.new_context(paced, taint, &final_taints, health, disruptions);
        let event = match choose_step(context, progress, planned, self.reader) {
            Step::SetTaint => return Verdict::SetTaint,
            Step::Continue(batch, cause) => {
                evictions.extend(batch.evictions);
                for disruption in batch.planned {
                    disruptions.insert(disruption);
                }
                return Verdict::Wait(cause);
            }
            Step::Release(Release::Blocked(cause)) => {
                drain.handle_event(DrainEvent::Block, now);
                return Verdict::Wait(cause);
            }
            Step::Release(Release::DaemonSetPodDeleted(daemon_set)) => DrainEvent::DaemonSetPodDeleted(daemon_set),
            Step::Release(Release::ReplacementFailed(workload, cause)) => {
                disruptions.start_backoff(&node.name, &workload, cause, hash_declaration(paced), health);
                DrainEvent::Block
            }
        };
        drain.handle_event(event, now);
        self.advance_drain(paced, drain, planned, disruptions, evictions)
    }

    fn is_start_recorded(&self, taint: &Taint) -> bool {
        self.record.is_some_and(|record| record.find_start(taint).is_some())
    }

    /// Returns why the Node may not drain, whatever its Pods are.
    fn find_suspension(&self, paced: &PacedTaint<'_>, taint: &Taint) -> Option<Verdict> {
        let DrainRequest { node, desired, freeze, .. } = *self.request;
        // A paused MachineDeployment stops the drains for its Machines' taints too.
        let paused = desired.declarations.iter().find(|each| {
            each.state == DeclarationState::DrainPaused
                && (each.declares(taint.id()) || each.id.origin == paced.desired.source.id.origin)
        });
        if let Some(cause) = freeze.cloned().or_else(|| Some(Cause::DrainPaused(paused?.id.clone()))) {
            return Some(Verdict::Suspend(cause));
        }
        let is_started = self.is_start_recorded(taint);
        let reason = match self.write_health {
            _ if !node.is_ready() => "is not Ready",
            _ if node.is_deleted && !is_started => "is being deleted",
            WriteHealth::TimedOut => "cannot be written",
            WriteHealth::Failing if !is_started => "cannot be written",
            _ => return None,
        };
        Some(Verdict::Wait(Cause::DrainWaiting(format!(
            "Node {} {reason}, so it is not drained; it gets {taint} once that changes, or its Pods are gone",
            node.name
        ))))
    }

    /// For a Node that is not draining, or must stop.
    fn check_eligibility(
        &self,
        paced: &PacedTaint<'_>,
        drain: &TaintDrain,
        disruptions: &Disruptions,
    ) -> (DrainEvent, Verdict) {
        let taint = &drain.taint;
        if let Some(freeze) = self.request.freeze {
            return (DrainEvent::Suspend, Verdict::Suspend(freeze.clone()));
        }
        // Until its disruptions have ended, the Node stays open, so that a replacement can return to it.
        let disruption = self.describe_disruptions(paced, disruptions);
        let verdict = match if disruption.is_some() { Ok(true) } else { self.needs_drain(taint) } {
            Ok(true) => self.find_suspension(paced, taint).or(disruption.map(Verdict::Wait)),
            Ok(false) => Some(Verdict::SetTaint),
            Err(LookupError::Pending) if !drain.state.is_active() => Some(Verdict::AwaitLookup),
            Err(error @ LookupError::Forbidden(_)) => Some(Verdict::Wait(self.describe_lookup(taint, error))),
            Err(error) => Some(Verdict::Suspend(self.describe_lookup(taint, error))),
        };
        if let Some(verdict) = verdict {
            // Without the cache, nothing would report that the Node's last Pod is gone.
            if matches!(verdict, Verdict::Wait(_) | Verdict::Suspend(Cause::DrainPaused(_))) {
                drop(self.reader.pod_index());
            }
            return (DrainEvent::Suspend, verdict);
        }
        let (event, cause) = match self.get_health() {
            Ok(health) => {
                let final_taints = self.request.desired.list_always_taints();
                self.check_pods(self.new_context(paced, taint, &final_taints, health, disruptions), &drain.state)
            }
            Err(error) => (DrainEvent::Suspend, self.describe_lookup(taint, error)),
        };
        (event, Verdict::Wait(cause))
    }

    fn needs_drain(&self, taint: &Taint) -> LookupResult<bool> {
        let DrainRequest { node, is_initializing, now, .. } = *self.request;
        if self.request.has_pending_taint() {
            // The cache is needed anyway, so a list for each queued Node would be wasted.
            let error = self.reader.pod_index().err().unwrap_or(LookupError::Pending);
            let pods = self.reader.cached_pods_on(&node.name).ok_or(error)?;
            // A release must not let the taint delete the DaemonSet Pods that an evicted Pod still needs.
            let is_terminating = |pod: &PodView| {
                pod.role == PodRole::Workload && pod.is_deleted_by(taint) && deletion_deadline(pod) > Some(now)
            };
            let deadline = pods.iter().filter(|pod| is_terminating(pod)).filter_map(|pod| deletion_deadline(pod)).min();
            if deadline.is_some_and(|deadline| node.is_ready() && !self.timer.check_or_schedule(deadline)) {
                return Ok(true);
            }
        }
        needs_drain(node, taint, is_initializing, self.reader)
    }

    /// For a Node that needs a drain and may have one.
    fn check_pods(&self, context: DrainContext<'_>, state: &DrainState) -> (DrainEvent, Cause) {
        let (node, taint) = (&self.request.node.name, context.taint);
        let pods = context.health.pods.pods_on(node);
        if let DrainState::Reopened { daemon_set, until } = state
            && !pods.iter().any(|pod| pod.controller() == Some(daemon_set) && pod.is_bound() && pod.is_active())
            && !self.timer.check_or_schedule(*until)
        {
            let cause =
                Wait::DaemonSetPod(daemon_set.clone()).to_cause(format_args!("before it takes {taint}, Node {node}"));
            return (DrainEvent::DaemonSetPodDeleted(daemon_set.clone()), cause);
        }
        let mut remaining = context.classify_pods(pods, None);
        // Capacity changes all the time, so it is checked only when the answer decides something.
        let may_preempt = context.paced.groups.iter().any(|group| self.queue.find_stalled(&group.name).is_some());
        if remaining.blocking.is_empty() && (may_preempt || matches!(state, DrainState::Admitted | DrainState::Blocked))
        {
            remaining.blocking.extend(context.find_unplaceable_pod(&remaining));
        }
        if !remaining.blocking.is_empty() {
            return (DrainEvent::Block, describe_blockers(node, taint, &remaining.blocking));
        }
        if let Some(wait) = remaining.find_completion_wait() {
            let cause = wait.to_cause(format_args!("before it takes {taint}, Node {node}"));
            return (DrainEvent::Eligible(DrainEstimate::AwaitsCompletion), cause);
        }
        let estimate = if may_preempt { context.estimate_drain(&remaining) } else { DrainEstimate::Unchecked };
        (DrainEvent::Eligible(estimate), Cause::DrainQueued(format!("Node {node} is queued to drain for {taint}")))
    }

    /// For a Node that is not draining: what the open disruptions of `paced` wait for, if it has any.
    fn describe_disruptions(&self, paced: &PacedTaint<'_>, disruptions: &Disruptions) -> Option<Cause> {
        let (node, taint) = (&self.request.node.name, Taint::from(paced.desired.taint));
        disruptions.of_node(node).find(|each| each.record.rollouts.contains(paced))?;
        let health = match self.get_health() {
            Ok(health) => health,
            Err(error) => return Some(self.describe_lookup(&taint, error)),
        };
        let replacements = self.new_context(paced, &taint, &[], health, disruptions).list_awaited_replacements();
        let first = replacements.iter().min_by_key(|each| each.wait.severity())?;
        let deadline = first.disruption.gone_at.map(|time| time + paced.rollout.progress_deadline);
        let message = format!("the rollout of {taint} is held at Node {node}, which waits for {}", first.wait);
        let is_blocked =
            first.wait.severity() == Severity::Blocked || deadline.is_some_and(|it| self.timer.check_or_schedule(it));
        Some(if is_blocked { Cause::DrainBlocked(message) } else { Cause::DrainWaiting(message) })
    }

    fn describe_lookup(&self, taint: &Taint, error: LookupError) -> Cause {
        let node = &self.request.node.name;
        Wait::Lookup("a check of its Pods", error).to_cause(format_args!("before it takes {taint}, Node {node}"))
    }

    fn new_context<'b>(
        &self,
        paced: &'b PacedTaint<'b>,
        taint: &'b Taint,
        final_taints: &'b [Taint],
        health: PodHealth<'b>,
        disruptions: &'b Disruptions,
    ) -> DrainContext<'b>
    where
        'a: 'b,
    {
        let Self { request, index, destinations, timer, .. } = *self;
        DrainContext { request, paced, taint, final_taints, health, disruptions, index, destinations, timer }
    }

    fn update_pending_taint_state(&self, previous: PendingTaintState, verdict: &Verdict) -> PendingTaintState {
        let is_prepared = match verdict {
            Verdict::SetTaint | Verdict::AwaitLookup => false,
            Verdict::Wait(_) => self.request.has_pending_taint(),
            Verdict::Suspend(_) => true,
        };
        let since = match previous {
            _ if is_prepared || self.write_health != WriteHealth::Healthy => return PendingTaintState::Done,
            PendingTaintState::TimedOut => return PendingTaintState::TimedOut,
            PendingTaintState::Pending { since } => since,
            PendingTaintState::Done => self.request.now,
        };
        if self.timer.check_or_schedule(since + PENDING_TAINT_TIMEOUT) {
            PendingTaintState::TimedOut
        } else {
            PendingTaintState::Pending { since }
        }
    }

    fn add_to_decision(
        &self,
        paced: &PacedTaint<'_>,
        drain: &TaintDrain,
        verdict: Verdict,
        decision: &mut DrainDecision,
    ) {
        let (needs_pending_taint, cause) = match verdict {
            Verdict::SetTaint => return decision.ready_taints.push(drain.taint.clone()),
            Verdict::Wait(cause) => (true, cause),
            Verdict::Suspend(cause) => (self.request.has_pending_taint(), cause),
            Verdict::AwaitLookup => {
                decision.awaits_lookup = true;
                (self.request.has_pending_taint(), self.describe_lookup(&drain.taint, LookupError::Pending))
            }
        };
        decision.diagnostics.extend(self.request.desired.diagnose(paced.desired, &cause));
        let fields = &mut decision.fields;
        // A draining Node keeps this too, for Pods that tolerate every NoSchedule taint.
        fields.pending.extend(needs_pending_taint.then_some(Effect::PreferNoSchedule));
        if let Some(progress) = drain.state.progress() {
            fields.needs_cordon |= paced.rollout.cordon;
            fields.pending.extend((!paced.rollout.cordon).then_some(Effect::NoSchedule));
            let groups = paced.groups.iter().map(|group| group.name.clone()).collect();
            fields.record.taints.push(DrainedTaint {
                taint: drain.taint.to_string(),
                since: progress.started_at,
                groups,
            });
        }
    }

    fn list_held_groups(&self, disruptions: &Disruptions) -> BTreeSet<Name> {
        let DrainRequest { node, desired, .. } = *self.request;
        let unpaced = desired.paced_taints.iter().filter(|paced| paced.rollout.strategy != Strategy::Paced);
        let ignores_disruptions =
            |name: &Name| unpaced.clone().flat_map(|it| &it.groups).any(|group| group.name == *name);
        let disrupted = disruptions.of_node(&node.name).flat_map(|each| &each.record.rollouts.groups);
        // A drain counts until its end is written.
        let recorded = self.record.filter(|_| self.write_health != WriteHealth::TimedOut);
        let recorded = recorded.into_iter().flat_map(DrainRecord::list_groups);
        disrupted.filter(|group| !ignores_disruptions(group)).chain(recorded).cloned().collect()
    }
}

/// Changes with an edit of the declaration's taints or rollout, but not when its group is scaled.
fn hash_declaration(paced: &PacedTaint<'_>) -> u32 {
    let source = paced.desired.source;
    let rollout = source.drain.as_ref().map(|drain| &drain.rollout);
    crc32fast::hash(serde_json::json!([source.taints, rollout]).to_string().as_bytes())
}
