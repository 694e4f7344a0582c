//! Chooses which of a draining Node's Pods to evict now, and says what each other waits for.

use std::{collections::BTreeMap, sync::Arc};

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_api::v1beta2::{CapacityCheck, Strategy};

use super::{
    annotation::{DisruptionRecord, RolloutNames},
    context::{DrainContext, RemainingPods},
    disruption::Disruption,
    eviction::{Eviction, Reservation, UntrackedReplacement},
    message::{Severity, Wait},
    placement::{Capacity, FitError},
    pod_filter::{EvictionTerms, SIBLING_TIMEOUT, Stage},
    stateful_set::find_awaited_sibling,
};
use crate::{
    model::{PodView, TaintEviction, Workload},
    support::time,
};

#[derive(Default)]
pub(super) struct EvictionBatch {
    pub(super) evictions: Vec<Eviction>,
    /// They must be on the Node before `evictions` are sent.
    pub(super) planned: Vec<Disruption>,
}

struct Pacing<'a> {
    context: DrainContext<'a>,
    started_at: DateTime<Utc>,
    /// The earliest stage that still has a Pod.
    stage: Option<Stage>,
    previously_planned: &'a [Disruption],
    capacity: Option<Capacity<'a>>,
    batch: EvictionBatch,
}

/// Returns the evictions that are due, and one wait for each evictable Pod.
pub(super) fn choose_evictions<'a>(
    context: DrainContext<'a>,
    remaining: &RemainingPods<'a>,
    started_at: DateTime<Utc>,
    previously_planned: &'a [Disruption],
) -> (EvictionBatch, Vec<Wait<'a>>) {
    let stages = remaining.evictable.iter().map(|(_, terms)| terms.stage);
    let stage = stages.chain(remaining.awaited.iter().map(|(pod, _)| Stage::of(pod))).min();
    let mut pacing = Pacing { context, started_at, stage, previously_planned, capacity: None, batch: <_>::default() };
    let mut pods = remaining.evictable.clone();
    // Keeping to the recorded choice saves a write.
    pods.sort_by_key(|(pod, _)| !previously_planned.iter().any(|each| each.record.uid == pod.uid));
    let mut waits = BTreeMap::new();
    for (pod, terms) in pods {
        let for_eviction = context.health.evictions.describe_wait(pod, terms.pdb);
        // A refusal stays the reported cause while other Pods are retried, so that the status does not flap.
        let wait = pacing
            .try_evict(pod, terms)
            .err()
            .filter(|wait| !matches!(wait, Wait::OtherDisruption(_)) || for_eviction.severity() > Severity::Failing);
        waits.insert(pod.key(), wait.unwrap_or(for_eviction));
    }
    (pacing.batch, waits.into_values().collect())
}

impl<'a> Pacing<'a> {
    /// Adds the eviction of `pod` to the batch if it is due. Fails if `pod` waits for something other than its eviction.
    fn try_evict(&mut self, pod: &'a Arc<PodView>, terms: EvictionTerms<'a>) -> Result<(), Wait<'a>> {
        let DrainContext { health, timer, .. } = self.context;
        if health.evictions.is_in_flight(&pod.uid) {
            return Ok(());
        }
        if let TaintEviction::AfterSeconds(seconds) = pod.predict_eviction([self.context.taint]) {
            let ends_at =
                time::saturating_add(self.started_at, TimeDelta::try_seconds(seconds).unwrap_or(TimeDelta::MAX));
            timer.check_or_schedule(ends_at).ok_or(Wait::Toleration(pod, ends_at))?;
        }
        (Some(terms.stage) <= self.stage).ok_or(Wait::EarlierStage(pod))?;

