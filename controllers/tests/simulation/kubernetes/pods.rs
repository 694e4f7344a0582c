//! The scheduler, the kubelets and the taint eviction controller.

use std::rc::Rc;

use chrono::TimeDelta;

use crate::{
    disruptions,
    model::{
        Name, Time,
        apps::{APPS, JOB},
        node::{Node, SPARE},
        store::State,
        workload::{Phase, Pod},
    },
    simulation::{START, Simulation},
};

/// Far longer than any simulated kubelet takes to stop a Pod.
const GRACE_PERIOD: TimeDelta = TimeDelta::seconds(30);

pub(super) struct Step(Transition, Rc<Pod>);

enum Transition {
    Bind,
    MarkUnschedulable,
    Start,
    Complete,
    Delete,
    Remove,
}

pub(super) fn find_step(state: &State, pod: &Rc<Pod>, now: Time) -> Option<Step> {
    let is_deleted_by_taint = |node: &Node| node.taints.iter().any(|taint| APPS[pod.app].is_deleted_by(taint));
    let transition = match state.nodes.get(&pod.node) {
        None if !pod.node.is_empty() || pod.deletion_timestamp.is_some() => Transition::Remove,
        None if list_feasible_nodes(state, pod.app).next().is_some() => Transition::Bind,
        None if pod.unschedulable_since.is_none() => Transition::MarkUnschedulable,
        Some(node) if pod.deletion_timestamp.is_none() && is_deleted_by_taint(node) => Transition::Delete,
        Some(node) if !node.is_ready || now < pod.kubelet_due_at => return None,
        Some(_) if !pod.is_active() => Transition::Remove,
        Some(_) if pod.app == JOB && pod.phase == Phase::Pending => Transition::Start,
        Some(_) if pod.is_stuck => return None,
        Some(_) if pod.app == JOB => Transition::Complete,
        Some(_) if !pod.has_ready_condition => Transition::Start,
        None | Some(_) => return None,
    };
    Some(Step(transition, pod.clone()))
}

pub(super) fn run_step(simulation: &mut Simulation, Step(transition, pod): Step) {
    let (pod, now) = (Pod::clone(&pod), simulation.api_timestamp());
    match transition {
        Transition::Bind => {
            // The spare Node has a low weight, or no Pod would ever be evicted twice.
            let nodes = list_feasible_nodes(simulation.store.current(), pod.app)
                .flat_map(|node| vec![node; if &*node.name == SPARE { 1 } else { 3 }]);
            let node = simulation.rng.choose(nodes).unwrap().name.clone();
            bind_pod(simulation, pod, node);
        }
        Transition::MarkUnschedulable => {
            store_pod(simulation, Pod { unschedulable_since: Some(now), ..pod }, "is unschedulable");
        }
        Transition::Start => {
            let mut pod = Pod { phase: Phase::Running, has_ready_condition: true, ready_transition_at: now, ..pod };
            if pod.app == JOB {
                pod.kubelet_due_at = simulation.now.max(START) + simulation.rng.gen_millis(2000..=40_000);
                simulation.schedule_at(pod.kubelet_due_at, super::schedule_step);
            }
            store_pod(simulation, pod.clone(), "is Ready");
            disruptions::record_readiness(simulation, pod);
        }
        Transition::Complete => {
            let kubelet_due_at = delay_kubelet(simulation, 20_000);
            let pod = Pod { has_ready_condition: false, ready_transition_at: now, kubelet_due_at, ..pod };
            store_pod(simulation, Pod { phase: Phase::Succeeded, ..pod }, "has completed");
        }
        Transition::Delete => delete_pod(simulation, pod),
        Transition::Remove => {
            let uid = pod.uid.clone();
            simulation.store.set_pod(pod, false);
            simulation.log(format_args!("Pod {uid} is deleted"));
        }
    }
}

pub(super) fn bind_pod(simulation: &mut Simulation, pod: Pod, node: Name) {
    let pod = Pod {
        node,
        bound_at: simulation.now,
        bound_revision: simulation.store.current_revision() + 1,
        unschedulable_since: None,
        ready_transition_at: simulation.api_timestamp(),
        kubelet_due_at: delay_kubelet(simulation, 8000),
        ..pod
    };
    store_pod(simulation, pod, "is bound");
}

pub(crate) fn delete_pod(simulation: &mut Simulation, pod: Pod) {
    let deletion_timestamp = Some(simulation.api_timestamp() + GRACE_PERIOD);
    let kubelet_due_at = delay_kubelet(simulation, 10_000);
    store_pod(simulation, Pod { deletion_timestamp, kubelet_due_at, ..pod }, "is terminating");
}

/// Makes `pod` unready, until the kubelet restarts it unless `pod.is_stuck`.
pub(crate) fn crash_pod(simulation: &mut Simulation, pod: Pod) {
    let (ready_transition_at, kubelet_due_at) = (simulation.api_timestamp(), delay_kubelet(simulation, 40_000));
    let description = if pod.is_stuck { "crashes permanently" } else { "crashes" };
    store_pod(simulation, Pod { has_ready_condition: false, ready_transition_at, kubelet_due_at, ..pod }, description);
}

/// Returns a random time up to `max_ms` from now, and schedules a step for then. The initial Pods have no delay.
fn delay_kubelet(simulation: &mut Simulation, max_ms: i64) -> Time {
    if simulation.now < START {
        return simulation.now;
    }
    let due_at = simulation.now + simulation.rng.gen_delay(max_ms);
    simulation.schedule_at(due_at, super::schedule_step);
    due_at
}

pub(crate) fn store_pod(simulation: &mut Simulation, pod: Pod, description: &str) {
    let (uid, node) = (pod.uid.clone(), pod.node.clone());
    simulation.store.set_pod(pod, true);
    simulation.log(format_args!("Pod {uid} on {node:?} {description}"));
}

/// Returns the Nodes to which the scheduler could bind a Pod of `app`. A terminating Pod still holds its CPUs.
fn list_feasible_nodes(state: &State, app: usize) -> impl Iterator<Item = &Rc<Node>> {
    state.nodes.values().filter(move |node| {
        let running = state.list_pods_on(&node.name).filter(|pod| pod.phase != Phase::Succeeded);
        node.admits(&APPS[app])
            && running.map(|pod| APPS[pod.app].cpu_count).sum::<usize>() + APPS[app].cpu_count <= node.cpu_count
    })
}
