//! The drains of one cluster: what is remembered between decisions, and what happens between them.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use chrono::{DateTime, TimeDelta, Utc};

use super::{
    annotation::DrainRecord,
    context::RequeueTimer,
    disruption::{ABANDONED_TIMEOUT, Disruptions},
    eviction::{Eviction, EvictionOutcome, Evictions},
    placement::Destinations,
    planner::{NodePlan, NodePlanner, WriteHealth},
    policy::{DrainDecision, DrainPolicy, DrainRequest, NoDrain},
    queue::{DrainQueue, QueueEntry, TaintDrain},
};
use crate::{
    index::{ClusterIndex, DesiredState, WorkloadObject, WorkloadReader},
    model::{Name, Names, NodeView},
    support::{MultiMap, TimerQueue},
};

/// How long a Node that cannot be written keeps a drain that has started.
const WRITE_FAILURE_TIMEOUT: TimeDelta = TimeDelta::seconds(30);
/// How soon after any change blocked Nodes are checked again. With many of them it is longer, to bound the CPU time.
const MIN_RECHECK_DELAY: TimeDelta = TimeDelta::seconds(1);
const RECHECK_DELAY_PER_NODE: TimeDelta = TimeDelta::milliseconds(10);

/// Each poll of the engine calls, in this order:
///
/// 1. [`take_nodes_to_decide`](Self::take_nodes_to_decide), and then `decide` with [`as_policy`](Self::as_policy)
///    for those and every other changed Node.
/// 2. [`start_evictions`](Self::start_evictions), if no Node is left to decide. So an eviction is always sent in the
///    poll that decided it.
///
/// All that must survive a restart is on the Nodes.
#[derive(Debug, Default)]
pub struct DrainScheduler {
    nodes: BTreeMap<Name, NodeMemory>,
    queue: DrainQueue,
    disruptions: Disruptions,
    evictions: Evictions,
    /// Built at the first capacity check.
    destinations: OnceCell<Destinations>,
    /// The evictions that were due at each Node's last decision.
    due: BTreeMap<Name, Vec<Eviction>>,
    decided_in_this_poll: BTreeSet<Name>,
    /// By namespace, the Nodes with a drain or a disruption that a change in it may advance.
    subscribers: MultiMap<Name, Name>,
    timers: TimerQueue<Name, DateTime<Utc>>,
    recheck_at: Option<DateTime<Utc>>,
    last_recheck_size: i32,
    to_decide: BTreeSet<Name>,
}

#[derive(Debug, Default)]
struct NodeMemory {
    /// The annotation that was last loaded into `disruptions`.
    loaded: Option<DrainRecord>,
    write_failure: Option<WriteFailure>,
    namespaces: BTreeSet<Name>,
}

#[derive(Clone, Copy, Debug)]
struct WriteFailure {
    since: DateTime<Utc>,
    retry_at: DateTime<Utc>,
}

struct IndexedScheduler<'a>(&'a mut DrainScheduler, &'a ClusterIndex);

impl DrainPolicy for IndexedScheduler<'_> {
    fn decide_drain(&mut self, request: &DrainRequest<'_>, reader: &dyn WorkloadReader) -> DrainDecision {
        self.0.decide_drain(self.1, request, reader)
    }
}

impl DrainScheduler {
    /// The policy for decisions about the Nodes of `index`.
    pub fn as_policy<'a>(&'a mut self, index: &'a ClusterIndex) -> impl DrainPolicy + use<'a> {
        IndexedScheduler(self, index)
    }