        if let Some(workload) = terms.workload {
            self.check_workload(pod, workload, terms)?;
        }
        // No replacement is awaited for a Pod that is evicted with nowhere to go.
        let workload = terms.workload.filter(|_| !terms.is_forced || self.has_destination(pod));
        let owner = if workload.is_some() { None } else { self.check_owner(pod, terms)? };
        let reservation = match health.evictions.check_request(pod, terms.pdb, health.now) {
            Ok(reservation) => reservation.or(owner),
            Err(retry_at) => {
                timer.check_or_schedule(retry_at);
                // It stays on the Node until the next attempt, which saves two writes.
                let planned = self.previously_planned.iter().find(|each| each.record.uid == pod.uid);
                self.batch.planned.extend(planned.cloned());
                return Ok(());
            }
        };
        if let Some(reservation) = &reservation
            && (health.evictions.is_reserved(reservation)
                || self.batch.evictions.iter().any(|other| other.reservation.as_ref() == Some(reservation)))
        {
            return Ok(());
        }
        // Its affinity must not rest on a Pod whose eviction may yet be refused.
        if terms.needs_capacity && !pod.template.placement.pod_affinity.is_empty() {
            self.context.new_capacity().check(pod).map_err(|fit_error| Wait::Capacity(pod, fit_error))?;
        }
        let uses_capacity = terms.needs_capacity || terms.is_forced;
        if uses_capacity {
            let result = self.capacity.get_or_insert_with(|| self.context.compute_free_capacity()).place(pod);
            result.or_else(|fit_error| terms.is_forced.ok_or(Wait::Capacity(pod, fit_error)))?;
        }
        let workload = workload.filter(|_| pod.is_ready());
        if let Some(workload) = workload {
            self.plan_disruption(pod, workload);
        }
        let owner = pod.controller().filter(|_| uses_capacity && workload.is_none());
        let untracked =
            owner.map(|owner| UntrackedReplacement { pod: pod.clone(), baseline: health.take_baseline(owner) });
        self.batch.evictions.push(Eviction {
            namespace: pod.namespace().clone(),
            name: pod.name.clone(),
            uid: pod.uid.clone(),
            resource_version: (!pod.is_ready()).then_some(pod.resource_version),
            node: pod.node.clone(),
            taint: self.context.taint.clone(),
            declaration: self.context.paced.desired.source.id.clone(),
            reservation,
            untracked: untracked.map(Arc::new),
        });
        Ok(())
    }

    fn has_destination(&self, pod: &'a PodView) -> bool {
        let controller = pod.controller().and_then(|controller| self.context.health.pods.controller(controller));
        !controller.is_some_and(|view| view.is_pinned)
            && match self.context.new_capacity().check(pod) {
                Ok(_) => true,
                // An autoscaler may add a Node for a workload of several Pods, which is not tied to one Node.
                Err(FitError::NoMatchingNode) if controller.is_none_or(|view| view.replicas <= 1) => false,
                Err(_) => self.context.paced.rollout.capacity_check == CapacityCheck::Disabled,
            }
    }

    /// Succeeds if `workload` can lose `pod` now.
    fn check_workload(
        &self,
        pod: &'a PodView,
        workload: &'a Workload,
        terms: EvictionTerms<'a>,
    ) -> Result<(), Wait<'a>> {
        let DrainContext { health, timer, .. } = self.context;
        let is_due = |each: &&Disruption| self.batch.evictions.iter().any(|it| it.uid == each.record.uid);
        let in_batch = self.batch.planned.iter().filter(is_due).filter(|each| each.record.workload == *workload);
        let mut others: Vec<&Disruption> = self.context.list_disruptions_of(workload).collect();
        others.extend(in_batch);
        others.retain(|each| each.record.uid != pod.uid);
        if terms.pdb.is_none() && !others.is_empty() {
            return Err(Wait::OtherDisruption(workload));
        }
        if self.context.awaits_readiness(pod) {
            return Err(Wait::Readiness(pod));
        }
        for time in health.list_availability_times(workload) {
            timer.check_or_schedule(time);
        }
        let is_disrupted = |other: &PodView| others.iter().any(|each| each.record.uid == other.uid);
        let is_leaving = |other: &PodView| !health.is_live(other) || is_disrupted(other);
        if let Some(sibling) = find_awaited_sibling(pod, health.pods, is_leaving, health.now) {
            sibling
                .unready_since
                .inspect(|&since| _ = timer.check_or_schedule(time::saturating_add(since, SIBLING_TIMEOUT)));
            return Err(Wait::Sibling(pod, sibling));
        }
        let is_replicated = health.pods.controller(workload).is_some_and(|view| view.replicas > 1);
        let stays_available =
            |other: &PodView| other.uid != pod.uid && !is_disrupted(other) && health.is_available(other, workload);
        if pod.is_ready() && is_replicated && !health.list_live_pods(workload).any(stays_available) {
            return Err(if others.is_empty() {
                Wait::LastAvailable(pod, workload)
            } else {
                Wait::OtherDisruption(workload)
            });
        }
        Ok(())
    }

    /// Without a PDB or a replacement to wait for, an owner loses its next Pod once the previous one is gone.
    fn check_owner(&self, pod: &'a PodView, terms: EvictionTerms<'a>) -> Result<Option<Reservation>, Wait<'a>> {
        let DrainContext { health, paced, .. } = self.context;
        let is_serial = terms.pdb.is_none() && paced.rollout.strategy == Strategy::Paced;
        let Some(owner) = pod.controller().filter(|_| is_serial) else { return Ok(None) };
        let is_leaving =
            |other: &PodView| health.is_terminating(other) || health.evictions.is_unanswered(&other.uid, health.now);
        if health.pods.pods_of(owner).any(|other| other.uid != pod.uid && is_leaving(other)) {
            self.context.timer.check_or_schedule(health.now + TimeDelta::seconds(5));
            return Err(Wait::OtherDisruption(owner));
        }
        Ok(Some(Reservation::Owner(owner.clone())))
    }

    fn plan_disruption(&mut self, pod: &Arc<PodView>, workload: &'a Workload) {
        let mut rollouts = RolloutNames::default();
        rollouts.insert(self.context.paced);
        let (name, uid, baseline) = (pod.name.clone(), pod.uid.clone(), self.context.health.take_baseline(workload));
        let record = DisruptionRecord { workload: workload.clone(), pod: name, uid, rollouts, baseline, count: None };
        self.batch.planned.push(Disruption {
            record,
            node: Some(pod.node.clone()),
            pod: Some(pod.clone()),
            gone_at: None,
        });
    }
}
