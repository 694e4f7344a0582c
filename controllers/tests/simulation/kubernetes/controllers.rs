//! The workload controllers and the disruption controller.

use std::{cmp::Ordering, rc::Rc};

use super::pods;
use crate::{
    model::{
        Name, Time,
        apps::{APPS, JOB, OwnerKind, WITH_PDB},
        node::SPARE,
        store::State,
        workload::{self, Controller, Pdb, PdbStatus, Pod},
    },
    simulation::Simulation,
};

pub(super) enum Step {
    CreatePod { app: usize, template_revision: usize, name: Option<Name>, node: Option<Name> },
    DeletePod(Rc<Pod>),
    UpdateReplicaSet(Controller),
    UpdatePdb(Pdb),
}

pub(super) fn list_steps(state: &State, now: Time) -> Vec<Step> {
    let mut steps: Vec<_> = find_pdb_step(state).into_iter().collect();
    steps.extend(state.controllers.values().filter_map(|controller| match controller.kind {
        OwnerKind::Deployment => find_deployment_step(state, controller, now),
        OwnerKind::StatefulSet => find_stateful_set_step(state, controller),
        _ => find_replica_set_step(state, controller),
    }));
    steps.extend(APPS.iter().enumerate().filter_map(|(index, app)| match app.owner {
        Some(OwnerKind::DaemonSet) => find_daemon_set_step(state, index),
        // A user recreates a bare Pod, and a queue starts the next Job.
        None | Some(OwnerKind::Job) => find_scaling_step(state, index, 0, state.apps[index].replicas),
        Some(_) => None,
    }));
    steps
}

pub(super) fn run_step(simulation: &mut Simulation, step: Step) {
    match step {
        Step::CreatePod { app, template_revision, name, node } => {
            let uid: Name = format!("{}-{}", APPS[app].name, simulation.next_serial()).into();
            let is_stuck = simulation.store.current().apps[app].are_new_pods_stuck
                || (app == JOB && simulation.rng.gen_bool_percent(15));
            let pod = Pod {
                name: name.unwrap_or_else(|| uid.clone()),
                uid,
                app,
                template_revision,
                created_at: simulation.api_timestamp(),
                created_revision: simulation.store.current_revision() + 1,
                is_stuck,
                ..Pod::default()
            };
            match node {
                Some(node) => pods::bind_pod(simulation, pod, node),
                None => pods::store_pod(simulation, pod, if is_stuck { "is created, and stuck" } else { "is created" }),
            }
        }
        Step::DeletePod(pod) => pods::delete_pod(simulation, Pod::clone(&pod)),
        Step::UpdateReplicaSet(replica_set) => {
            let Controller { name, replicas, has_replica_failure, .. } = replica_set.clone();
            simulation.store.set_controller(replica_set);
            simulation
                .log(format_args!("ReplicaSet {name}: {replicas} replicas, ReplicaFailure {has_replica_failure}"));
        }
        Step::UpdatePdb(pdb) => {
            let status = pdb.status;
            simulation.store.set_pdb(pdb);
            simulation.log(format_args!("the PDB has {status:?}"));
        }
    }
}

fn list_active_pods(state: &State, app: usize, template_revision: usize) -> impl Iterator<Item = &Rc<Pod>> + Clone {
    state.list_pods_of(app).filter(move |pod| pod.is_active() && pod.template_revision == template_revision)
}

/// Creates or deletes one Pod, unless there are `replicas` active ones.
fn find_scaling_step(state: &State, app: usize, template_revision: usize, replicas: usize) -> Option<Step> {
    let active = list_active_pods(state, app, template_revision);
    match active.clone().count().cmp(&replicas) {
        Ordering::Less => Some(Step::CreatePod { app, template_revision, name: None, node: None }),
        // A Job runs to completion.
        Ordering::Greater if app != JOB => active.min_by_key(|pod| pod.is_ready()).cloned().map(Step::DeletePod),
        Ordering::Equal | Ordering::Greater => None,
    }
}

