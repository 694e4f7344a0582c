//! A replica of the controller: the real engine and a simulated driver. One of the two replicas holds the Lease.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
    time::Instant,
};

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_api::Kind;
use taintsync_controllers::{
    Settings,
    engine::{Command, Engine, Input, Now, ReplicaRole, WatchTarget},
    watched::WatchState,
};

use crate::{
    checks::Invariant,
    driver,
    model::{Name, store::Revision},
    mutation::Mutation,
    simulation::{NAMESPACE, Simulation},
    views,
    watch::{self, Watch, WatchedResource},
};

/// An engine whose deadline is still due after this many polls is in a busy loop.
const MAX_CONSECUTIVE_POLLS: usize = 100;

#[derive(Default)]
pub(crate) struct Replica {
    /// `None` while the process is down.
    engine: Option<Engine>,
    /// Changes with each restart.
    pub(crate) process_id: u64,
    /// Identifies one period of leadership. It is 0 on a standby.
    pub(crate) term: u64,
    /// Changes with each list of the Nodes.
    pub(crate) node_list_id: u64,
    pub(crate) watches: BTreeMap<WatchedResource, Watch>,
    /// The revision of the latest Pod list that the engine has received for each Node.
    pub(crate) pods_listed_at: BTreeMap<Name, Revision>,
    /// The revision of the last acknowledged patch of each Node, since the Nodes were listed.
    pub(crate) node_written_at: BTreeMap<Name, Revision>,
    /// The target of the watch `DriverPods`.
    pub(crate) driver_pods_target: Option<WatchTarget>,
    timer_deadline: Option<DateTime<Utc>>,
    /// How far its clock is ahead of the simulation's.
    clock_offset: TimeDelta,
}

/// Both clocks follow the virtual `time`.
fn to_clocks(time: DateTime<Utc>) -> Now {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    Now { instant: *EPOCH + (time - DateTime::UNIX_EPOCH).to_std().unwrap(), wall: time }
}

pub(crate) fn start_replicas(simulation: &mut Simulation) {
    simulation.network.first_snapshot = simulation.store.current_revision();
    simulation.replicas.resize_with(2, Replica::default);
    start_replica(simulation, 0);
    start_replica(simulation, 1);
    elect_leader(simulation);
}

fn start_replica(simulation: &mut Simulation, replica_index: usize) {
    let mut settings = Settings::new(NAMESPACE);
    settings.initialization_window = simulation.config.initialization_window;
    let scope = settings.local_scope().unwrap();
    let engine = Engine::new(
        Arc::new(settings),
        scope,
        Kind::ALL.map(|kind| (views::to_watched_kind(kind), WatchState::Listing)),
        to_clocks(simulation.now),
        simulation.next_serial(),
    );
    simulation.replicas[replica_index] =
        Replica { engine: Some(engine), process_id: simulation.next_serial(), ..Replica::default() };
    simulation.log(format_args!("{replica_index}: starts"));
    for resource in Kind::ALL.map(WatchedResource::Declarations).into_iter().chain([WatchedResource::Nodes]) {
        watch::open(simulation, replica_index, resource);
    }
}

/// Elects a running replica unless there is a leader. The previous leader's requests may still be in flight.
fn elect_leader(simulation: &mut Simulation) {
    let is_standby = |replica: &Replica| replica.engine.is_some() && replica.term == 0;
    while (find_leader(simulation).is_none() || !simulation.config.has_election)
        && let Some(replica_index) =
            simulation.rng.choose((0..2).filter(|replica_index| is_standby(&simulation.replicas[*replica_index])))
    {
        simulation.replicas[replica_index].term = simulation.next_serial();
        simulation.network.record_fault(simulation.now, None);
        simulation.log(format_args!("{replica_index}: becomes the leader"));
        handle_inputs(simulation, replica_index, vec![Input::Role(ReplicaRole::Leader)]);
    }
}

