//! After the last fault, every Node and every status converges to what is declared.

use taintsync_api::{Kind, names};

use super::{Invariant, Violation, ensure, taints::is_lift_satisfied};
use crate::{
    model::{
        declaration::{Declaration, TaintSpec},
        node::{CordonOwner, Node},
        store::State,
        taint::{ALWAYS, DRAINING, DRIVER, QUEUED, STARTUP, TaintId},
    },
    oracle::{self, ExpectedState},
    simulation::Simulation,
    watch::WatchedResource,
};

/// Checks that no status still reports a fault that has ended.
pub(crate) fn check_no_stale_failure(state: &State) -> Result<(), Violation> {
    state.declarations.values().try_for_each(|declaration| {
        let reason = declaration.applied_condition().and_then(|condition| condition["reason"].as_str());
        let is_valid = matches!(reason, Some("Applied" | "WaitingForNode" | "Conflict" | "Blocked" | "RollingOut"));
        ensure(is_valid, Invariant::ClusterConverges, || {
            format!("{declaration} still has the status {}", declaration.status)
        })
    })
}

pub(crate) fn check_convergence(simulation: &Simulation) -> Result<(), Violation> {
    let state = simulation.store.current();
    for node in state.nodes.values() {
        let mismatch = find_node_mismatch(state, node);
        ensure(mismatch.is_none(), Invariant::ClusterConverges, || format!("{}: {node}", mismatch.unwrap()))?;
    }
    for declaration in state.declarations.values() {
        ensure(is_status_accurate(state, declaration), Invariant::ClusterConverges, || {
            format!("{declaration} has the status {}", declaration.status)
        })?;
    }
    let is_watching_workloads = simulation
        .replicas
        .iter()
        .flat_map(|replica| replica.watches.keys())
        .any(|resource| matches!(resource, WatchedResource::Cluster(_) | WatchedResource::DriverPods));
    ensure(!is_watching_workloads, Invariant::RequestsAreBounded, || "workloads are still watched".into())
}

fn find_node_mismatch(state: &State, node: &Node) -> Option<&'static str> {
    let declared = ExpectedState::compute(state, node);
    for taint_id in ALWAYS {
        let (taint, is_managed_taint) = (node.find_taint(taint_id), node.is_managed_taint(taint_id));
        match declared.get_taint_spec(taint_id) {
            Some(TaintSpec::Absent) if taint.is_some() && !is_overriding_orphan(state, node, taint_id) => {
                return Some("a taint that is declared absent is present");
            }
            Some(TaintSpec::Always(value)) if taint.is_some_and(|taint| taint.value == value) => {
                let mut declarers = declared
                    .selecting
                    .iter()
                    .filter(|each| each.spec.taint_specs.get(&taint_id) == Some(&TaintSpec::Always(value)));
                let is_recorded = declarers.all(|each| {
                    node.list_declarers(taint_id).any(|provenance_entry| provenance_entry.name == each.id.to_string())
                });
                if !is_managed_taint || !is_recorded || oracle::is_orphan(state, node, taint_id) {
                    return Some("a declared taint is not recorded correctly in the annotations");
                }
            }
            _ if taint.is_some() && oracle::is_orphan(state, node, taint_id) => {}
            Some(TaintSpec::Always(_)) => return Some("a declared taint is missing"),
            _ if is_managed_taint => return Some("an undeclared taint is listed as managed"),
            _ => {}
        }
    }
    let is_satisfied = |lift| is_lift_satisfied(state, node, lift);
    if node.has_taint(DRIVER) && declared.lifts().next().is_some() && declared.lifts().all(is_satisfied) {
        Some("a taint is not lifted")
    } else if node.has_taint(STARTUP) && !declared.selecting.is_empty() && !is_blocked_by_orphan(state, node) {
        Some("the startup taint is present")
    } else if node.has_taint(QUEUED) || node.has_taint(DRAINING) || node.annotations.contains_key(names::DRAIN_STATE) {
        Some("a rollout has not ended")
    } else if node.cordon == Some(CordonOwner::Engine) {
        Some("the engine's cordon is present")
    } else {
        None
    }
}

fn is_overriding_orphan(state: &State, node: &Node, taint_id: TaintId) -> bool {
    let is_redeclared = ExpectedState::compute(state, node).selecting.iter().any(|each| each.declares_always(taint_id));
    oracle::is_orphan(state, node, taint_id) && node.is_overriding_taint(taint_id) && !is_redeclared
}

fn is_blocked_by_orphan(state: &State, node: &Node) -> bool {
    ExpectedState::compute(state, node).taint_specs.iter().any(|(&taint_id, taint_spec)| {
        matches!(taint_spec, TaintSpec::Always(_)) && oracle::is_orphan(state, node, taint_id)
    })
}

fn is_status_accurate(state: &State, declaration: &Declaration) -> bool {
    let nodes = state.nodes.values().map(|node| (node, ExpectedState::compute(state, node)));
    let members: Vec<_> =
        nodes.filter(|(_, declared)| declared.selecting.iter().any(|each| each.id == declaration.id)).collect();
    let is_overridden = |declared: &ExpectedState<'_>| {
        declaration.spec.taint_specs.iter().any(|(taint_id, taint_spec)| declared.taint_specs[taint_id] != *taint_spec)
    };
    let Some(condition) = declaration.applied_condition() else { return false };
    let is_machine = declaration.id.kind == Kind::Machine;
    let is_valid = match condition["reason"].as_str().unwrap() {
        "WaitingForNode" => is_machine && members.is_empty(),
        "Conflict" => members.iter().any(|(node, declared)| {
            is_overridden(declared)
                || is_blocked_by_orphan(state, node)
                || declaration.spec.taint_specs.keys().any(|&taint_id| is_overriding_orphan(state, node, taint_id))
        }),
        reason => reason == "Applied" && !(is_machine && members.is_empty()),
    };
    is_valid
        && condition["observedGeneration"] == declaration.generation
        && (is_machine || declaration.status["nodes"] == members.len())
}