fn find_replica_set_step(state: &State, replica_set: &Controller) -> Option<Step> {
    let step = find_scaling_step(state, replica_set.app, replica_set.template_revision, replica_set.replicas);
    let has_replica_failure =
        matches!(step, Some(Step::CreatePod { .. })) && state.apps[replica_set.app].is_creation_refused;
    if has_replica_failure == replica_set.has_replica_failure {
        step.filter(|_| !has_replica_failure)
    } else {
        Some(Step::UpdateReplicaSet(Controller { has_replica_failure, ..replica_set.clone() }))
    }
}

/// A rolling update with `maxSurge: 1` and `maxUnavailable: 0`.
fn find_deployment_step(state: &State, deployment: &Controller, now: Time) -> Option<Step> {
    let Controller { app, replicas: desired, template_revision, .. } = *deployment;
    let scale = |replica_set: &Controller, replicas| {
        let generation = replica_set.generation + 1;
        Some(Step::UpdateReplicaSet(Controller { generation, replicas, ..replica_set.clone() }))
    };
    let replica_sets = state.controllers.values().filter(|each| each.app == app && each.kind == OwnerKind::ReplicaSet);
    let Some(new) = replica_sets.clone().find(|each| each.template_revision == template_revision) else {
        let name = workload::format_owner_name(app, template_revision);
        return scale(&Controller { name, kind: OwnerKind::ReplicaSet, generation: 0, ..deployment.clone() }, 0);
    };
    let total: usize = replica_sets.clone().map(|each| each.replicas).sum();
    let mut old_sets = replica_sets.filter(|each| each.name != new.name && each.replicas > 0);
    if total == new.replicas || new.replicas > desired {
        return if new.replicas == desired { None } else { scale(new, desired) };
    }
    if new.replicas < desired && total <= desired {
        return scale(new, new.replicas + 1);
    }
    let count_available = |replica_set: &Controller| {
        let pods = list_active_pods(state, app, replica_set.template_revision);
        pods.filter(|pod| pod.is_available(now)).count().min(replica_set.replicas)
    };
    // An old Pod is removed if that leaves `desired` Pods besides the new ones that are not available yet.
    if total - (new.replicas - count_available(new)) <= desired {
        return None;
    }
    let old = old_sets.clone().find(|each| count_available(each) < each.replicas).or_else(|| old_sets.next())?;
    scale(old, old.replicas - 1)
}

/// A StatefulSet recreates a Pod under the same name, once the old one is deleted and all lower ordinals are Ready.
fn find_stateful_set_step(state: &State, stateful_set: &Controller) -> Option<Step> {
    let Controller { app, replicas, template_revision, .. } = *stateful_set;
    for name in (0..replicas).map(|ordinal| Name::from(format!("{}-{ordinal}", stateful_set.name))) {
        match state.pods.get(&name) {
            None if state.apps[app].is_creation_refused => return None,
            None => return Some(Step::CreatePod { app, template_revision, name: Some(name), node: None }),
            Some(pod) if !pod.is_ready() => return None,
            Some(_) => {}
        }
    }
    state.list_pods_of(app).filter(|pod| pod.is_active()).skip(replicas).last().cloned().map(Step::DeletePod)
}

fn find_daemon_set_step(state: &State, app: usize) -> Option<Step> {
    let lacks_pod = |node: &&Name| &***node != SPARE && state.list_pods_on(node).all(|pod| pod.app != app);
    let node = state.nodes.keys().find(lacks_pod)?.clone();
    Some(Step::CreatePod { app, template_revision: 0, name: None, node: Some(node) })
}

fn find_pdb_step(state: &State) -> Option<Step> {
    let (pdb, expected_pods) = (state.pdb.as_deref()?, state.apps[WITH_PDB].replicas);
    let current_healthy = state.list_pods_of(WITH_PDB).filter(|pod| pod.is_ready()).count();
    let desired_healthy = expected_pods.saturating_sub(pdb.max_unavailable);
    let status = PdbStatus {
        observed_generation: pdb.generation,
        expected_pods,
        current_healthy,
        desired_healthy,
        disruptions_allowed: current_healthy.saturating_sub(desired_healthy),
    };
    (status != pdb.status).then(|| Step::UpdatePdb(Pdb { status, ..pdb.clone() }))
}
