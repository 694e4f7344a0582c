//! Faults of the API server, the watches and the replicas.

use super::{Action, run_action, users};
use crate::{
    disruptions,
    model::Name,
    network::Failure,
    replica,
    simulation::Simulation,
    watch::{self, WatchFault},
};

pub(crate) const ACTIONS: &[Action] = &[
    ("fault: a watch lags", 10, |simulation| watch::inject_fault(simulation, WatchFault::Lag)),
    ("fault: a watch disconnects", 2, |simulation| watch::inject_fault(simulation, WatchFault::Disconnect)),
    ("fault: a watch expires", 2, |simulation| watch::inject_fault(simulation, WatchFault::Expiry)),
    ("fault: a webhook rejects or hangs", 2, fail_webhook),
    ("fault: every request fails temporarily", 1, overload_server),
    ("fault: the server restarts", 1, restart_server),
    ("fault: etcd is restored", 1, restore_etcd),
    ("fault: a replica is killed", 2, replica::kill_replica),
    ("fault: the leader loses its Lease", 2, replica::revoke_lease),
];

/// Sometimes schedules a fault, or the deletion of `node`, right after an eviction. Random timing rarely does that.
pub(crate) fn inject_fault_during_drain(simulation: &mut Simulation, node: &Name) {
    if !simulation.is_recovering && simulation.rng.gen_bool_percent(30) {
        let (action, delay) = (*simulation.rng.choose(ACTIONS).unwrap(), simulation.rng.gen_delay(1000));
        simulation.schedule(delay, move |simulation| run_action(simulation, action));
    }
    if !simulation.is_recovering && simulation.rng.gen_bool_percent(10) {
        let (node, delay) = (node.clone(), simulation.rng.gen_delay(1000));
        simulation.schedule(delay, move |simulation| {
            users::delete_node(simulation, &node);
            simulation.request_limit.record_change();
        });
    }
}

fn fail_webhook(simulation: &mut Simulation) -> Option<()> {
    let node = simulation.rng.choose(simulation.store.current().nodes.keys())?.clone();
    let (failure, until) = (
        simulation.rng.choose_from_array([Failure::Rejected, Failure::Rejected, Failure::TimedOut]),
        simulation.rng.gen_millis(1000..=45_000),
    );
    simulation.log(format_args!("for {until}, writes to {node}: {failure:?}"));
    simulation.network.webhooks.insert(node, (failure, simulation.now + until));
    Some(())
}

#[expect(clippy::unnecessary_wraps, reason = "the `Action` signature requires it")]
fn overload_server(simulation: &mut Simulation) -> Option<()> {
    let (failure, duration) = (
        simulation.rng.choose_from_array([Failure::Rejected, Failure::Throttled]),
        simulation.rng.gen_millis(500..=15_000),
    );
    simulation.log(format_args!("for {duration}, all requests: {failure:?}"));
    simulation.network.overload = Some((failure, simulation.now + duration));
    Some(())
}

#[expect(clippy::unnecessary_wraps, reason = "the `Action` signature requires it")]
fn restart_server(simulation: &mut Simulation) -> Option<()> {
    let duration = simulation.rng.gen_millis(1500..=8000);
    simulation.log(format_args!("the server is down for {duration}"));
    (simulation.network.down_since, simulation.network.down_until) = (simulation.now, simulation.now + duration);
    watch::close_matching(simulation, |_| true);
    Some(())
}

fn restore_etcd(simulation: &mut Simulation) -> Option<()> {
    let latest = simulation.store.current_revision();
    let snapshot = simulation.rng.gen_range(latest.saturating_sub(60).max(simulation.network.first_snapshot)..=latest);
    simulation.store.restore(snapshot);
    simulation.log(format_args!("etcd is restored to #{snapshot}"));
    disruptions::record_restore(simulation);
    restart_server(simulation)
}
