//! The changes that users and other controllers make to declarations and Nodes.

use std::collections::BTreeMap;

use chrono::TimeDelta;
use serde_json::Value;
use taintsync_api::{Kind, names};

use super::{Action, workloads};
use crate::{
    installer::{self, SCOPE_OBJECTS},
    model::{
        Name, Time,
        declaration::{Declaration, DeclarationId, Lift, Spec, TaintSpec, Target},
        node::{AMPLE_CPU_COUNT, CordonOwner, GROUP_LABEL, Node, SPARE, TESTED_LABEL},
        store::{self, ScopeObject},
        taint::{ALWAYS, DRIVER, FOREIGN, ONCE, STARTUP, TaintId},
    },
    run::Profile,
    simulation::{START, Simulation},
    views::CachedView,
};

const GROUPS: [&str; 2] = ["p", "q"];

pub(crate) const ACTIONS: &[Action] = &[
    ("edit: a declaration is created", 4, create_random_declaration),
    ("edit: its taints change", 8, |simulation| {
        edit_random_declaration(simulation, |simulation, declaration| {
            edit_taint_specs(simulation, &mut declaration.spec);
        })
    }),
    ("edit: it gets a lift", 1, |simulation| {
        edit_random_declaration(simulation, |simulation, declaration| add_lift(simulation, &mut declaration.spec))
    }),
    ("edit: its target changes", 2, |simulation| {
        edit_random_declaration(simulation, |simulation, declaration| {
            declaration.spec.target = choose_target(simulation, &declaration.id);
        })
    }),
    ("edit: its label changes", 2, |simulation| {
        edit_random_declaration(simulation, |simulation, declaration| {
            declaration.group = simulation.rng.choose_from_array(GROUPS);
        })
    }),
    ("edit: it is paused or resumed", 2, toggle_pause),
    ("edit: it is deleted", 2, delete_random_declaration),
    ("edit: a taint moves to another declaration", 6, move_taint),
    ("edit: the namespace or a CRD is deleted", 1, delete_scope_object),
    ("node: joins or registers again", 4, join_node),
    ("node: is deleted", 1, delete_random_node),
    ("node: is relabelled", 3, relabel_node),
    ("node: stops or starts being Ready", 1, toggle_node_readiness),
    ("node: is cordoned or uncordoned", 1, toggle_cordon),
    ("node: heartbeat", 1, |simulation| edit_random_node(simulation, |_, _| {})),
    ("competing writer: sets or removes a taint", 6, set_or_remove_taint),
    ("competing writer: repeatedly removes a taint", 1, start_write_conflict),
    ("competing writer: damages declared-by", 1, corrupt_declared_by),
];

/// Creates the cluster's state before the controller first starts.
pub(crate) fn populate_cluster(simulation: &mut Simulation) {
    for kind in SCOPE_OBJECTS {
        installer::create_scope_object(simulation, kind);
    }
    let created = START - TimeDelta::days(1);
    for index in 0..simulation.config.node_count {
        register_node(simulation, &format!("n{index}").into(), created, false);
    }
    register_node(simulation, &SPARE.into(), created, false);
    if simulation.config.has_pods {
        simulation.set_time(START - TimeDelta::hours(1));
        workloads::populate_workloads(simulation);
        simulation.set_time(START);
    }
    if simulation.config.profile == Profile::Drains {
        let mut pool = build_empty_declaration(simulation, Kind::MachinePool, "one".into());
        pool.spec.target = Target::NodesIn(GROUPS[0]);
        pool.spec.taint_specs.insert(ALWAYS[3], TaintSpec::Always(simulation.rng.choose_from_array(["x", "y"])));
        create_declaration(simulation, pool);
    }
    for _ in 0..simulation.config.node_count + 2 {
        create_random_declaration(simulation);
    }
    for index in 0..simulation.config.idle_machine_count {
        let idle = build_empty_declaration(simulation, Kind::Machine, format!("idle{index}").into());
        create_declaration(simulation, idle);
    }
}

/// Resumes paused declarations, and makes all Nodes Ready.
pub(crate) fn repair_cluster(simulation: &mut Simulation) {
    let state = simulation.store.current().clone();
    for paused in state.declarations.values().filter(|each| each.is_paused) {
        update_declaration(simulation, Declaration { is_paused: false, ..Declaration::clone(paused) });
    }
    for node in state.nodes.values().filter(|node| !node.is_ready) {
        edit_node(simulation, &node.name, |_, node| node.is_ready = true);
    }
}

