//! The changes that users make to workloads, and the failures of Pods.

use std::collections::BTreeSet;

use super::Action;
use crate::{
    disruptions,
    kubernetes::{self, pods},
    model::{
        apps::{APPS, BARE, DRIVER, JOB, OwnerKind, TOLERATES_PENDING, WITH_PDB},
        taint::QUEUED,
        workload::{AppState, Controller, Pdb, Pod},
    },
    simulation::Simulation,
    views::CachedView,
};

pub(crate) const ACTIONS: &[Action] = &[
    ("pod: crashes", 4, |simulation| crash_random_pod(simulation, |pod| pod.app != JOB)),
    ("pod: a driver crashes", 2, |simulation| crash_random_pod(simulation, |pod| pod.app == DRIVER)),
    ("workload: is scaled", 2, scale_workload),
    ("workload: a Deployment is updated", 2, update_deployment),
    ("workload: its new Pods cannot start", 1, break_new_pods),
    ("workload: its PDB is edited", 1, toggle_pdb),
];

/// Creates the workloads and their Pods.
pub(crate) fn populate_workloads(simulation: &mut Simulation) {
    for app in 1..APPS.len() {
        let (percent, replicas) = match app {
            // Only `Paced` gives guarantees for these apps.
            BARE | TOLERATES_PENDING => (10 * u32::from(simulation.config.rollout.is_paced), 1),
            JOB => (25, simulation.rng.gen_range(1..=2)),
            _ => (40, simulation.rng.choose_from_array([1, 2, 2, 3])),
        };
        if simulation.rng.gen_bool_percent(percent) {
            edit_app(simulation, app, |state| state.replicas = replicas);
        }
    }
    if simulation.store.current().apps[WITH_PDB].replicas > 0 {
        simulation.store.set_pdb(Pdb { generation: 1, max_unavailable: 1, ..Pdb::default() });
    }
    kubernetes::run_until_idle(simulation);
}

/// Starts no further Job, and deletes the driver Pods that are older than their Nodes.
pub(crate) fn end_workload_changes(simulation: &mut Simulation) {
    simulation.store.push_state().apps[JOB].replicas = 0;
    let state = simulation.store.current().clone();
    let is_stale = |pod: &Pod| state.nodes.get(&pod.node).is_some_and(|node| pod.created_at < node.created_at);
    for pod in state.list_pods_of(DRIVER).filter(|pod| is_stale(pod)) {
        pods::delete_pod(simulation, Pod::clone(pod));
    }
}

/// Removes every cause for which a workload can block a rollout, except for the engine's backoffs.
pub(crate) fn unblock_workloads(simulation: &mut Simulation) {
    for app in 0..APPS.len() {
        let state = &mut simulation.store.push_state().apps[app];
        (state.are_new_pods_stuck, state.is_creation_refused) = (false, false);
        if [BARE, TOLERATES_PENDING].contains(&app) && state.replicas > 0 {
            edit_app(simulation, app, |state| state.replicas = 0);
        }
    }
    let state = simulation.store.current().clone();
    for pod in state.pods.values().filter(|pod| pod.is_stuck) {
        pods::store_pod(simulation, Pod { is_stuck: false, ..Pod::clone(pod) }, "is no longer stuck");
    }
    if state.pdb.is_some_and(|pdb| pdb.max_unavailable == 0) {
        toggle_pdb(simulation);
    }
}

/// Edits the template of each workload that can have a backoff, which ends that.
pub(crate) fn edit_evicted_workloads(simulation: &mut Simulation) {
    let is_rollout_active = simulation.store.current().nodes.values().any(|node| node.has_taint(QUEUED));
    let evicted_apps: BTreeSet<_> = simulation.requested_evictions.iter().map(|(_, app)| *app).collect();
    for app in evicted_apps.into_iter().filter(|app| is_rollout_active && APPS[*app].is_replicated()) {
        // A ReplicaSet has no revisions, but its generation changes.
        let has_revisions = APPS[app].owner != Some(OwnerKind::ReplicaSet);
        edit_app(simulation, app, |state| state.template_revision += usize::from(has_revisions));
    }
}

