//! Tracks which evictions still wait for a replacement, by the rules in docs/pacing.md.

use std::collections::BTreeSet;

use crate::{
    checks::ObservedRevisions,
    kubernetes,
    model::{
        Name,
        apps::APPS,
        store::Revision,
        workload::{EvictionRecord, Pod},
    },
    simulation::{START, Simulation},
};

/// The eviction of a Ready Pod. It ends when a new Pod of its app is available, or the app has all its replicas.
#[derive(Clone)]
pub(crate) struct Disruption {
    pub(crate) app: usize,
    pub(crate) pod_uid: Name,
    pub(crate) eviction: EvictionRecord,
    pub(crate) revision: Revision,
    /// The engine had observed the Pods up to this revision, so each one that is created later is a replacement.
    observed_revision: Revision,
    /// The lowest replica count that the engine may have observed.
    replicas: usize,
}

/// Call it when the Pod has started terminating. `pod` is its previous version.
pub(crate) fn record_eviction(
    simulation: &mut Simulation,
    pod: &Pod,
    eviction: EvictionRecord,
    observed: ObservedRevisions,
) {
    let (store, now) = (&simulation.store, simulation.now);
    let replica_counts = store.states_since(observed.controllers).iter().map(|state| state.apps[pod.app].replicas);
    let replicas = replica_counts.min().unwrap();
    let has_already_ended = store.list_changes(observed.pods, |state| &state.pods).any(|state| {
        let mut others = state.list_pods_of(pod.app).filter(|other| other.uid != pod.uid && other.is_available(now));
        others.clone().count() >= replicas || others.any(|other| other.created_revision > observed.pods)
    });
    if simulation.config.rollout.is_paced && APPS[pod.app].is_replicated() && pod.is_ready() && !has_already_ended {
        let (app, pod_uid, observed_revision) = (pod.app, pod.uid.clone(), observed.pods);
        let disruption =
            Disruption { app, pod_uid, eviction, revision: store.current_revision(), observed_revision, replicas };
        simulation.store.current_mut().disruptions.push(disruption);
    }
}

/// Call it when `pod` has become Ready.
pub(crate) fn record_readiness(simulation: &mut Simulation, pod: Pod) {
    let available_at = pod.ready_transition_at + APPS[pod.app].min_ready;
    if available_at <= simulation.now {
        record_availability(simulation, &pod);
    } else if START <= simulation.now {
        // This runs even if the Pod crashes first, because the engine's watch may deliver the crash later.
        simulation.schedule_at(available_at, move |simulation| {
            record_availability(simulation, &pod);
            kubernetes::schedule_step(simulation);
        });
    }
}

/// Call it after an etcd restore, whose snapshot can have Pods that were Ready but not yet available.
pub(crate) fn record_restore(simulation: &mut Simulation) {
    let pods = simulation.store.current().pods.clone();
    for pod in pods.values().filter(|pod| pod.is_ready() && !APPS[pod.app].min_ready.is_zero()) {
        record_readiness(simulation, Pod::clone(pod));
    }
}

fn record_availability(simulation: &mut Simulation, pod: &Pod) {
    // Nothing tells which Node's evicted Pod it replaces, so it counts once for each Node.
    let mut node_uids = BTreeSet::new();
    simulation.store.current_mut().disruptions.retain(|disruption| {
        let is_replacement = disruption.app == pod.app && disruption.observed_revision < pod.created_revision;
        !(is_replacement && node_uids.insert(disruption.eviction.node_uid))
    });
    end_if_fully_available(simulation, pod.app);
}

/// Ends the disruptions of `app` if it has as many available Pods as replicas.
pub(crate) fn end_if_fully_available(simulation: &mut Simulation, app: usize) {
    let state = simulation.store.current_mut();
    let (available_count, replicas) = (state.count_available_pods(app, simulation.now), state.apps[app].replicas);
    state.disruptions.retain_mut(|disruption| {
        if disruption.app == app {
            disruption.replicas = disruption.replicas.min(replicas);
        }
        disruption.app != app || available_count < disruption.replicas
    });
}