/// Gives the spare Node room for all Pods, and adds the label that a `lift` waits for.
pub(crate) fn unblock_nodes(simulation: &mut Simulation) {
    if simulation.store.current().nodes[SPARE].cpu_count < AMPLE_CPU_COUNT {
        edit_node(simulation, &SPARE.into(), |_, node| node.cpu_count = AMPLE_CPU_COUNT);
    }
    let nodes = simulation.store.current().nodes.clone();
    for node in nodes.values().filter(|node| node.has_taint(DRIVER)) {
        edit_node(simulation, &node.name, |_, node| _ = node.labels.insert(TESTED_LABEL, "yes"));
    }
}

fn choose_node_name(simulation: &mut Simulation) -> Name {
    // The range includes one index beyond the initial Nodes, so that a new Node can join.
    format!("n{}", simulation.rng.gen_range(0..=simulation.config.node_count)).into()
}

fn choose_target(simulation: &mut Simulation, id: &DeclarationId) -> Target {
    match id.kind {
        Kind::Machine if simulation.rng.gen_bool_percent(50) => Target::NodeName(id.name.clone()),
        Kind::Machine => Target::ProviderId(id.name.clone()),
        Kind::MachinePool if simulation.rng.gen_bool_percent(30) => {
            Target::ProviderIds([(); 3].map(|()| choose_node_name(simulation)).into())
        }
        Kind::MachinePool => Target::NodesIn(simulation.rng.choose_from_array(GROUPS)),
        Kind::MachineSet | Kind::MachineDeployment => Target::MembersIn(simulation.rng.choose_from_array(GROUPS)),
    }
}

fn build_empty_declaration(simulation: &mut Simulation, kind: Kind, name: Name) -> Declaration {
    let id = DeclarationId { kind, name };
    Declaration {
        spec: Spec { target: choose_target(simulation, &id), taint_specs: BTreeMap::new(), lift: None },
        id,
        uid: 0,
        created: START,
        generation: 0,
        group: simulation.rng.choose_from_array(GROUPS),
        is_paused: false,
        status: Value::Null,
        version: 0,
        view: CachedView::default(),
    }
}

pub(crate) fn edit_taint_specs(simulation: &mut Simulation, spec: &mut Spec) {
    let (rng, taint_specs) = (&mut simulation.rng, &mut spec.taint_specs);
    match rng.gen_range(0..=9) {
        0..=2 if !taint_specs.is_empty() => drop(taint_specs.remove(&rng.choose(taint_specs.keys().copied()).unwrap())),
        3 => drop(taint_specs.insert(rng.choose_from_array(ALWAYS), TaintSpec::Absent)),
        4 => drop(taint_specs.insert(ONCE, TaintSpec::Once)),
        5 => add_lift(simulation, spec),
        6 | 7 if simulation.config.has_pods => {
            taint_specs.insert(rng.choose_from_array([ALWAYS[2], ALWAYS[3]]), TaintSpec::Always("y"));
        }
        _ => drop(
            taint_specs
                .insert(rng.choose_from_array(ALWAYS), TaintSpec::Always(rng.choose_from_array(["x", "x", "y"]))),
        ),
    }
}

fn add_lift(simulation: &mut Simulation, spec: &mut Spec) {
    let with_pods = simulation.config.has_pods;
    let lifts = [Some(Lift::Label), with_pods.then_some(Lift::DaemonSet), with_pods.then_some(Lift::LabelAndDaemonSet)];
    spec.taint_specs.insert(DRIVER, TaintSpec::Once);
    spec.lift = simulation.rng.choose_from_array(lifts);
}

pub(crate) fn create_declaration(simulation: &mut Simulation, declaration: Declaration) {
    let (uid, created) = (simulation.next_serial(), simulation.api_timestamp());
    let new = Declaration { uid, created, generation: 1, status: Value::Null, ..declaration };
    simulation.store.set_declaration(new.clone(), true);
    simulation.log(format_args!("created {new}"));
    store::update_table(&mut simulation.store.current_mut().lost, new.id.clone(), new, false);
}

fn update_declaration(simulation: &mut Simulation, mut new: Declaration) {
    new.generation += i64::from(simulation.store.current().declarations[&new.id].spec != new.spec);
    simulation.store.set_declaration(new.clone(), true);
    simulation.log(format_args!("edited {new}"));
}