pub(crate) fn find_leader(simulation: &Simulation) -> Option<usize> {
    simulation.replicas.iter().position(|replica| replica.term != 0)
}

pub(crate) fn kill_replica(simulation: &mut Simulation) -> Option<()> {
    let replica_index =
        if simulation.rng.gen_bool_percent(75) { find_leader(simulation)? } else { simulation.rng.gen_range(0..=1) };
    simulation.replicas[replica_index].engine.as_ref()?;
    count_leader_change(simulation, replica_index);
    simulation.replicas[replica_index] = Replica::default();
    simulation.log(format_args!("{replica_index}: is killed"));
    let [downtime, election_delay] = [(); 2].map(|()| simulation.rng.gen_delay(8000));
    simulation.schedule(downtime, move |simulation| start_replica(simulation, replica_index));
    simulation.schedule(election_delay, elect_leader);
    simulation.schedule(downtime.max(election_delay), elect_leader);
    Some(())
}

pub(crate) fn revoke_lease(simulation: &mut Simulation) -> Option<()> {
    let replica_index = find_leader(simulation)?;
    count_leader_change(simulation, replica_index);
    simulation.replicas[replica_index].term = 0;
    simulation.log(format_args!("{replica_index}: becomes a standby"));
    if !simulation.config.has_mutation(Mutation::HiddenLeaseLoss) {
        handle_inputs(simulation, replica_index, vec![Input::Role(ReplicaRole::Standby)]);
    }
    let election_delay = simulation.rng.gen_delay(8000);
    simulation.schedule(election_delay, elect_leader);
    Some(())
}

fn count_leader_change(simulation: &mut Simulation, replica_index: usize) {
    if simulation.replicas[replica_index].term != 0 && !simulation.store.current().disruptions.is_empty() {
        simulation.increment_counter("event: the leader changes during a disruption");
    }
}

/// Passes `inputs` to the engine and executes the resulting commands.
pub(crate) fn handle_inputs(simulation: &mut Simulation, replica_index: usize, inputs: Vec<Input>) {
    let replica = &mut simulation.replicas[replica_index];
    let (now, Some(engine)) = (to_clocks(simulation.now + replica.clock_offset), &mut replica.engine) else { return };
    for input in inputs {
        engine.handle_event(input, now);
    }
    for _ in 0..MAX_CONSECUTIVE_POLLS {
        let engine = simulation.replicas[replica_index].engine.as_mut().unwrap();
        let (commands, deadline): (Vec<Command>, _) = (engine.poll_commands(now), engine.poll_timeout());
        for command in commands {
            driver::execute_command(simulation, replica_index, command);
        }
        if deadline.is_none_or(|deadline| now.instant < deadline) {
            return set_timer(
                simulation,
                replica_index,
                deadline.map(|deadline| TimeDelta::from_std(deadline - now.instant).unwrap()),
            );
        }
    }
    simulation.fail(Invariant::RequestsAreBounded, "the engine is in a busy loop: its deadline stays in the past");
}

fn set_timer(simulation: &mut Simulation, replica_index: usize, delay: Option<TimeDelta>) {
    let skips_backoff = simulation.config.has_mutation(Mutation::SkippedBackoff);
    let actual_delay = if skips_backoff { delay.map(|delay| delay.min(TimeDelta::milliseconds(20))) } else { delay };
    let timer_deadline = actual_delay.map(|delay| simulation.now + delay);
    if std::mem::replace(&mut simulation.replicas[replica_index].timer_deadline, timer_deadline) != timer_deadline
        && let Some((delay, actual_delay)) = delay.zip(actual_delay)
    {
        simulation.schedule(actual_delay, move |simulation| {
            let replica = &mut simulation.replicas[replica_index];
            if replica.timer_deadline.take_if(|own| Some(*own) == timer_deadline).is_some() {
                replica.clock_offset += delay - actual_delay;
                handle_inputs(simulation, replica_index, Vec::new());
            }
        });
    }
}