    fn decide_drain(
        &mut self,
        index: &ClusterIndex,
        request: &DrainRequest<'_>,
        reader: &dyn WorkloadReader,
    ) -> DrainDecision {
        let DrainRequest { node, now, .. } = *request;
        let (name, names) = (&node.name, request.names());
        let record = DrainRecord::read(&node.managed, names);
        let has_orphans = self.disruptions.iter().any(|each| each.node.is_none());
        if request.missing.is_empty() && record.is_none() && !has_orphans && !self.nodes.contains_key(name) {
            return NoDrain.decide_drain(request, reader);
        }
        let before = self.disruptions.to_record(name);
        self.load_record(name, record.as_ref());
        let (timer, failure) = (RequeueTimer::new(now), self.nodes.get(name).and_then(|memory| memory.write_failure));
        let write_health = match failure {
            None => WriteHealth::Healthy,
            Some(failure) if timer.check_or_schedule(failure.since + WRITE_FAILURE_TIMEOUT) => WriteHealth::TimedOut,
            Some(_) => WriteHealth::Failing,
        };
        let disruption_count = self.disruptions.iter().count();
        let previous = self.queue.remove(name).drains;
        let was_stalled = is_stalled(&previous);
        let Self { destinations, queue, evictions, disruptions, .. } = self;
        let (record, timer) = (record.as_ref(), &timer);
        let planner =
            NodePlanner { request, reader, record, write_health, index, destinations, queue, evictions, timer };
        let NodePlan { decision, entry, evictions } = planner.plan(previous, disruptions);

        let is_written = decision.ready_taints.is_empty() && decision.fields.is_written(&node.managed, names);
        if failure.is_some_and(|failure| timer.check_or_schedule(failure.retry_at) && is_written) {
            self.nodes.entry(name.clone()).or_default().write_failure = None;
            self.to_decide.insert(name.clone());
        }
        if is_written && !evictions.is_empty() {
            self.due.insert(name.clone(), evictions);
            self.decided_in_this_poll.insert(name.clone());
        } else {
            self.due.remove(name);
        }
        if is_stalled(&entry.drains) && !was_stalled {
            self.handle_cluster_change(now);
        }
        // This decision has read the Pod cache, and there may be no write to cause one that releases it.
        if request.missing.is_empty() && self.disruptions.iter().count() < disruption_count {
            self.to_decide.insert(name.clone());
        }
        let after = self.disruptions.to_record(name);
        self.enqueue_dependent_nodes(name, &before, &after, now);
        self.timers.set(name, timer.get());
        self.store_entry(name, entry, &after, reader);
        decision
    }

    /// Reads the disruptions that a Node records. Call it for a changed Node that cannot be decided yet.
    pub fn load_annotation(&mut self, node: &NodeView, names: &Names) {
        self.load_record(&node.name, DrainRecord::read(&node.managed, names).as_ref());
    }

    fn load_record(&mut self, node: &Name, record: Option<&DrainRecord>) {
        if self.nodes.get(node).and_then(|memory| memory.loaded.as_ref()) != record {
            self.disruptions.load(node, record.cloned().unwrap_or_default());
            self.nodes.entry(node.clone()).or_default().loaded = record.cloned();
        }
    }

    /// Has the Nodes decided that may have waited for a disruption or a backoff that `node` no longer has.
    fn enqueue_dependent_nodes(&mut self, node: &Name, before: &DrainRecord, after: &DrainRecord, now: DateTime<Utc>) {
        for ended in before.disruptions.iter().filter(|old| after.disruptions.iter().all(|new| new.uid != old.uid)) {
            let others = self.subscribers.get(&ended.workload.namespace).filter(|other| *other != node);
            self.to_decide.extend(others.cloned());
        }
        if before.backoffs != after.backoffs {
            self.handle_cluster_change(now);
        }
    }

    fn store_entry(&mut self, node: &Name, entry: QueueEntry, record: &DrainRecord, reader: &dyn WorkloadReader) {
        let mut namespaces: BTreeSet<_> = record.disruptions.iter().map(|it| it.workload.namespace.clone()).collect();
        if entry.drains.iter().any(|drain| drain.state.is_active()) {
            namespaces
                .extend(reader.cached_pods_on(node).unwrap_or_default().iter().map(|pod| pod.namespace().clone()));
        }
        let memory = self.nodes.entry(node.clone()).or_default();
        for namespace in memory.namespaces.difference(&namespaces) {
            self.subscribers.remove(namespace, node);
        }
        for namespace in namespaces.difference(&memory.namespaces) {
            self.subscribers.insert(namespace.clone(), node.clone());
        }
        memory.namespaces = namespaces;
        if entry.drains.is_empty() && memory.loaded.is_none() && *record == DrainRecord::default() {
            self.nodes.remove(node);
        }
        self.queue.insert(node, entry);
    }

