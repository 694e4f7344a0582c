//! Kubernetes' own components. They run their pending steps one at a time, in random order.

mod controllers;
pub(crate) mod pods;

use crate::simulation::Simulation;

enum Step {
    Controller(controllers::Step),
    Pod(pods::Step),
}

/// Schedules one step, unless one is scheduled.
pub(crate) fn schedule_step(simulation: &mut Simulation) {
    if simulation.config.has_pods && !std::mem::replace(&mut simulation.scheduled.kubernetes_step, true) {
        let delay = simulation.rng.gen_millis(1..=300);
        simulation.schedule(delay, |simulation| {
            simulation.scheduled.kubernetes_step = false;
            run_step(simulation);
        });
    }
}

/// Runs steps until none is pending, without advancing the time.
pub(crate) fn run_until_idle(simulation: &mut Simulation) {
    while simulation.config.has_pods && run_step(simulation) {}
}

fn run_step(simulation: &mut Simulation) -> bool {
    let (state, now) = (simulation.store.current(), simulation.now);
    let pod_steps = state.pods.values().filter_map(|pod| pods::find_step(state, pod, now)).map(Step::Pod);
    let controller_steps = controllers::list_steps(state, now).into_iter().map(Step::Controller);
    match simulation.rng.choose(pod_steps.chain(controller_steps)) {
        None => return false,
        Some(Step::Controller(step)) => controllers::run_step(simulation, step),
        Some(Step::Pod(step)) => pods::run_step(simulation, step),
    }
    simulation.request_limit.record_small_change();
    true
}
