//! A Node patch starts and ends a drain only when it may.

use std::collections::{BTreeMap, BTreeSet};

use chrono::TimeDelta;
use taintsync_api::Effect;

use super::{Invariant, ObservedRevisions, Violation, ensure};
use crate::{
    model::{
        Time,
        apps::APPS,
        node::{CordonOwner, Node},
        store::{Revision, State, Store},
        taint::{QUEUED, Taint, TaintEdit},
        workload::{EvictionRecord, Pod},
    },
    oracle::{DrainGroup, ExpectedState},
    simulation::Simulation,
};

/// A Node patch cannot have a precondition on Pods, so a taint deletes a Pod that was bound after the engine's last
/// read. The Pod must have been bound at most this long before the patch was sent.
const MAX_POD_READ_AGE: TimeDelta = TimeDelta::seconds(10);
/// For this long after a failed write to a Node, the engine may defer that Node and drain another in addition.
const WRITE_FAILURE_EXEMPTION: TimeDelta = TimeDelta::seconds(60);
/// An excess of draining Nodes must end within this time after the last fault.
const MAX_EXCESS_DURATION: TimeDelta = TimeDelta::seconds(60);
const EXCESS_CHECK_INTERVAL: TimeDelta = TimeDelta::seconds(10);

pub(super) fn check_write(
    simulation: &mut Simulation,
    before: &Node,
    after: &Node,
    edits: &[TaintEdit],
    observed: ObservedRevisions,
) {
    for taint in edits.iter().filter_map(TaintEdit::written_taint).filter(|taint| taint.id.effect == Effect::NoExecute)
    {
        simulation.record_check(check_no_pod_deleted(simulation.store.current(), after, taint, observed));
        // A previous leader cannot know of its successor's evictions.
        let is_for_taint = |eviction: EvictionRecord| {
            (eviction.node_uid, eviction.taint_id) == (after.uid, taint.id) && eviction.term <= observed.term
        };
        let is_ready = simulation.store.list_node_versions(observed.nodes, &after.name).all(|node| node.is_ready);
        // A terminating Pod is not awaited on a Node that is not Ready, nor by a rollout that starts anew after a revert.
        if is_ready && before.has_taint(QUEUED) {
            simulation.record_check(check_evicted_pods_deleted(simulation, after, taint, is_for_taint));
        }
        let disruptions = &simulation.store.current().disruptions;
        let open = disruptions.iter().find(|disruption| is_for_taint(disruption.eviction));
        simulation.record_check(ensure(open.is_none(), Invariant::TaintWaitsForReplacement, || {
            format!("{taint} is set on Node {} before Pod {} is replaced", after.name, open.unwrap().pod_uid)
        }));
    }
    let keeps_cordon = before.cordon != Some(CordonOwner::User) || after.cordon.is_some();
    simulation.record_check(ensure(keeps_cordon, Invariant::ForeignCordonIsKept, || format!("Node {}", after.name)));
    if after.is_draining() && !before.is_draining() {
        simulation.record_check(check_drain_start(simulation, after, observed));
        if !std::mem::replace(&mut simulation.scheduled.excess_drain_check, true) {
            schedule_excess_check(simulation, None);
        }
    }
}

/// The server enforces PDBs on evictions, so only a taint can violate one: by deleting a Pod that was not evicted.
fn check_no_pod_deleted(
    state: &State,
    node: &Node,
    taint: &Taint,
    observed: ObservedRevisions,
) -> Result<(), Violation> {
    let is_exempt =
        |pod: &Pod| pod.bound_revision > observed.node_pods && observed.sent_time - pod.bound_at <= MAX_POD_READ_AGE;
    let mut pods = state.list_pods_on(&node.name);
    let deleted = pods.find(|pod| pod.is_active() && APPS[pod.app].is_deleted_by(taint) && !is_exempt(pod));
    ensure(deleted.is_none(), Invariant::TaintDeletesNoPod, || format!("{taint} deletes Pod {}", deleted.unwrap().uid))
}

/// The taint deletes the DaemonSet Pods that an evicted Pod needs until the end of its grace period.
fn check_evicted_pods_deleted(
    simulation: &Simulation,
    node: &Node,
    taint: &Taint,
    is_for_taint: impl Fn(EvictionRecord) -> bool,
) -> Result<(), Violation> {
    let terminating = simulation.store.current().list_pods_on(&node.name).find(|pod| {
        pod.eviction.is_some_and(&is_for_taint)
            && APPS[pod.app].is_deleted_by(taint)
            && pod.deletion_timestamp > Some(simulation.now)
    });
    ensure(terminating.is_none(), Invariant::TaintWaitsForPodDeletion, || {
        format!("{taint} is set on Node {} while Pod {} terminates", node.name, terminating.unwrap().uid)
    })
}