    /// Call it before each decision, whether or not that reaches the policy.
    pub fn update_destination(&mut self, node: &Name, desired: &DesiredState<'_>) {
        if let Some(destinations) = self.destinations.get_mut() {
            destinations.update(node, desired);
        }
    }

    /// The same for a Node whose decision is postponed. It costs nothing unless capacity has been checked.
    pub fn recompute_destination(&mut self, index: &ClusterIndex, node: &NodeView) {
        if self.destinations.get().is_some() {
            self.update_destination(&node.name, &index.compute_desired_state(node));
        }
    }

    /// For a Node whose decision did not reach the policy, because it is not ours or must not be written.
    pub fn skip_node(&mut self, index: &ClusterIndex, node: &NodeView, names: &Names, now: DateTime<Utc>) {
        let Some(memory) = self.forget_drains(index, &node.name, now) else { return };
        let since = memory.write_failure.map_or(now, |failure| failure.since);
        // Its drain counts until its end is written.
        if let Some(record) = DrainRecord::read(&node.managed, names).filter(|_| now < since + WRITE_FAILURE_TIMEOUT) {
            let write_failure = Some(WriteFailure { since, retry_at: now });
            self.nodes.insert(node.name.clone(), NodeMemory { write_failure, ..NodeMemory::default() });
            self.queue.insert(
                &node.name,
                QueueEntry { held_groups: record.list_groups().cloned().collect(), ..<_>::default() },
            );
            self.timers.set(&node.name, Some(since + WRITE_FAILURE_TIMEOUT));
        }
    }

    pub fn remove_node(&mut self, index: &ClusterIndex, node: &Name, now: DateTime<Utc>) {
        self.forget_drains(index, node, now);
        if let Some(destinations) = self.destinations.get_mut() {
            destinations.remove(node);
        }
    }

    /// The Node's disruptions stay, for another Node of their groups to adopt.
    fn forget_drains(&mut self, index: &ClusterIndex, node: &Name, now: DateTime<Utc>) -> Option<NodeMemory> {
        let memory = self.nodes.remove(node)?;
        for namespace in &memory.namespaces {
            self.subscribers.remove(namespace, node);
            self.to_decide.extend(self.subscribers.get(namespace).cloned());
        }
        let orphans = self.disruptions.to_record(node).disruptions;
        if !orphans.is_empty() {
            let can_adopt = |other: &&NodeView| {
                let paced_taints = index.compute_desired_state(other).paced_taints;
                paced_taints.iter().any(|paced| orphans.iter().any(|orphan| orphan.rollouts.shares_group(paced)))
            };
            self.to_decide.extend(index.nodes().filter(can_adopt).map(|other| other.name.clone()));
        }
        self.disruptions.remove_node(node, now);
        self.queue.remove(node);
        self.due.remove(node);
        self.timers.set(node, None);
        Some(memory)
    }

    /// Lets other Nodes go ahead of one whose writes fail, until `retry_at` has passed and it needs no write.
    pub fn defer_node(&mut self, node: &Name, retry_at: DateTime<Utc>, now: DateTime<Utc>) {
        let Some(memory) = self.nodes.get_mut(node) else { return };
        let since = memory.write_failure.map_or(now, |failure| failure.since);
        // Each decision of the Node calls this, so deciding it again without a change would be a loop.
        if memory.write_failure.replace(WriteFailure { since, retry_at }).is_none_or(|old| old.retry_at != retry_at) {
            self.to_decide.insert(node.clone());
        }
    }

    /// For any change that could unblock a Node.
    pub fn handle_cluster_change(&mut self, now: DateTime<Utc>) {
        if !self.nodes.is_empty() {
            self.recheck_at.get_or_insert(now + MIN_RECHECK_DELAY.max(RECHECK_DELAY_PER_NODE * self.last_recheck_size));
        }
    }

    /// Call it before a new list of all Pods starts. That shows every answered eviction, unless a restore of etcd has
    /// undone it.
    pub fn handle_cache_reset(&mut self, now: DateTime<Utc>) {
        self.evictions.forget_answered(now);
    }

