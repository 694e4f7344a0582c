//! The cluster's disruptions and workload backoffs. This is authoritative, and each Node's annotation is its copy.
//!
//! A disruption is *planned* while its Pod is running and no request could have deleted it, and *open* afterwards.

use std::sync::Arc;

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};

use super::{
    annotation::{BackoffCause, DisruptionRecord, DrainRecord, WorkloadBackoff},
    health::PodHealth,
    message::Blocker,
};
use crate::{
    index::PodIndex,
    model::{Name, PodView, Workload},
};

/// How long a disruption lasts without a rollout. By then its Pod is most likely down for another reason.
pub(super) const ABANDONED_TIMEOUT: TimeDelta = TimeDelta::hours(1);
const FIRST_BACKOFF: TimeDelta = TimeDelta::hours(1);

#[derive(Clone, Debug)]
pub(super) struct Disruption {
    pub(super) record: DisruptionRecord,
    /// The Node that records it. `None` after that Node is deleted, until another adopts it.
    pub(super) node: Option<Name>,
    /// The evicted Pod, as a model of its replacement. Not known after a restart.
    pub(super) pod: Option<Arc<PodView>>,
    /// When its Pod was first seen to be gone.
    pub(super) gone_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Default)]
pub(super) struct Disruptions {
    /// Oldest first. There are at most a few for each draining Node.
    list: Vec<Disruption>,
    /// Each with the Node that records it.
    backoffs: Vec<(Name, WorkloadBackoff)>,
    /// Their Node is deleted or has its taint. The next Node to be decided for their declaration adopts them.
    orphaned_backoffs: Vec<WorkloadBackoff>,
}

impl Disruption {
    pub(super) fn find_pod<'a>(&self, pods: &'a PodIndex) -> Option<&'a Arc<PodView>> {
        pods.pod(&self.record.workload.namespace, &self.record.pod).filter(|pod| pod.uid == self.record.uid)
    }

    pub(super) fn is_pod_live(&self, health: PodHealth<'_>) -> bool {
        self.find_pod(health.pods).is_some_and(|pod| health.is_live(pod))
    }

    pub(super) fn is_open(&self, health: PodHealth<'_>) -> bool {
        !self.is_pod_live(health) || health.evictions.is_unanswered(&self.record.uid, health.now)
    }

    /// The live Pods that did not exist at the eviction, and have replaced no other Pod.
    pub(super) fn list_replacements<'a>(&'a self, health: PodHealth<'a>) -> impl Iterator<Item = &'a PodView> {
        health.list_live_pods(&self.record.workload).filter(|pod| !self.record.baseline.contains(pod))
    }

    /// Returns `None` while it is open. `all` are the cluster's disruptions.
    fn check_ended(&self, all: &[Self], health: PodHealth<'_>) -> Option<Ending> {
        let DisruptionRecord { workload, count, .. } = &self.record;
        if self.is_pod_live(health) {
            return None;
        }
        let Some(view) = health.pods.controller(workload).filter(|view| !view.is_deleted) else {
            return Some(Ending::NotNeeded);
        };
        // A Pod that could replace several goes to the latest disruption, which has the fewest other candidates.
        let candidate_count = self.list_replacements(health).count();
        let later = all.iter().filter(|other| other.record.workload == *workload && !other.is_pod_live(health));
        let later: Vec<_> = later.filter(|other| other.list_replacements(health).count() < candidate_count).collect();
        let is_available = |pod: &&PodView| health.is_available(pod, workload);
        let mut replacements = self.list_replacements(health).filter(is_available);
        match count {
            Some(count) => (replacements.count() >= *count).then_some(Ending::NotNeeded),
            None => replacements
                .find(|pod| later.iter().all(|other| other.record.baseline.contains(pod)))
                .map(|pod| Ending::ReplacedBy(Box::new(pod.clone()))),
        }
        .or_else(|| {
            (health.list_live_pods(workload).filter(is_available).count() >= view.replicas).then_some(Ending::NotNeeded)
        })
    }
}

enum Ending {
    ReplacedBy(Box<PodView>),
    /// The workload has enough available Pods, or is deleted.
    NotNeeded,
}

