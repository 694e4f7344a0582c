//! The edits and faults of the fault phase.

pub(crate) mod faults;
pub(crate) mod users;
pub(crate) mod workloads;

use crate::simulation::Simulation;

/// An edit or a fault: its counter name, its relative weight, and a function that returns `None` if it does not apply.
pub(crate) type Action = (&'static str, usize, fn(&mut Simulation) -> Option<()>);

pub(crate) fn run_action(simulation: &mut Simulation, (name, _, action): Action) {
    if !simulation.is_recovering && action(simulation).is_some() {
        simulation.increment_counter(name);
        simulation.request_limit.record_change();
    }
}
