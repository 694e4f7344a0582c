//! Long after the last fault, each rollout has finished, or is `Blocked` for a cause that exists.

use std::collections::BTreeSet;

use chrono::TimeDelta;

use super::{Invariant, Violation, ensure};
use crate::{
    model::{
        apps::{self, APPS, STATEFUL, TOLERATES_PENDING, WITH_PDB},
        declaration::Declaration,
        node::Node,
        store::State,
        taint::Taint,
        workload::Pod,
    },
    oracle::{self, ExpectedState},
    simulation::Simulation,
};

/// How long a replacement must be unschedulable for its workload to get a backoff. The engine's 60 s run from the
/// deletion of the predecessor, and it may see the binding up to one watch stall late.
const MIN_UNSCHEDULABLE_DURATION: TimeDelta = TimeDelta::seconds(30);

struct NodeProgress<'a> {
    node: &'a Node,
    expected: ExpectedState<'a>,
    /// The declared NoExecute taints that it still lacks.
    pending_taints: Vec<Taint>,
    /// The apps that prevent its drain from starting or ending.
    blocking_apps: BTreeSet<usize>,
    /// Whether the oracle has an open disruption for it.
    has_disruption: bool,
}

pub(crate) fn check_progress(simulation: &mut Simulation) {
    let state = simulation.store.current().clone();
    let nodes: Vec<_> = state.nodes.values().map(|node| compute_node_progress(simulation, &state, node)).collect();
    // Only a Node whose evicted Pod has no replacement may keep others waiting in the queue.
    let disruptions: Vec<_> =
        simulation.requested_evictions.iter().filter(|(_, app)| is_degraded(simulation, *app)).collect();
    let disrupted_nodes: BTreeSet<_> = disruptions.iter().map(|(node_uid, _)| node_uid).collect();
    let is_queue_blocked = disrupted_nodes.len() >= simulation.config.rollout.max_evicting_nodes;
    let queue_blocking_apps: BTreeSet<_> =
        disruptions.iter().filter(|_| is_queue_blocked).map(|(_, app)| *app).collect();
    for NodeProgress { node, pending_taints, blocking_apps, .. } in &nodes {
        let is_valid = pending_taints.is_empty() || !blocking_apps.is_empty() || is_queue_blocked;
        simulation.record_check(ensure(is_valid, Invariant::RolloutProgresses, || format!("nothing blocks {node}")));
    }
    for declaration in state.declarations.values() {
        let result = check_status(declaration, &nodes, &queue_blocking_apps);
        simulation.record_check(result);
        if declaration.applied_condition().is_some_and(|condition| condition["reason"] == "Blocked") {
            simulation.increment_counter("event: a rollout stays Blocked");
        }
    }
}

