//! Examines one Node's Pods and open disruptions for one taint. It changes nothing.

use std::{
    cell::{Cell, OnceCell},
    sync::Arc,
};

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_api::{
    Effect,
    v1beta2::{CapacityCheck, Strategy},
};

use super::{
    disruption::{Disruption, Disruptions},
    eviction::UntrackedReplacement,
    health::{PodHealth, deletion_deadline},
    message::{Blocker, Severity, Wait},
    placement::{Capacity, Destinations},
    pod_filter::{EvictionTerms, PodAction, PodContext, classify_pod},
    policy::DrainRequest,
    state::{DrainEstimate, Progress},
};
use crate::{
    index::{ClusterIndex, PacedTaint},
    model::{PodView, Taint, Workload, WorkloadKind},
    support::time,
};

/// How long a replacement may be unschedulable, or not even created, once its predecessor is gone.
const REPLACEMENT_TIMEOUT: TimeDelta = TimeDelta::minutes(1);
/// How long a scheduler that has not seen the Node's NoSchedule taint may still bind Pods to it.
const SCHEDULER_LAG: TimeDelta = TimeDelta::seconds(2);
/// How long an unready Pod gets to recover. After that its eviction takes nothing from its workload.
const UNREADY_TIMEOUT: TimeDelta = TimeDelta::minutes(5);
const UNSCHEDULABLE_TAINT: &str = "node.kubernetes.io/unschedulable";

/// The earliest future time at which a decision changes even if no object does.
pub(super) struct RequeueTimer {
    now: DateTime<Utc>,
    earliest: Cell<Option<DateTime<Utc>>>,
}

impl RequeueTimer {
    pub(super) fn new(now: DateTime<Utc>) -> Self {
        Self { now, earliest: Cell::new(None) }
    }

    /// Returns true if `time` has passed. Otherwise the Node is decided again at `time`.
    pub(super) fn check_or_schedule(&self, time: DateTime<Utc>) -> bool {
        if self.now < time {
            self.earliest.update(|earliest| Some(earliest.map_or(time, |earliest| earliest.min(time))));
        }
        time <= self.now
    }

    pub(super) fn get(&self) -> Option<DateTime<Utc>> {
        self.earliest.get()
    }
}

#[derive(Clone, Copy)]
pub(super) struct DrainContext<'a> {
    pub(super) request: &'a DrainRequest<'a>,
    pub(super) paced: &'a PacedTaint<'a>,
    pub(super) taint: &'a Taint,
    pub(super) final_taints: &'a [Taint],
    pub(super) health: PodHealth<'a>,
    pub(super) disruptions: &'a Disruptions,
    pub(super) index: &'a ClusterIndex,
    pub(super) destinations: &'a OnceCell<Destinations>,
    pub(super) timer: &'a RequeueTimer,
}

/// The Pods that must be gone before the taint is set.
#[derive(Default)]
pub(super) struct RemainingPods<'a> {
    pub(super) evictable: Vec<(&'a Arc<PodView>, EvictionTerms<'a>)>,
    /// They leave without an eviction.
    pub(super) awaited: Vec<(&'a PodView, Wait<'a>)>,
    pub(super) blocking: Vec<(&'a PodView, Blocker)>,
    /// A workload whose evicted Pod was recreated on this Node.
    pub(super) rescheduled: Option<&'a Workload>,
}

pub(super) struct AwaitedReplacement<'a> {
    pub(super) disruption: &'a Disruption,
    pub(super) wait: Wait<'a>,
    /// Whether it has been unschedulable for too long.
    pub(super) has_scheduling_timed_out: bool,
}

impl<'a> RemainingPods<'a> {
    pub(super) fn pods(&self) -> impl Iterator<Item = &'a PodView> {
        let evictable = self.evictable.iter().map(|&(pod, _)| &**pod);
        evictable.chain(self.awaited.iter().map(|(pod, _)| *pod)).chain(self.blocking.iter().map(|(pod, _)| *pod))
    }

    pub(super) fn find_completion_wait(&self) -> Option<&Wait<'a>> {
        self.awaited.iter().map(|(_, wait)| wait).find(|wait| matches!(wait, Wait::Completion(..)))
    }
}

impl<'a> DrainContext<'a> {
    /// The taint that keeps new Pods off the draining Node.
    pub(super) fn get_unschedulable_taint(&self) -> Taint {
        let key = if self.paced.rollout.cordon { UNSCHEDULABLE_TAINT } else { self.request.names().pending };
        Taint::new(key, Effect::NoSchedule)
    }