impl Disruptions {
    pub(super) fn is_empty(&self) -> bool {
        self.list.is_empty() && self.backoffs.is_empty() && self.orphaned_backoffs.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Disruption> {
        self.list.iter()
    }

    pub(super) fn of_node<'a>(&'a self, node: &'a Name) -> impl Iterator<Item = &'a Disruption> {
        self.list.iter().filter(move |each| each.node.as_ref() == Some(node))
    }

    /// Those that are open or about to be, on any Node.
    pub(super) fn list_active<'a>(&'a self, health: PodHealth<'a>) -> impl Iterator<Item = &'a Disruption> {
        let is_due = move |each: &Disruption| health.evictions.retry_at(&each.record.uid, health.now).is_none();
        self.list.iter().filter(move |each| each.is_open(health) || is_due(each))
    }

    pub(super) fn insert(&mut self, disruption: Disruption) {
        let DisruptionRecord { workload, uid, .. } = &disruption.record;
        let is_same = |other: &&mut Disruption| {
            (&other.record.workload, &other.record.uid) == (workload, uid)
                && (!uid.is_empty() || other.node == disruption.node)
        };
        match self.list.iter_mut().find(is_same) {
            Some(existing) => existing.record.rollouts.merge(disruption.record.rollouts),
            None => self.list.push(disruption),
        }
    }

    /// Adds what `node`'s annotation has and this does not, as after a restart or another leader's write.
    pub(super) fn load(&mut self, node: &Name, record: DrainRecord) {
        for record in record.disruptions {
            self.insert(Disruption { record, node: Some(node.clone()), pod: None, gone_at: None });
        }
        for backoff in record.backoffs {
            if !self.backoffs.iter().any(|(holder, other)| holder == node && other.workload == backoff.workload) {
                self.backoffs.push((node.clone(), backoff));
            }
        }
    }

    /// Returns the part of `node`'s annotation that [`Self::load`] reads.
    pub(super) fn to_record(&self, node: &Name) -> DrainRecord {
        let mut disruptions: Vec<_> = self.of_node(node).map(|each| each.record.clone()).collect();
        disruptions.sort_by(|one, other| (&one.workload, &one.pod).cmp(&(&other.workload, &other.pod)));
        let backoffs = self.backoffs.iter().filter(|(holder, _)| holder == node).map(|(_, backoff)| backoff.clone());
        DrainRecord { disruptions, backoffs: backoffs.collect(), ..DrainRecord::default() }
    }

    /// Ends those of `node` whose Pod is replaced. Removes and returns the planned ones, which a drain plans anew.
    pub(super) fn refresh(&mut self, node: &Name, health: PodHealth<'_>) -> Vec<Disruption> {
        let is_own = |each: &Disruption| each.node.as_ref() == Some(node);
        let planned = self.list.extract_if(.., |each| is_own(each) && !each.is_open(health)).collect();
        for each in self.list.iter_mut().filter(|each| is_own(each)) {
            if !each.find_pod(health.pods).is_some_and(|pod| health.is_live(pod) || health.is_terminating(pod)) {
                each.gone_at.get_or_insert(health.now);
            }
        }
        let find_replaced = |list: &[Disruption]| {
            let mut own = list.iter().enumerate().filter(|(_, each)| is_own(each));
            own.find_map(|(index, each)| Some((index, each.check_ended(list, health)?)))
        };
        while let Some((index, ending)) = find_replaced(&self.list) {
            let ended = self.list.remove(index);
            let Ending::ReplacedBy(replacement) = ending else { continue };
            // Each eviction needs a replacement of its own.
            for other in &mut self.list {
                if other.record.workload == ended.record.workload && other.record.count.is_none() {
                    other.record.baseline.insert(&replacement);
                }
            }
        }
        planned
    }

    /// Applies `keep` to the disruptions of `node`, or with `None` to those without a Node.
    pub(super) fn retain(&mut self, node: Option<&Name>, mut keep: impl FnMut(&mut Disruption) -> bool) {
        self.list.retain_mut(|each| each.node.as_ref() != node || keep(each));
    }

    pub(super) fn remove_node(&mut self, node: &Name, now: DateTime<Utc>) {
        self.assign_backoffs(node, |_| false, now);
        for each in self.list.iter_mut().filter(|each| each.node.as_ref() == Some(node)) {
            each.node = None;
            each.gone_at.get_or_insert(now);
        }
    }

    pub(super) fn start_backoff(
        &mut self,
        node: &Name,
        workload: &Workload,
        cause: BackoffCause,
        declaration_hash: u32,
        health: PodHealth<'_>,
    ) {
        let revision = get_revision(workload, health.pods).to_owned();
        let earlier = self.backoffs.iter().map(|(_, backoff)| backoff);
        let earlier = earlier.filter(|each| each.workload == *workload && each.revision == revision);
        // A failure during a backoff is the same failure, seen by another drain.
        let counts = earlier.map(|each| each.failure_count.saturating_sub((health.now < each.until).into()));
        let failure_count = counts.max().unwrap_or(0).min(10);
        let until = (health.now + FIRST_BACKOFF * (1 << failure_count)).trunc_subsecs(0);
        let (workload, failure_count) = (workload.clone(), failure_count + 1);
        self.backoffs.retain(|(holder, each)| holder != node || each.workload != workload);
        let backoff = WorkloadBackoff { workload, cause, until, failure_count, revision, declaration_hash };
        self.backoffs.push((node.clone(), backoff));
    }

    /// Makes `node` record the backoffs whose declaration it waits for, and no others.
    pub(super) fn assign_backoffs(&mut self, node: &Name, is_declared: impl Fn(u32) -> bool, now: DateTime<Utc>) {
        let dropped =
            self.backoffs.extract_if(.., |(holder, each)| holder == node && !is_declared(each.declaration_hash));
        self.orphaned_backoffs.extend(dropped.map(|(_, backoff)| backoff));
        self.orphaned_backoffs.retain(|each| each.cause == BackoffCause::Unschedulable && now < each.until);
        let backoffs = self.orphaned_backoffs.extract_if(.., |each| is_declared(each.declaration_hash)).collect();
        self.load(node, DrainRecord { backoffs, ..DrainRecord::default() });
    }

    /// Returns the backoff that keeps `workload`'s Pods on `node` from being evicted, and when it ends.
    pub(super) fn find_backoff(
        &self,
        node: &Name,
        workload: &Workload,
        health: PodHealth<'_>,
    ) -> Option<(Blocker, DateTime<Utc>)> {
        self.backoffs.iter().find_map(|(holder, backoff)| {
            let &WorkloadBackoff { cause, until, .. } = backoff;
            if backoff.workload != *workload
                || until <= health.now
                || backoff.revision != get_revision(workload, health.pods)
            {
                return None;
            }
            match cause {
                BackoffCause::Unschedulable => {
                    Some((Blocker::ReplacementUnschedulable(workload.clone(), until), until))
                }
                BackoffCause::Rescheduled if holder == node => {
                    Some((Blocker::RescheduledToSameNode(workload.clone(), until), until))
                }
                BackoffCause::Rescheduled => None,
            }
        })
    }
}

/// It is empty for an owner that is not cached.
fn get_revision<'a>(workload: &Workload, pods: &'a PodIndex) -> &'a str {
    pods.controller(workload).map_or("", |view| &view.revision)
}