    pub fn handle_object_change(&mut self, object: &WorkloadObject, now: DateTime<Utc>) {
        self.handle_cluster_change(now);
        self.to_decide.extend(object.namespace().into_iter().flat_map(|it| self.subscribers.get(it)).cloned());
    }

    pub fn handle_eviction_reply(&mut self, eviction: &Eviction, outcome: EvictionOutcome, now: DateTime<Utc>) {
        self.evictions.finish(&eviction.uid, outcome, now);
        self.to_decide.extend(self.subscribers.get(&eviction.namespace).chain([&eviction.node]).cloned());
    }

    /// `may_evict` says whether the engine would send an eviction for a Node now.
    pub fn take_nodes_to_decide(&mut self, may_evict: impl Fn(&Name) -> bool, now: DateTime<Utc>) -> BTreeSet<Name> {
        self.decided_in_this_poll.clear();
        let mut nodes = std::mem::take(&mut self.to_decide);
        nodes.extend(std::iter::from_fn(|| self.timers.pop_expired(now)));
        if self.evictions.expire(now) {
            self.handle_cluster_change(now);
        }
        if self.recheck_at.take_if(|time| *time <= now).is_some() {
            let rechecked: Vec<_> = self.queue.list_nodes_to_recheck().cloned().collect();
            self.last_recheck_size = rechecked.len().try_into().unwrap_or(i32::MAX);
            nodes.extend(rechecked);
        }
        let has_capacity = |eviction: &Eviction| self.evictions.has_capacity_for(&eviction.declaration);
        let sendable = self.due.iter().filter(|(node, due)| may_evict(node) && due.iter().any(has_capacity));
        nodes.extend(sendable.map(|(node, _)| node.clone()));
        nodes
    }

    /// Admits queued Nodes, and returns the evictions to send, up to a total of `max_in_flight`. Each must be answered
    /// through [`Self::handle_eviction_reply`].
    pub fn start_evictions(
        &mut self,
        may_evict: impl Fn(&Name) -> bool,
        max_in_flight: usize,
        now: DateTime<Utc>,
    ) -> Vec<Eviction> {
        self.disruptions.retain(None, |orphan| orphan.gone_at.is_none_or(|time| now < time + ABANDONED_TIMEOUT));
        if self.nodes.is_empty() {
            self.destinations.take();
        }
        // A Node that is yet to be decided may adopt a disruption, and then counts towards its group's limit.
        if !self.to_decide.is_empty() && self.disruptions.iter().any(|each| each.node.is_none()) {
            return Vec::new();
        }
        for node in self.queue.rebalance(now) {
            self.due.remove(&node);
            self.to_decide.insert(node);
        }
        let mut started = Vec::new();
        for node in std::mem::take(&mut self.decided_in_this_poll).into_iter().filter(|node| may_evict(node)) {
            for eviction in self.due.get(&node).into_iter().flatten() {
                if self.evictions.in_flight_count() < max_in_flight && self.evictions.try_start(eviction) {
                    self.to_decide.insert(node.clone());
                    started.push(eviction.clone());
                }
            }
        }
        started
    }

    /// When the engine must poll even if nothing else happens.
    pub fn next_deadline(&self, now: DateTime<Utc>) -> Option<DateTime<Utc>> {
        let immediate = (!self.to_decide.is_empty()).then_some(now);
        // Nothing announces the end of a pause after a 429.
        let retry = (!self.due.is_empty()).then(|| now + MIN_RECHECK_DELAY);
        [immediate, retry, self.recheck_at, self.timers.next_deadline(), self.evictions.next_expiry()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Returns true if `node` counts towards `maxEvictingNodes`.
    pub fn is_draining(&self, node: &str) -> bool {
        self.queue.is_active(node)
    }

    /// Returns true if it stores no timestamp.
    pub fn is_idle(&self) -> bool {
        self.nodes.is_empty() && self.disruptions.is_empty() && self.evictions.is_empty()
    }
}

fn is_stalled(drains: &[TaintDrain]) -> bool {
    drains.iter().filter_map(|drain| drain.state.progress()).any(|progress| progress.is_stalled)
}