    pub(super) fn classify_pods(&self, pods: &'a [Arc<PodView>], progress: Option<&Progress>) -> RemainingPods<'a> {
        let mut remaining = RemainingPods::default();
        for pod in pods {
            match self.classify_pod(pod, progress) {
                PodAction::Ignore | PodAction::Skip => {}
                _ if !pod.is_bound() => remaining.awaited.push((pod, Wait::Nomination(pod))),
                PodAction::WaitDeleted => self.add_terminating(pod, &mut remaining),
                // The watch has not delivered its eviction yet.
                _ if !self.health.is_live(pod) => self.add_terminating(pod, &mut remaining),
                PodAction::WaitCompleted { reason, until } => {
                    until.inspect(|&until| _ = self.timer.check_or_schedule(until));
                    remaining.awaited.push((pod, Wait::Completion(pod, reason)));
                }
                PodAction::Block(blocker) => remaining.blocking.push((pod, blocker)),
                PodAction::Evict(terms) => self.add_evictable(pod, terms, progress, &mut remaining),
            }
        }
        remaining
    }

    pub(super) fn classify_pod(&self, pod: &'a PodView, progress: Option<&Progress>) -> PodAction<'a> {
        let stateful_set = pod.controller().filter(|controller| controller.kind == WorkloadKind::StatefulSet);
        classify_pod(&PodContext {
            pod,
            taint: self.taint,
            final_taints: self.final_taints,
            rollout: &self.paced.rollout,
            pods: self.health.pods,
            had_own_pdb: progress.is_some_and(|progress| progress.pods_with_own_pdb.contains(&pod.uid)),
            is_disrupted: stateful_set.is_some_and(|set| self.list_disruptions_of(set).next().is_some()),
            now: self.health.now,
        })
    }

    fn add_terminating(&self, pod: &'a PodView, remaining: &mut RemainingPods<'a>) {
        if !deletion_deadline(pod).is_some_and(|deadline| self.timer.check_or_schedule(deadline)) {
            remaining.awaited.push((pod, Wait::Deletion(pod)));
        }
    }

    fn add_evictable(
        &self,
        pod: &'a Arc<PodView>,
        terms: EvictionTerms<'a>,
        progress: Option<&Progress>,
        remaining: &mut RemainingPods<'a>,
    ) {
        let Some(workload) = self.health.pods.workload_of(pod) else { return remaining.evictable.push((pod, terms)) };
        let first_eviction = progress.and_then(|progress| progress.first_evictions.get(workload));
        // A Pod that is created with a nodeName bypasses the scheduler, so it needs no toleration.
        let is_rescheduled = first_eviction.is_some_and(|(evicted_at, baseline)| {
            !baseline.contains(pod)
                && (pod.tolerates(&self.get_unschedulable_taint()) || *evicted_at + SCHEDULER_LAG < pod.created_at)
        });
        if let Some((blocker, until)) = self.disruptions.find_backoff(&self.request.node.name, workload, self.health) {
            self.timer.check_or_schedule(until);
            remaining.blocking.push((pod, blocker));
        } else if !is_rescheduled {
            remaining.evictable.push((pod, terms));
        } else if terms.pdb.is_some() || (self.paced.rollout.strategy == Strategy::Paced && !terms.is_forced) {
            remaining.rescheduled = Some(workload);
            remaining.evictable.push((pod, terms));
        }
    }

    /// The disruptions of `workload` that are open or about to be, on any Node.
    pub(super) fn list_disruptions_of(&self, workload: &Workload) -> impl Iterator<Item = &'a Disruption> {
        let pods = self.health.pods;
        self.disruptions.list_active(self.health).filter(move |it| pods.top_controller(&it.record.workload) == workload)
    }

    pub(super) fn new_capacity(&self) -> Capacity<'a> {
        let destinations = self.destinations.get_or_init(|| Destinations::new(self.index));
        Capacity::new(self.index, destinations, self.health.pods)
    }

