//! A simulated etcd that retains every past state.

use std::{collections::BTreeMap, rc::Rc};

use taintsync_api::Kind;

use super::{
    Name, Time,
    apps::APPS,
    declaration::{Declaration, DeclarationId},
    node::Node,
    workload::{AppState, Controller, Pdb, Pod},
};
use crate::disruptions::Disruption;

/// An index into the store's states. Unlike a resourceVersion, it does not decrease when etcd is restored.
pub(crate) type Revision = usize;
pub(crate) type Table<K, T> = Rc<BTreeMap<K, Rc<T>>>;

#[derive(Clone, Default)]
pub(crate) struct State {
    pub(crate) version: u64,
    /// When it became the current state.
    pub(crate) time: Time,
    pub(crate) nodes: Table<Name, Node>,
    pub(crate) declarations: Table<DeclarationId, Declaration>,
    pub(crate) pods: Table<Name, Pod>,
    pub(crate) pdb: Option<Rc<Pdb>>,
    pub(crate) controllers: Table<Name, Controller>,
    pub(crate) apps: [AppState; APPS.len()],
    pub(crate) namespace: ScopeObject,
    crds: [ScopeObject; 4],
    /// The declarations that were deleted with a namespace or a CRD, and are still in Git. Invisible to the engine.
    pub(crate) lost: Table<DeclarationId, Declaration>,
    /// The open disruptions. Invisible to the engine.
    pub(crate) disruptions: Vec<Disruption>,
    /// The object that changed in this state, and whether it still exists.
    pub(crate) change: Option<(Object, bool)>,
}

#[derive(Clone)]
pub(crate) enum Object {
    Node(Rc<Node>),
    Declaration(Rc<Declaration>),
    Pod(Rc<Pod>),
    Pdb(Rc<Pdb>),
    Controller(Rc<Controller>),
}

/// The lifecycle state of the namespace or a CRD.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ScopeObject {
    Active(u64),
    Terminating,
    #[default]
    Deleted,
}

impl ScopeObject {
    pub(crate) fn uid(self) -> Option<String> {
        if let Self::Active(serial) = self { Some(format!("{serial:08x}-0000")) } else { None }
    }
}

impl State {
    pub(crate) fn list_pods_of(&self, app: usize) -> impl Iterator<Item = &Rc<Pod>> + Clone {
        self.pods.values().filter(move |pod| pod.app == app)
    }

    pub(crate) fn list_pods_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Rc<Pod>> {
        self.pods.values().filter(move |pod| *pod.node == *node)
    }

    pub(crate) fn count_available_pods(&self, app: usize, now: Time) -> usize {
        self.list_pods_of(app).filter(|pod| pod.is_available(now)).count()
    }

    /// Returns the CRD of `kind`, or the namespace for `None`.
    pub(crate) fn scope_object(&self, kind: Option<Kind>) -> ScopeObject {
        kind.map_or(self.namespace, |kind| self.crds[kind as usize])
    }

    pub(crate) fn set_scope_object(&mut self, kind: Option<Kind>, scope_object: ScopeObject) {
        *kind.map_or(&mut self.namespace, |kind| &mut self.crds[kind as usize]) = scope_object;
    }

    pub(crate) fn can_create(&self, kind: Kind) -> bool {
        [None, Some(kind)].into_iter().all(|each| matches!(self.scope_object(each), ScopeObject::Active(_)))
    }
}

pub(crate) struct Store {
    states: Vec<State>,
    restored_at: Revision,
    /// The time of the next state.
    now: Time,
}

impl Store {
    pub(crate) fn new() -> Self {
        Self { states: vec![State::default()], restored_at: 0, now: Time::default() }
    }

    pub(crate) fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    pub(crate) fn current_revision(&self) -> Revision {
        self.states.len() - 1
    }

    pub(crate) fn current(&self) -> &State {
        self.state_at(self.current_revision())
    }

    pub(crate) fn state_at(&self, revision: Revision) -> &State {
        &self.states[revision]
    }

