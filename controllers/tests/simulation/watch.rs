//! Simulates the driver's list-watch loops. Each has its own delay.

use std::collections::BTreeSet;

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_api::Kind;
use taintsync_controllers::engine::WatchTarget;
use taintsync_core::index::WorkloadResource;

use crate::{
    model::{
        apps::{self, APPS, OwnerKind},
        store::{Object, Revision, ScopeObject, State},
    },
    mutation::Mutation,
    network, replica,
    simulation::Simulation,
    watch_inputs::InputEncoder,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WatchedResource {
    Declarations(Kind),
    Nodes,
    Cluster(WorkloadResource),
    DriverPods,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum WatchFault {
    /// Events are delayed, with no error.
    Lag,
    /// The watch fails temporarily, then resumes from its last revision.
    Disconnect,
    /// The watch must relist.
    Expiry,
}

#[derive(Default)]
pub(crate) struct Watch {
    /// The engine has received every change up to this revision.
    pub(crate) observed_revision: Revision,
    /// The revision of the pending list, if there is one.
    list_at: Option<Revision>,
    is_failing: bool,
    stalled_until: DateTime<Utc>,
    disconnected_until: DateTime<Utc>,
    /// Identifies the scheduled delivery, so that a cancelled one is ignored.
    delivery_id: Option<u64>,
}

/// Starts a list and a watch.
pub(crate) fn open(simulation: &mut Simulation, replica_index: usize, resource: WatchedResource) {
    let list_at = Some(simulation.store.current_revision());
    simulation.replicas[replica_index].watches.insert(resource, Watch { list_at, ..Watch::default() });
    schedule_delivery(simulation, replica_index, resource);
}

/// Opens each of `targets` that is new, and closes the other workload watches. Returns true if it opened any.
pub(crate) fn set_targets(simulation: &mut Simulation, replica_index: usize, targets: BTreeSet<WatchTarget>) -> bool {
    let replica = &mut simulation.replicas[replica_index];
    let mut to_resource = |target| match &target {
        WatchTarget::Cluster(resource) => WatchedResource::Cluster(*resource),
        WatchTarget::DaemonSetPods { selector, .. } => {
            assert_eq!(*selector, format!("app={}", APPS[apps::DRIVER].name));
            replica.driver_pods_target = Some(target);
            WatchedResource::DriverPods
        }
    };
    let mut resources: Vec<_> = targets.into_iter().map(&mut to_resource).collect();
    replica.watches.retain(|resource, _| {
        matches!(resource, WatchedResource::Declarations(_) | WatchedResource::Nodes) || resources.contains(resource)
    });
    resources.retain(|resource| !replica.watches.contains_key(resource));
    for resource in &resources {
        open(simulation, replica_index, *resource);
    }
    !resources.is_empty()
}

fn list_watches(simulation: &Simulation) -> Vec<(usize, WatchedResource)> {
    let replicas = simulation.replicas.iter().enumerate();
    replicas
        .flat_map(|(replica_index, replica)| replica.watches.keys().map(move |resource| (replica_index, *resource)))
        .collect()
}

pub(crate) fn schedule_deliveries(simulation: &mut Simulation) {
    for (replica_index, resource) in list_watches(simulation) {
        schedule_delivery(simulation, replica_index, resource);
    }
}

/// Closes watches on the server. Most clients notice at once, but a half-open connection takes up to 30 seconds.
pub(crate) fn close_matching(simulation: &mut Simulation, should_close: impl Fn(WatchedResource) -> bool) {
    for (replica_index, resource) in
        list_watches(simulation).into_iter().filter(|(_, resource)| should_close(*resource))
    {
        let stall =
            if simulation.rng.gen_bool_percent(10) { simulation.rng.gen_millis(0..=30_000) } else { TimeDelta::zero() };
        let watch = simulation.replicas[replica_index].watches.get_mut(&resource).unwrap();
        (watch.list_at, watch.stalled_until) = (Some(simulation.store.current_revision()), simulation.now + stall);
        simulation.network.record_fault(simulation.now + stall, None);
        let delay = simulation.rng.gen_millis(100..=400);
        deliver_after(simulation, replica_index, resource, delay);
    }
}

pub(crate) fn inject_fault(simulation: &mut Simulation, fault: WatchFault) -> Option<()> {
    let (replica_index, resource) = simulation.rng.choose(list_watches(simulation).into_iter().flat_map(|watch| {
        // Most workload watches are idle, so they would otherwise take most faults from the busy ones.
        let weight = match watch.1 {
            WatchedResource::Cluster(WorkloadResource::Pods) => 12,
            WatchedResource::Cluster(_) => 1,
            _ => 4,
        };
        std::iter::repeat_n(watch, weight)
    }))?;
    let duration = simulation.rng.gen_millis(200..=12_000);
    simulation.log(format_args!("{replica_index}: the watch of {resource:?} has the fault {fault:?} for {duration}"));
    simulation.network.record_fault(simulation.now + duration, None);
    let watch = simulation.replicas[replica_index].watches.get_mut(&resource)?;
    match fault {
        WatchFault::Lag => watch.stalled_until = simulation.now + duration,
        WatchFault::Disconnect => watch.disconnected_until = simulation.now + duration,
        WatchFault::Expiry => {
            (watch.list_at, watch.stalled_until) =
                (Some(simulation.store.current_revision()), simulation.now + duration / 10);
        }
    }
    schedule_delivery(simulation, replica_index, resource);
    let driver_pods_target = simulation.replicas[replica_index].driver_pods_target.as_ref();
    let encoder = InputEncoder { resource, driver_pods_target, config: &simulation.config };
    if let (WatchFault::Expiry, Some(input)) = (fault, encoder.encode_expiry()) {
        replica::handle_inputs(simulation, replica_index, vec![input]);
    }
    Some(())
}

fn schedule_delivery(simulation: &mut Simulation, replica_index: usize, resource: WatchedResource) {
    let Some(watch) = simulation.replicas[replica_index].watches.get_mut(&resource) else { return };
    if watch.list_at.is_none() {
        watch.observed_revision += simulation
            .store
            .states_since(watch.observed_revision + 1)
            .iter()
            .take_while(|state| !resource.matches_change(state))
            .count();
    }
    let has_pending_events = watch.list_at.is_some()
        || watch.observed_revision < simulation.store.current_revision()
        || simulation.now < watch.disconnected_until;
    if has_pending_events && watch.delivery_id.is_none() {
        let delay = network::sample_latency(simulation);
        deliver_after(simulation, replica_index, resource, delay);
    }
}

fn deliver_after(simulation: &mut Simulation, replica_index: usize, resource: WatchedResource, delay: TimeDelta) {
    let delivery_id = Some(simulation.next_serial());
    simulation.replicas[replica_index].watches.get_mut(&resource).unwrap().delivery_id = delivery_id;
    simulation.schedule(delay, move |simulation| {
        if simulation.replicas[replica_index]
            .watches
            .get(&resource)
            .is_some_and(|watch| watch.delivery_id == delivery_id)
        {
            deliver_events(simulation, replica_index, resource);
        }
    });
}

fn deliver_events(simulation: &mut Simulation, replica_index: usize, resource: WatchedResource) {
    let (now, store) = (simulation.now, &simulation.store);
    let replica = &mut simulation.replicas[replica_index];
    let encoder =
        InputEncoder { resource, driver_pods_target: replica.driver_pods_target.as_ref(), config: &simulation.config };
    let watch = replica.watches.get_mut(&resource).unwrap();
    watch.delivery_id = None;
    if now < watch.stalled_until {
        let delay = watch.stalled_until - now;
        return deliver_after(simulation, replica_index, resource, delay);
    }
    let is_unserved = matches!(resource, WatchedResource::Declarations(kind) if store.current().scope_object(Some(kind)) == ScopeObject::Deleted);
    let must_relist = is_unserved || now < simulation.network.down_until;
    if must_relist || now < watch.disconnected_until {
        if must_relist {
            watch.list_at = Some(store.current_revision());
        }
        let failure = (!std::mem::replace(&mut watch.is_failing, true)).then(|| encoder.encode_failure());
        let delay = simulation.rng.gen_millis(200..=2000);
        deliver_after(simulation, replica_index, resource, delay);
        if let Some(failure) = failure {
            simulation.log(format_args!("{replica_index}: the watch of {resource:?} fails"));
            replica::handle_inputs(simulation, replica_index, vec![failure]);
        }
        return;
    }

    let (was_failing, list_at) = (std::mem::take(&mut watch.is_failing), watch.list_at.take());
    let mut inputs = Vec::new();
    if let Some(revision) = list_at {
        watch.observed_revision = revision;
        let is_stale = resource == WatchedResource::Cluster(WorkloadResource::Pods)
            && simulation.config.has_mutation(Mutation::StalePodLists);
        inputs.push(encoder.encode_list(store.state_at(if is_stale {
            simulation.network.first_snapshot
        } else {
            revision
        })));
    }
    let is_declarations = matches!(resource, WatchedResource::Declarations(_));
    if was_failing || (list_at.is_some() && is_declarations) {
        inputs.push(encoder.encode_resumption());
    }
    if list_at.is_none() {
        // Often only some of the pending events have arrived.
        let batch_size = simulation.rng.choose_from_array([1, 3, usize::MAX]);
        let pending = store
            .states_since(watch.observed_revision + 1)
            .iter()
            .zip(watch.observed_revision + 1..)
            .filter(|(state, _)| resource.matches_change(state));
        for (state, revision) in pending.take(batch_size) {
            inputs.extend(state.change.as_ref().and_then(|(object, exists)| encoder.encode_event(object, *exists)));
            watch.observed_revision = revision;
        }
    }
    let (observed_revision, verb) = (watch.observed_revision, if list_at.is_some() { "lists" } else { "observes" });
    if resource == WatchedResource::Nodes && list_at.is_some() {
        simulation.replicas[replica_index].node_list_id = simulation.next_serial();
        simulation.replicas[replica_index].node_written_at.clear();
    }
    simulation.log(format_args!("{replica_index}: {verb} {resource:?} up to #{observed_revision}"));
    schedule_delivery(simulation, replica_index, resource);
    replica::handle_inputs(simulation, replica_index, inputs);
}

impl WatchedResource {
    pub(crate) fn matches_object(self, object: &Object) -> bool {
        match (self, object) {
            (Self::Declarations(kind), Object::Declaration(declaration)) => declaration.id.kind == kind,
            (Self::DriverPods, Object::Pod(pod)) => pod.app == apps::DRIVER,
            (Self::Cluster(resource), Object::Controller(controller)) => matches!(
                (resource, controller.kind),
                (WorkloadResource::Deployments, OwnerKind::Deployment)
                    | (WorkloadResource::ReplicaSets, OwnerKind::ReplicaSet)
                    | (WorkloadResource::StatefulSets, OwnerKind::StatefulSet)
            ),
            (Self::Nodes, Object::Node(_))
            | (Self::Cluster(WorkloadResource::Pods), Object::Pod(_))
            | (Self::Cluster(WorkloadResource::Pdbs), Object::Pdb(_)) => true,
            _ => false,
        }
    }

    fn matches_change(self, state: &State) -> bool {
        state.change.as_ref().is_some_and(|(object, _)| self.matches_object(object))
    }
}
