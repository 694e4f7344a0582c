//! Simulates a reinstall after the namespace or a CRD is deleted: its declarations are deleted one by one, it is
//! recreated with a new UID, and a GitOps tool recreates the declarations in any order.

use taintsync_api::Kind;

use crate::{
    actions::users,
    model::{
        declaration::Declaration,
        store::{self, ScopeObject, State},
    },
    simulation::Simulation,
    watch::{self, WatchedResource},
};

/// The namespace, and each kind's CRD.
pub(crate) const SCOPE_OBJECTS: [Option<Kind>; 5] =
    [None, Some(Kind::Machine), Some(Kind::MachineSet), Some(Kind::MachineDeployment), Some(Kind::MachinePool)];

pub(crate) fn schedule_step(simulation: &mut Simulation) {
    let state = simulation.store.current();
    let has_work = !state.lost.is_empty() || list_deleted_scope_objects(state).next().is_some();
    if has_work && !std::mem::replace(&mut simulation.scheduled.installer_step, true) {
        let delay = simulation.rng.gen_delay(if state.lost.len() + state.declarations.len() > 30 { 300 } else { 3000 });
        simulation.schedule(delay, |simulation| {
            simulation.scheduled.installer_step = false;
            run_step(simulation);
            simulation.request_limit.record_change();
        });
    }
}

pub(crate) fn set_scope_object(simulation: &mut Simulation, kind: Option<Kind>, scope_object: ScopeObject) {
    simulation.store.push_state().set_scope_object(kind, scope_object);
    simulation.log(format_args!("{} is {scope_object:x?}", kind.map_or("the namespace", Kind::as_str)));
}

pub(crate) fn create_scope_object(simulation: &mut Simulation, kind: Option<Kind>) {
    let serial = simulation.next_serial();
    set_scope_object(simulation, kind, ScopeObject::Active(serial));
}

fn list_deleted_scope_objects(state: &State) -> impl Iterator<Item = Option<Kind>> {
    SCOPE_OBJECTS.into_iter().filter(|kind| !matches!(state.scope_object(*kind), ScopeObject::Active(_)))
}

fn run_step(simulation: &mut Simulation) {
    let state = simulation.store.current().clone();
    let Some(kind) = simulation.rng.choose(list_deleted_scope_objects(&state)) else {
        if let Some(lost) = simulation.rng.choose(state.lost.values()) {
            recreate_declaration(simulation, Declaration::clone(lost));
        }
        return;
    };
    let contained = state.declarations.values().filter(|each| kind.is_none_or(|kind| each.id.kind == kind));
    match (state.scope_object(kind), simulation.rng.choose(contained)) {
        (ScopeObject::Deleted, _) => create_scope_object(simulation, kind),
        (_, Some(declaration)) => {
            simulation.store.set_declaration(Declaration::clone(declaration), false);
            store::update_table(
                &mut simulation.store.current_mut().lost,
                declaration.id.clone(),
                Declaration::clone(declaration),
                true,
            );
            simulation.log(format_args!("{} is deleted with its namespace or CRD", declaration.id));
        }
        (_, None) => {
            set_scope_object(simulation, kind, ScopeObject::Deleted);
            if let Some(kind) = kind {
                watch::close_matching(simulation, |resource| resource == WatchedResource::Declarations(kind));
            }
        }
    }
}

fn recreate_declaration(simulation: &mut Simulation, mut lost: Declaration) {
    // The declaration may have been edited in Git since its deletion.
    if simulation.rng.gen_bool_percent(10) {
        users::edit_taint_specs(simulation, &mut lost.spec);
    }
    lost.is_paused &= !simulation.is_recovering;
    users::create_declaration(simulation, lost);
}
