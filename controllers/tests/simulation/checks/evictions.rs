//! Each eviction is required, is part of a drain, and keeps its workload available.
//!
//! The Nodes, the Pods and the controllers have separate watches, so each is compared with its own observed revision.

use std::cmp::Ordering;

use chrono::TimeDelta;
use taintsync_api::names;

use super::{Invariant, ObservedRevisions, Violation, ensure};
use crate::{
    disruptions::Disruption,
    model::{
        apps::{APPS, WITH_PDB},
        node::Node,
        store::State,
        taint::QUEUED,
        workload::{Phase, Pod},
    },
    oracle::ExpectedState,
    simulation::Simulation,
};

/// How long a Pod must have been unready before it is evicted under `Paced`.
const UNREADY_TIMEOUT: TimeDelta = TimeDelta::minutes(5);

/// Checks an eviction just before it is applied.
pub(crate) fn check_eviction(simulation: &mut Simulation, pod: &Pod, observed: ObservedRevisions) {
    let (eviction, rollout) = (Eviction { simulation, pod, observed }, simulation.config.rollout);
    let mut results = vec![eviction.check_required(), eviction.check_node_draining()];
    if rollout.is_paced {
        results.extend([eviction.check_replaceable(), eviction.check_readiness()]);
        if rollout.has_capacity_check {
            results.push(eviction.check_capacity());
        }
        if pod.is_ready() {
            results.push(eviction.check_other_pod_available());
            results.extend((pod.app != WITH_PDB).then(|| eviction.check_no_open_disruption()));
        }
    }
    for result in results {
        simulation.record_check(result);
    }
}

struct Eviction<'a> {
    simulation: &'a Simulation,
    pod: &'a Pod,
    observed: ObservedRevisions,
}

impl Eviction<'_> {
    fn ensure(&self, is_satisfied: bool, invariant: Invariant) -> Result<(), Violation> {
        ensure(is_satisfied, invariant, || format!("Pod {} is evicted from Node {}", self.pod.uid, self.pod.node))
    }

    fn list_pod_states(&self) -> impl Iterator<Item = &State> {
        self.simulation.store.list_changes(self.observed.pods, |state| &state.pods)
    }

    fn list_expected_states<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = ExpectedState<'a>> {
        let states = self.simulation.store.list_changes(self.observed.min_revision(), |state| &state.declarations);
        states.map(move |state| ExpectedState::compute(state, node))
    }

    fn check_required(&self) -> Result<(), Violation> {
        let requires_eviction = |node: &Node| {
            self.list_expected_states(node).any(|expected| {
                !expected.is_frozen
                    && expected.list_pending_taints(node).any(|taint| APPS[self.pod.app].is_deleted_by(&taint))
            })
        };
        let mut versions = self.simulation.store.list_node_versions(self.observed.nodes, &self.pod.node);
        self.ensure(versions.any(requires_eviction), Invariant::EvictionIsRequired)
    }

    /// The drain must have been stored when the request was sent, and not have been ended by an acknowledged patch.
    fn check_node_draining(&self) -> Result<(), Violation> {
        let is_draining = |node: &Node| {
            node.is_draining()
                || (self.simulation.config.rollout.cordons && node.cordon.is_some() && node.has_taint(QUEUED))
        };
        let first = self.observed.nodes.max(self.observed.own_node_write);
        let mut states = self.simulation.store.states_since(first).iter().take(self.observed.sent_at - first + 1);
        let is_valid = states.any(|state| state.nodes.get(&self.pod.node).is_some_and(|node| is_draining(node)));
        self.ensure(is_valid, Invariant::EvictionIsPartOfDrain)
    }

    fn check_replaceable(&self) -> Result<(), Violation> {
        self.ensure(APPS[self.pod.app].is_replicated(), Invariant::EvictedPodHasController)
    }

    fn check_readiness(&self) -> Result<(), Violation> {
        let is_valid = |pod: &Pod| {
            let unready_since = if pod.phase == Phase::Pending { pod.created_at } else { pod.ready_transition_at };
            pod.uid == self.pod.uid && (pod.is_ready() || unready_since + UNREADY_TIMEOUT <= self.observed.sent_time)
        };
        let mut versions = self.list_pod_states().filter_map(|state| state.pods.get(&self.pod.name));
        self.ensure(versions.any(|pod| is_valid(pod)), Invariant::UnreadyPodIsAwaited)
    }

    /// Another Node must have room, and admit the Pod both with its present taints and with its declared ones.
    fn check_capacity(&self) -> Result<(), Violation> {
        let (store, app) = (&self.simulation.store, &APPS[self.pod.app]);
        let has_room = |node: &Node| {
            self.list_pod_states().any(|state| {
                let active = state.list_pods_on(&node.name).filter(|pod| pod.is_active());
                active.map(|pod| APPS[pod.app].cpu_count).sum::<usize>() + app.cpu_count <= node.cpu_count
            })
        };
        let tolerates_declared_taints = |node: &Node| {
            self.list_expected_states(node).any(|expected| {
                expected.is_frozen || expected.list_always_taints().all(|taint| app.tolerates_permanently(&taint))
            })
        };
        let mut nodes =
            store.list_changes(self.observed.nodes, |state| &state.nodes).flat_map(|state| state.nodes.values());
        let fits = nodes.any(|node| {
            node.name != self.pod.node && node.admits(app) && has_room(node) && tolerates_declared_taints(node)
        });
        self.ensure(fits, Invariant::EvictedPodFitsElsewhere)
    }

    fn check_no_open_disruption(&self) -> Result<(), Violation> {
        let state = self.simulation.store.current();
        // Once a disruption's Node is deleted, a later leader knows of it only if another Node has taken it over.
        let is_recorded = |Disruption { eviction, pod_uid, .. }: &Disruption| {
            let observed_nodes = &self.simulation.store.state_at(self.observed.nodes).nodes;
            let mut records = observed_nodes.values().filter_map(|node| node.annotations.get(names::DRAIN_STATE));
            state.nodes.values().any(|node| node.uid == eviction.node_uid)
                || records.any(|record| record.contains(&format!(r#""uid":"{pod_uid}""#)))
        };
        // A previous leader, whose request is still in flight, cannot know of its successor's disruptions.
        let is_known = |disruption: &Disruption| match disruption.eviction.term.cmp(&self.observed.term) {
            Ordering::Less => is_recorded(disruption),
            Ordering::Equal => true,
            Ordering::Greater => false,
        };
        let open = state.disruptions.iter().find(|disruption| disruption.app == self.pod.app && is_known(disruption));
        ensure(open.is_none(), Invariant::AtMostOneOpenDisruption, || {
            format!("Pod {} is evicted before Pod {} is replaced", self.pod.uid, open.unwrap().pod_uid)
        })
    }

    fn check_other_pod_available(&self) -> Result<(), Violation> {
        let (Pod { app, uid, .. }, now) = (self.pod, self.simulation.now);
        let has_one_replica = self
            .simulation
            .store
            .states_since(self.observed.controllers)
            .iter()
            .any(|state| state.apps[*app].replicas <= 1);
        let has_other_pod = self
            .list_pod_states()
            .any(|state| state.list_pods_of(*app).any(|other| other.uid != *uid && other.is_available(now)));
        self.ensure(has_one_replica || has_other_pod || !self.pod.is_available(now), Invariant::LastAvailablePodIsKept)
    }
}