fn create_random_declaration(simulation: &mut Simulation) -> Option<()> {
    let kind = simulation.rng.choose_from_array([
        Kind::Machine,
        Kind::Machine,
        Kind::MachineSet,
        Kind::MachineDeployment,
        Kind::MachinePool,
        Kind::MachinePool,
    ]);
    let name = if kind == Kind::Machine {
        choose_node_name(simulation)
    } else {
        simulation.rng.choose_from_array(["one", "two"]).into()
    };
    let mut new = build_empty_declaration(simulation, kind, name);
    for _ in 0..simulation.rng.gen_range(0..=3) {
        edit_taint_specs(simulation, &mut new.spec);
    }
    let state = simulation.store.current();
    (state.can_create(kind) && !state.declarations.contains_key(&new.id)).then(|| create_declaration(simulation, new))
}

fn choose_declaration(simulation: &mut Simulation, predicate: impl Fn(&Declaration) -> bool) -> Option<Declaration> {
    let all = simulation
        .store
        .current()
        .declarations
        .values()
        .filter(|each| !each.id.name.starts_with("idle") && predicate(each));
    simulation.rng.choose(all).map(|each| Declaration::clone(each))
}

fn edit_random_declaration(
    simulation: &mut Simulation,
    change: impl FnOnce(&mut Simulation, &mut Declaration),
) -> Option<()> {
    let mut declaration = choose_declaration(simulation, |_| true)?;
    change(simulation, &mut declaration);
    update_declaration(simulation, declaration);
    Some(())
}

fn toggle_pause(simulation: &mut Simulation) -> Option<()> {
    let old =
        choose_declaration(simulation, |each| each.is_paused).or_else(|| choose_declaration(simulation, |_| true))?;
    update_declaration(simulation, Declaration { is_paused: !old.is_paused, ..old });
    Some(())
}

fn delete_random_declaration(simulation: &mut Simulation) -> Option<()> {
    let declaration = choose_declaration(simulation, |_| true)?;
    simulation.store.set_declaration(declaration.clone(), false);
    simulation.log(format_args!("deleted {}", declaration.id));
    Some(())
}

/// The target gains the taint before the source drops it, so a Node that both select must never lose it.
fn move_taint(simulation: &mut Simulation) -> Option<()> {
    let mut from = choose_declaration(simulation, |each| !each.spec.taint_specs.is_empty())?;
    let mut to = choose_declaration(simulation, |each| each.id.kind != from.id.kind)?;
    let taint_id = simulation.rng.choose(from.spec.taint_specs.keys().copied())?;
    to.spec.taint_specs.insert(taint_id, from.spec.taint_specs.remove(&taint_id)?);
    update_declaration(simulation, to);
    update_declaration(simulation, from);
    Some(())
}

fn delete_scope_object(simulation: &mut Simulation) -> Option<()> {
    let kind = if simulation.rng.gen_bool_percent(30) { None } else { simulation.rng.choose_from_array(SCOPE_OBJECTS) };
    simulation.store.current().scope_object(kind).uid()?;
    installer::set_scope_object(simulation, kind, ScopeObject::Terminating);
    Some(())
}

fn register_node(simulation: &mut Simulation, name: &Name, created: Time, has_startup_taint: bool) {
    let mut node = Node {
        name: name.clone(),
        uid: simulation.next_serial(),
        created_at: created,
        is_ready: true,
        cpu_count: if simulation.config.has_small_nodes { simulation.rng.gen_range(3..=7) } else { AMPLE_CPU_COUNT },
        ..Node::default()
    };
    if simulation.rng.gen_bool_percent(50) {
        node.annotations.insert("example.com/note".into(), String::new());
    }
    if &**name != SPARE && simulation.rng.gen_bool_percent(85) {
        let first_group_percent = if simulation.config.profile == Profile::Drains { 85 } else { 50 };
        node.labels.insert(GROUP_LABEL, GROUPS[usize::from(!simulation.rng.gen_bool_percent(first_group_percent))]);
    }
    node.taints.extend(has_startup_taint.then(|| STARTUP.with_value("")));
    simulation.store.set_node(node.clone(), true);
    simulation.log(format_args!("registered {node}"));
}

pub(crate) fn delete_node(simulation: &mut Simulation, name: &Name) -> Option<()> {
    let node = Node::clone(simulation.store.current().nodes.get(name)?);
    simulation.store.set_node(node, false);
    simulation.log(format_args!("deleted Node {name}"));
    Some(())
}