/// Applies `change` to the app, and to its top controller if it has one.
fn edit_app(simulation: &mut Simulation, app: usize, change: impl FnOnce(&mut AppState)) {
    let (state, name) = (simulation.store.current(), APPS[app].name);
    let (mut app_state, old) = (state.apps[app], state.controllers.get(name).cloned());
    change(&mut app_state);
    let AppState { replicas, template_revision, .. } = app_state;
    if let Some(kind) = APPS[app].owner.filter(|_| APPS[app].is_replicated()) {
        simulation.store.set_controller(Controller {
            name: name.into(),
            kind,
            app,
            version: 0,
            generation: old.as_ref().map_or(1, |old| old.generation + 1),
            replicas,
            template_revision,
            has_replica_failure: old.is_some_and(|old| old.has_replica_failure),
            view: CachedView::default(),
        });
    } else {
        simulation.store.push_state();
    }
    // Both change in one state, so that no etcd restore separates them.
    simulation.store.current_mut().apps[app] = app_state;
    simulation.log(format_args!("{name} has {replicas} replicas of template {template_revision}"));
    disruptions::end_if_fully_available(simulation, app);
}

fn choose_replicated_app(simulation: &mut Simulation, predicate: impl Fn(usize) -> bool) -> Option<usize> {
    let apps = &simulation.store.current().apps;
    let is_candidate = |app: &usize| APPS[*app].is_replicated() && apps[*app].replicas > 0 && predicate(*app);
    simulation.rng.choose((0..APPS.len()).filter(is_candidate))
}

fn crash_random_pod(simulation: &mut Simulation, predicate: fn(&Pod) -> bool) -> Option<()> {
    let candidates = simulation.store.current().pods.values().filter(|pod| pod.is_ready() && predicate(pod));
    let pod = Pod::clone(simulation.rng.choose(candidates)?);
    let is_stuck = simulation.rng.gen_bool_percent(25);
    pods::crash_pod(simulation, Pod { is_stuck, ..pod });
    Some(())
}

fn scale_workload(simulation: &mut Simulation) -> Option<()> {
    let app = choose_replicated_app(simulation, |app| app != TOLERATES_PENDING)?;
    let replicas = simulation.rng.gen_range(1..=4);
    edit_app(simulation, app, |state| state.replicas = replicas);
    Some(())
}

fn update_deployment(simulation: &mut Simulation) -> Option<()> {
    let app = choose_replicated_app(simulation, |app| APPS[app].owner == Some(OwnerKind::Deployment))?;
    edit_app(simulation, app, |state| state.template_revision += 1);
    Some(())
}

/// Makes the new Pods of an app stuck or refused, or ends that.
fn break_new_pods(simulation: &mut Simulation) -> Option<()> {
    let (app, is_refusal) = (choose_replicated_app(simulation, |_| true)?, simulation.rng.gen_bool_percent(40));
    let state = &mut simulation.store.push_state().apps[app];
    let flag = if is_refusal { &mut state.is_creation_refused } else { &mut state.are_new_pods_stuck };
    *flag = !*flag;
    let AppState { are_new_pods_stuck, is_creation_refused, .. } = *state;
    simulation
        .log(format_args!("new Pods of {}: stuck {are_new_pods_stuck}, refused {is_creation_refused}", APPS[app].name));
    Some(())
}

fn toggle_pdb(simulation: &mut Simulation) -> Option<()> {
    let old = Pdb::clone(simulation.store.current().pdb.as_ref()?);
    let max_unavailable = 1 - old.max_unavailable;
    simulation.store.set_pdb(Pdb { generation: old.generation + 1, max_unavailable, ..old });
    simulation.log(format_args!("the PDB has maxUnavailable {max_unavailable}"));
    Some(())
}