/// Returns the groups that `node` drains for, whichever of its pending taints the drain is for, and whichever revision
/// since `revision` the engine has observed.
fn find_certain_groups(store: &Store, node: &Node, revision: Revision) -> BTreeSet<DrainGroup> {
    let mut common_groups: Option<BTreeSet<_>> = None;
    let has_label_change = store.list_node_versions(revision, &node.name).any(|version| version.labels != node.labels);
    for state in store.list_changes(revision, |state| &state.declarations).filter(|_| !has_label_change) {
        let expected = ExpectedState::compute(state, node);
        let mut groups_by_taint: Vec<_> =
            expected.list_pending_taints(node).map(|taint| expected.find_drain_groups(taint.id)).collect();
        if groups_by_taint.is_empty() {
            return BTreeSet::new();
        }
        groups_by_taint.extend(common_groups);
        common_groups = groups_by_taint.into_iter().reduce(|one, other| &one & &other);
    }
    common_groups.unwrap_or_default()
}

/// No lock spans two Nodes, so this counts only the drains that the leader has started or observed. A Node with an open
/// disruption counts even if it has been released.
fn check_drain_start(simulation: &Simulation, node: &Node, observed: ObservedRevisions) -> Result<(), Violation> {
    let (store, state) = (&simulation.store, simulation.store.current());
    let has_recent_failure = |node: &Node| {
        let failed_at = simulation.network.node_write_failed_at.get(&node.name);
        failed_at.is_some_and(|failed_at| observed.sent_time - *failed_at <= WRITE_FAILURE_EXEMPTION)
    };
    if has_recent_failure(node) || observed.nodes < store.restored_at() {
        return Ok(());
    }
    let is_counted = |other: &Node| {
        let is_known_drain = other.is_draining()
            && (other.writer_node_list_id == observed.node_list_id
                || store.list_node_versions(observed.nodes, &other.name).all(Node::is_draining));
        let has_disruption = state.disruptions.iter().any(|disruption| {
            disruption.eviction.node_uid == other.uid
                && disruption.revision <= observed.sent_at
                && disruption.eviction.term == observed.term
                && !other.has_taint(disruption.eviction.taint_id)
        });
        other.name != node.name && !has_recent_failure(other) && (is_known_drain || has_disruption)
    };
    let others: Vec<_> = state
        .nodes
        .values()
        .filter(|other| is_counted(other))
        .map(|other| find_certain_groups(store, other, other.drain_start_revision.min(observed.min_revision())))
        .collect();
    for group in find_certain_groups(store, node, observed.min_revision()) {
        let other_count = others.iter().filter(|groups| groups.contains(&group)).count();
        ensure(other_count < simulation.config.rollout.max_evicting_nodes, Invariant::DrainsAreLimited, || {
            format!("Node {} starts a drain beside {other_count} others in {group:?}", node.name)
        })?;
    }
    Ok(())
}

/// Checks periodically, while any Node drains, that an excess over `maxEvictingNodes` ends, whatever has caused it.
fn schedule_excess_check(simulation: &mut Simulation, excess_since: Option<Time>) {
    simulation.schedule(EXCESS_CHECK_INTERVAL, move |simulation| {
        let (store, limit) = (&simulation.store, simulation.config.rollout.max_evicting_nodes);
        let draining: Vec<_> = store.current().nodes.values().filter(|node| node.is_draining()).collect();
        let mut drain_counts = BTreeMap::<_, usize>::new();
        for node in draining.iter().filter(|_| draining.len() > limit) {
            for group in find_certain_groups(store, node, store.current_revision()) {
                *drain_counts.entry(group).or_default() += 1;
            }
        }
        let excess = drain_counts.into_iter().find(|(_, drain_count)| *drain_count > limit);
        let excess_since = excess.as_ref().map(|_| excess_since.unwrap_or(simulation.now));
        let is_valid = excess_since
            .is_none_or(|since| simulation.now - since.max(simulation.network.last_fault_end) < MAX_EXCESS_DURATION);
        // After an etcd restore, a Node can be draining again without a write.
        if simulation.is_recovering && draining.is_empty() {
            simulation.scheduled.excess_drain_check = false;
        } else {
            schedule_excess_check(simulation, excess_since);
        }
        simulation.record_check(ensure(is_valid, Invariant::ExcessDrainEnds, || {
            let (group, drain_count) = excess.unwrap();
            format!("{drain_count} Nodes in {group:?} have been draining for {MAX_EXCESS_DURATION}")
        }));
    });
}