    /// The capacity that is left once every disruption's replacement is scheduled.
    pub(super) fn compute_free_capacity(&self) -> Capacity<'a> {
        let (mut capacity, mut matched) = (self.new_capacity(), Vec::new());
        for disruption in self.disruptions.list_active(self.health) {
            let replacement = disruption.list_replacements(self.health).find(|pod| !matched.contains(&&pod.uid));
            let replacement = replacement.filter(|_| disruption.is_open(self.health));
            matched.extend(replacement.map(|pod| &pod.uid));
            let unscheduled = replacement.map_or(disruption.pod.as_deref(), |pod| pod.node.is_empty().then_some(pod));
            // One that fits nowhere takes nothing from other Pods.
            unscheduled.map(|pod| capacity.place(pod));
        }
        for (UntrackedReplacement { pod, baseline }, until) in self.health.evictions.list_untracked(self.health.now) {
            let mut siblings = pod.controller().into_iter().flat_map(|owner| self.health.list_live_pods(owner));
            let replacement =
                siblings.find(|it| it.is_bound() && !baseline.contains(it) && !matched.contains(&&it.uid));
            matched.extend(replacement.map(|it| &it.uid));
            if replacement.is_none() && !self.timer.check_or_schedule(until) {
                drop(capacity.place(pod));
            }
        }
        capacity
    }

    /// Returns a Pod that does not fit when all that must go are placed together.
    pub(super) fn find_unplaceable_pod(&self, remaining: &RemainingPods<'a>) -> Option<(&'a PodView, Blocker)> {
        let list_pods = |is_included: fn(&EvictionTerms<'_>) -> bool| -> Vec<&'a PodView> {
            remaining.evictable.iter().filter(|(_, terms)| is_included(terms)).map(|&(pod, _)| &**pod).collect()
        };
        let (pods, forced) = (list_pods(|terms| terms.needs_capacity), list_pods(|terms| terms.is_forced));
        let (pod, fit_error) =
            (!pods.is_empty()).then(|| self.compute_free_capacity().place_all(&forced, pods))?.err()?;
        Some((pod, Blocker::NoCapacity(fit_error)))
    }

    /// For a Node whose Pods fit elsewhere.
    pub(super) fn estimate_drain(&self, remaining: &RemainingPods<'_>) -> DrainEstimate {
        let is_delayed = |(pod, terms): &(&Arc<PodView>, EvictionTerms<'_>)| {
            terms.pdb.is_some_and(|pdb| pdb.disruptions_allowed == 0 && !pdb.exempts(pod))
                || (terms.workload.is_some() && self.awaits_readiness(pod))
        };
        if remaining.evictable.iter().any(is_delayed) { DrainEstimate::Delayed } else { DrainEstimate::Immediate }
    }

    /// Returns true if `pod` is not Ready, and has been so for less than `UNREADY_TIMEOUT`.
    pub(super) fn awaits_readiness(&self, pod: &PodView) -> bool {
        !pod.is_ready()
            && !self.timer.check_or_schedule(time::saturating_add(pod.readiness_changed_at, UNREADY_TIMEOUT))
    }

    /// The Node's open disruptions that this taint waits for.
    pub(super) fn list_awaited_replacements(&self) -> Vec<AwaitedReplacement<'a>> {
        let own = self.disruptions.of_node(&self.request.node.name);
        let awaited = own.filter(|each| each.is_open(self.health) && each.record.rollouts.contains(self.paced));
        awaited.map(|disruption| self.check_replacement(disruption)).collect()
    }

    fn check_replacement(&self, disruption: &'a Disruption) -> AwaitedReplacement<'a> {
        let (health, workload) = (self.health, &disruption.record.workload);
        let unavailable = disruption.list_replacements(health).filter(|pod| !health.is_available(pod, workload));
        let mut has_scheduling_timed_out = false;
        let wait = match (disruption.find_pod(health.pods), unavailable.min_by_key(|pod| pod.unschedulable.is_none())) {
            (Some(pod), _) if health.is_live(pod) => health.evictions.describe_wait(pod, None),
            (_, Some(pod)) if pod.unschedulable.is_some() => {
                let (timeout, severity) = match (self.paced.rollout.capacity_check, disruption.gone_at) {
                    (CapacityCheck::Enabled, Some(_)) => (REPLACEMENT_TIMEOUT, Severity::Blocked),
                    // An autoscaler, or the end of its predecessor, may make room for it.
                    _ => (self.paced.rollout.progress_deadline, Severity::Failing),
                };
                has_scheduling_timed_out =
                    disruption.gone_at.is_some_and(|at| self.timer.check_or_schedule(at.max(pod.created_at) + timeout));
                Wait::Scheduling { pod, workload: workload.clone(), severity }
            }
            (_, Some(pod)) => Wait::Availability(pod, workload.clone()),
            (_, None) => {
                let mut controllers = health.pods.controllers_of(workload).filter_map(|it| health.pods.controller(it));
                match controllers.find_map(|view| view.replica_failure.as_deref()) {
                    Some(failure) => Wait::RefusedReplacement(workload.clone(), format!("it reports: {failure}")),
                    None if disruption
                        .gone_at
                        .is_some_and(|at| self.timer.check_or_schedule(at + REPLACEMENT_TIMEOUT)) =>
                    {
                        Wait::RefusedReplacement(
                            workload.clone(),
                            "it has created none for 60 s; see its Events".into(),
                        )
                    }
                    None => Wait::Replacement(workload.clone()),
                }
            }
        };
        AwaitedReplacement { disruption, wait, has_scheduling_timed_out }
    }
}