fn check_status(
    declaration: &Declaration,
    nodes: &[NodeProgress<'_>],
    queue_blocking_apps: &BTreeSet<usize>,
) -> Result<(), Violation> {
    let Some(condition) = declaration.applied_condition() else { return Ok(()) };
    let mut own_nodes = nodes.iter().filter(|NodeProgress { node, expected, .. }| {
        expected.selecting.iter().any(|each| each.id == declaration.id)
            || node.has_provenance_entry(&declaration.id.to_string())
    });
    let describe = || format!("{declaration} has the condition {condition}");
    match condition["reason"].as_str() {
        // If its Node is only queued behind a disruption, that may be another declaration's to report.
        Some("RollingOut") => {
            let is_queued = own_nodes.any(|node| !node.pending_taints.is_empty() && !node.has_disruption);
            ensure(is_queued && !queue_blocking_apps.is_empty(), Invariant::RolloutProgresses, describe)
        }
        Some("Blocked") => {
            let message = condition["message"].as_str().unwrap();
            let mut apps = own_nodes.flat_map(|node| node.blocking_apps.union(queue_blocking_apps));
            let names_cause = apps.any(|app| message.contains(&format!("{}/{}", apps::NAMESPACE, APPS[*app].name)));
            ensure(names_cause, Invariant::BlockedCauseExists, describe)
        }
        _ => Ok(()),
    }
}

fn compute_node_progress<'a>(simulation: &Simulation, state: &'a State, node: &'a Node) -> NodeProgress<'a> {
    let expected = ExpectedState::compute(state, node);
    let taints: Vec<Taint> =
        expected.list_pending_taints(node).filter(|taint| !oracle::is_orphan(state, node, taint.id)).collect();
    let pods: Vec<&Pod> = state
        .list_pods_on(&node.name)
        .filter(|pod| pod.is_active() && taints.iter().any(|taint| APPS[pod.app].is_deleted_by(taint)))
        .map(|pod| &**pod)
        .collect();
    let rollout = simulation.config.rollout;
    let lacks_capacity = rollout.is_paced && rollout.has_capacity_check && !fit_on_other_nodes(state, node, &pods);
    let own_apps = pods.iter().filter(|pod| lacks_capacity || is_blocking_pod(simulation, pod)).map(|pod| pod.app);
    let evictions = simulation.requested_evictions.iter();
    // A Node can take over the disruption of a deleted one.
    let disrupted_apps = evictions
        .filter(|(node_uid, _)| *node_uid == node.uid || state.nodes.values().all(|other| other.uid != *node_uid))
        .map(|(_, app)| *app)
        .filter(|app| is_degraded(simulation, *app));
    let blocking_apps = own_apps.chain(disrupted_apps).collect();
    let has_disruption = state
        .disruptions
        .iter()
        .any(|disruption| disruption.eviction.node_uid == node.uid && !node.has_taint(disruption.eviction.taint_id));
    NodeProgress { node, expected, pending_taints: taints, blocking_apps, has_disruption }
}

/// Returns true if a disruption of `app` can still be open.
fn is_degraded(simulation: &Simulation, app: usize) -> bool {
    let state = simulation.store.current();
    simulation.config.rollout.is_paced && state.count_available_pods(app, simulation.now) < state.apps[app].replicas
}

fn is_blocking_pod(simulation: &Simulation, pod: &Pod) -> bool {
    let (state, app) = (simulation.store.current(), pod.app);
    if app == WITH_PDB && state.pdb.as_ref().is_some_and(|pdb| pdb.status.disruptions_allowed == 0) {
        return true;
    }
    let was_evicted = simulation.requested_evictions.iter().any(|(_, evicted_app)| *evicted_app == app);
    let is_last_available = pod.is_ready() && state.count_available_pods(app, simulation.now) == 1;
    let awaits_other_pod = is_degraded(simulation, app) && (was_evicted || is_last_available || app == STATEFUL);
    // These two backoffs last an hour, which is longer than the run has lasted.
    let has_backoff = was_evicted && (app == TOLERATES_PENDING || was_unschedulable(simulation, app));
    simulation.config.rollout.is_paced && (!APPS[app].is_replicated() || awaits_other_pod || has_backoff)
}

fn was_unschedulable(simulation: &Simulation, app: usize) -> bool {
    let states = simulation.store.states_since(0);
    let end_times = states[1..].iter().map(|state| state.time).chain([simulation.now]);
    states.iter().zip(end_times).any(|(state, end_time)| {
        state
            .list_pods_of(app)
            .filter_map(|pod| pod.unschedulable_since)
            .any(|since| end_time - since >= MIN_UNSCHEDULABLE_DURATION)
    })
}

/// Searches all assignments of `pods` to the Nodes other than `source`.
fn fit_on_other_nodes(state: &State, source: &Node, pods: &[&Pod]) -> bool {
    fn assign(apps: &[usize], destinations: &mut [(Vec<bool>, usize)]) -> bool {
        let Some((&app, remaining_apps)) = apps.split_first() else { return true };
        (0..destinations.len()).any(|index| {
            let (admits, free_cpu_count) = &mut destinations[index];
            if !admits[app] || *free_cpu_count < APPS[app].cpu_count {
                return false;
            }
            *free_cpu_count -= APPS[app].cpu_count;
            let fits = assign(remaining_apps, destinations);
            destinations[index].1 += APPS[app].cpu_count;
            fits
        })
    }
    let to_destination = |node: &Node| {
        let declared: Vec<_> = ExpectedState::compute(state, node).list_always_taints().collect();
        let admits =
            APPS.iter().map(|app| node.admits(app) && declared.iter().all(|taint| app.tolerates_permanently(taint)));
        let used: usize =
            state.list_pods_on(&node.name).filter(|pod| pod.is_active()).map(|pod| APPS[pod.app].cpu_count).sum();
        (admits.collect(), node.cpu_count.saturating_sub(used))
    };
    let mut destinations: Vec<_> =
        state.nodes.values().filter(|node| node.name != source.name).map(|node| to_destination(node)).collect();
    // The most constrained Pods come first, so that a failing search ends early.
    let mut apps: Vec<_> = pods.iter().map(|pod| pod.app).collect();
    apps.sort_by_key(|app| destinations.iter().filter(|(admits, _): &&(Vec<bool>, _)| admits[*app]).count());
    assign(&apps, &mut destinations)
}