    pub(crate) fn states_since(&self, revision: Revision) -> &[State] {
        &self.states[revision..]
    }

    /// Returns the states since `revision` in which the table that `get_table` selects has changed, and the first one.
    pub(crate) fn list_changes<K, T>(
        &self,
        revision: Revision,
        get_table: fn(&State) -> &Table<K, T>,
    ) -> impl Iterator<Item = &State> + Clone {
        let chunks = self.states_since(revision).chunk_by(move |one, next| Rc::ptr_eq(get_table(one), get_table(next)));
        chunks.map(|chunk| &chunk[0])
    }

    /// Returns each version since `revision` of the Nodes that have had `name`.
    pub(crate) fn list_node_versions<'a>(
        &'a self,
        revision: Revision,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Node> {
        self.list_changes(revision, |state| &state.nodes)
            .filter_map(move |state| state.nodes.get(name))
            .map(|node| &**node)
    }

    pub(crate) fn restored_at(&self) -> Revision {
        self.restored_at
    }

    pub(crate) fn restore(&mut self, snapshot: Revision) {
        let previous_nodes = self.current().nodes.clone();
        self.states.push(State { time: self.now, change: None, ..self.state_at(snapshot).clone() });
        self.restored_at = self.current_revision();
        for Disruption { eviction, .. } in &mut self.current_mut().disruptions {
            // The evicting leader may have seen those Pods replaced, so only the Nodes' annotations still record them.
            eviction.term = 0;
            // Another Node may have taken over the disruption of a deleted Node that the restore recreates.
            if previous_nodes.values().all(|node| node.uid != eviction.node_uid) {
                eviction.node_uid = 0;
            }
        }
    }

    /// Appends a state with the next resourceVersion.
    pub(crate) fn push_state(&mut self) -> &mut State {
        self.states.push(State {
            version: self.current().version + 1,
            time: self.now,
            change: None,
            ..self.current().clone()
        });
        self.current_mut()
    }

    /// Returns the current state, to amend it without a new revision.
    pub(crate) fn current_mut(&mut self) -> &mut State {
        self.states.last_mut().unwrap()
    }

    pub(crate) fn set_node(&mut self, node: Node, exists: bool) {
        let state = self.push_state();
        let node = update_table(&mut state.nodes, node.name.clone(), Node { version: state.version, ..node }, exists);
        state.change = Some((Object::Node(node), exists));
    }

    pub(crate) fn set_declaration(&mut self, declaration: Declaration, exists: bool) {
        let state = self.push_state();
        let (id, declaration) = (declaration.id.clone(), Declaration { version: state.version, ..declaration });
        state.change =
            Some((Object::Declaration(update_table(&mut state.declarations, id, declaration, exists)), exists));
    }

    pub(crate) fn set_pod(&mut self, pod: Pod, exists: bool) {
        let state = self.push_state();
        let pod = update_table(&mut state.pods, pod.name.clone(), Pod { version: state.version, ..pod }, exists);
        state.change = Some((Object::Pod(pod), exists));
    }

    pub(crate) fn set_controller(&mut self, controller: Controller) {
        let state = self.push_state();
        let (name, controller) = (controller.name.clone(), Controller { version: state.version, ..controller });
        state.change = Some((Object::Controller(update_table(&mut state.controllers, name, controller, true)), true));
    }

    pub(crate) fn set_pdb(&mut self, pdb: Pdb) {
        let state = self.push_state();
        let pdb = Rc::new(Pdb { version: state.version, ..pdb });
        (state.pdb, state.change) = (Some(pdb.clone()), Some((Object::Pdb(pdb), true)));
    }
}

pub(crate) fn update_table<K: Ord + Clone, T>(table: &mut Table<K, T>, key: K, object: T, exists: bool) -> Rc<T> {
    let (table, object) = (Rc::make_mut(table), Rc::new(object));
    if exists {
        table.insert(key, object.clone());
    } else {
        table.remove(&key);
    }
    object
}