#[expect(clippy::unnecessary_wraps, reason = "the `Action` signature requires it")]
fn join_node(simulation: &mut Simulation) -> Option<()> {
    let (name, has_startup_taint) = (choose_node_name(simulation), simulation.rng.gen_bool_percent(75));
    delete_node(simulation, &name);
    register_node(simulation, &name, simulation.api_timestamp(), has_startup_taint);
    Some(())
}

fn delete_random_node(simulation: &mut Simulation) -> Option<()> {
    let name = choose_node_name(simulation);
    delete_node(simulation, &name)
}

fn edit_node(simulation: &mut Simulation, name: &Name, change: impl FnOnce(&mut Simulation, &mut Node)) -> Option<()> {
    let mut node = Node::clone(simulation.store.current().nodes.get(name)?);
    change(simulation, &mut node);
    simulation.store.set_node(node.clone(), true);
    simulation.log(format_args!("another client wrote {node}"));
    Some(())
}

fn edit_random_node(simulation: &mut Simulation, change: impl FnOnce(&mut Simulation, &mut Node)) -> Option<()> {
    let name = choose_node_name(simulation);
    edit_node(simulation, &name, change)
}

fn relabel_node(simulation: &mut Simulation) -> Option<()> {
    edit_random_node(simulation, |simulation, node| {
        let (label, value) = simulation.rng.choose_from_array([
            (GROUP_LABEL, GROUPS[0]),
            (GROUP_LABEL, GROUPS[1]),
            (TESTED_LABEL, "yes"),
        ]);
        node.labels.insert(label, value);
    })
}

fn toggle_node_readiness(simulation: &mut Simulation) -> Option<()> {
    let name = if simulation.rng.gen_bool_percent(25) { SPARE.into() } else { choose_node_name(simulation) };
    edit_node(simulation, &name, |_, node| node.is_ready = !node.is_ready)
}

fn toggle_cordon(simulation: &mut Simulation) -> Option<()> {
    edit_random_node(simulation, |_, node| {
        // If a user removes and restores the engine's cordon between two of its writes, no controller can tell.
        let is_recorded =
            node.annotations.get(names::DRAIN_STATE).is_some_and(|text| text.contains(r#""cordoned":true"#));
        let owner = if is_recorded { CordonOwner::Engine } else { CordonOwner::User };
        node.cordon = node.cordon.is_none().then_some(owner);
    })
}

fn set_or_remove_taint(simulation: &mut Simulation) -> Option<()> {
    edit_random_node(simulation, |simulation, node| {
        let taint_id = simulation.rng.choose_from_array([FOREIGN, FOREIGN, ALWAYS[1]]);
        match simulation.rng.choose(node.taints.iter().map(|taint| taint.id).filter(|id| *id != STARTUP)) {
            Some(removed_id) if simulation.rng.gen_bool_percent(50) => node.remove_taint(removed_id),
            _ => {
                node.remove_taint(taint_id);
                node.taints.push(taint_id.with_value(simulation.rng.choose_from_array(["x", "z"])));
            }
        }
    })
}

fn corrupt_declared_by(simulation: &mut Simulation) -> Option<()> {
    edit_random_node(simulation, |_, node| {
        node.annotations.entry(names::DECLARED_BY.into()).and_modify(|text| *text = "damaged".into());
    })
}

fn start_write_conflict(simulation: &mut Simulation) -> Option<()> {
    let (name, until) = (choose_node_name(simulation), simulation.now + simulation.rng.gen_millis(1000..=20_000));
    let node = simulation.store.current().nodes.get(&name)?;
    let taint_id = simulation.rng.choose(ALWAYS.into_iter().take(2).filter(|taint_id| node.has_taint(*taint_id)))?;
    simulation.network.record_fault(until, Some(&name));
    remove_taint_until(simulation, name, taint_id, until);
    Some(())
}

/// A write conflict counts as one change, however many writes it has.
fn remove_taint_until(simulation: &mut Simulation, name: Name, taint_id: TaintId, until: Time) {
    if simulation.store.current().nodes.get(&name).is_some_and(|node| node.has_taint(taint_id)) {
        edit_node(simulation, &name, |_, node| node.remove_taint(taint_id));
    }
    if simulation.now < until {
        simulation.schedule(TimeDelta::milliseconds(100), move |simulation| {
            remove_taint_until(simulation, name, taint_id, until);
        });
    }
}
