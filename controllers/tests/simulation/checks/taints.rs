//! No taint is lost, wrongly removed or wrongly set.

use std::rc::Rc;

use taintsync_api::{Effect, Kind, names};

use super::{Invariant, ObservedRevisions, Violation, ensure};
use crate::{
    model::{
        annotations::ProvenanceEntry,
        apps,
        declaration::{Lift, TaintSpec},
        node::{Node, TESTED_LABEL},
        store::{Revision, State, Store},
        taint::{DRIVER, ONCE, STARTUP, Taint, TaintEdit, TaintId},
    },
    oracle::ExpectedState,
};

pub(super) struct Write<'a> {
    store: &'a Store,
    before: &'a Node,
    after: &'a Node,
    /// The desired state at each revision that can justify the write.
    desired_states: Vec<ExpectedState<'a>>,
    driver_pods_revision: Revision,
}

impl<'a> Write<'a> {
    pub(super) fn new(store: &'a Store, before: &'a Node, after: &'a Node, observed: ObservedRevisions) -> Self {
        // What was declared before the Node registered, or got its labels, justifies nothing.
        let has_same_uid_and_labels = |node: &Rc<Node>| node.uid == after.uid && node.labels == after.labels;
        let first = store
            .states_since(0)
            .iter()
            .position(|state| state.nodes.get(&after.name).is_some_and(has_same_uid_and_labels))
            .unwrap();
        let states = store.list_changes(first.max(observed.min_declaration_revision()), |state| &state.declarations);
        let desired_states = states.map(|state| ExpectedState::compute(state, before)).collect();
        Self { store, before, after, desired_states, driver_pods_revision: observed.driver_pods }
    }

    pub(super) fn check(&self, edits: &[TaintEdit]) -> Result<(), Violation> {
        for edit in edits.iter().filter(|edit| edit.taint().id.key != names::PENDING_TAINT) {
            let taint_id = edit.taint().id;
            match edit {
                TaintEdit::Remove(_) if taint_id == STARTUP => self.check_startup_taint_removal()?,
                TaintEdit::Remove(_) if taint_id == DRIVER => self.check_lift()?,
                TaintEdit::Remove(_) => self.check_removal(taint_id)?,
                TaintEdit::Add(_) if [ONCE, DRIVER].contains(&taint_id) => {
                    self.ensure(
                        !self.before.added_one_time_taints.contains(&taint_id),
                        Invariant::OneTimeTaintIsSetOnce,
                        taint_id,
                    )?;
                }
                TaintEdit::Add(_) if !self.after.is_managed_taint(taint_id) => {
                    self.ensure(false, Invariant::ForeignTaintIsKept, taint_id)?;
                }
                // It needs no consistent read, since it evicts nothing and is soon removed if it is wrong.
                TaintEdit::Add(_) if taint_id.effect != Effect::NoExecute => {}
                TaintEdit::Add(taint) | TaintEdit::ChangeValue(taint) => self.check_taint_value(taint)?,
            }
        }
        for taint_id in self.before.taints.iter().map(|taint| taint.id).filter(|id| self.after.has_taint(*id)) {
            self.check_retained_taint(taint_id)?;
        }
        Ok(())
    }

    fn ensure(&self, is_satisfied: bool, invariant: Invariant, taint_id: TaintId) -> Result<(), Violation> {
        ensure(is_satisfied, invariant, || format!("{taint_id} on Node {}", self.after.name))
    }

    fn unfrozen_states(&self) -> impl Iterator<Item = &ExpectedState<'a>> + Clone {
        self.desired_states.iter().filter(|desired| !desired.is_frozen)
    }

    fn check_removal(&self, taint_id: TaintId) -> Result<(), Violation> {
        let is_managed = self.before.is_managed_taint(taint_id);
        let is_declared_absent =
            |desired: &ExpectedState<'_>| desired.get_taint_spec(taint_id) == Some(TaintSpec::Absent);
        let is_undeclared = |desired: &&ExpectedState<'_>| {
            is_declared_absent(desired) || (is_managed && desired.get_taint_spec(taint_id).is_none())
        };
        let invariant = if is_managed { Invariant::DeclaredTaintIsKept } else { Invariant::ForeignTaintIsKept };
        self.ensure(self.desired_states.iter().any(|desired| is_undeclared(&desired)), invariant, taint_id)?;
        let mut desired_states = self.unfrozen_states().filter(is_undeclared).peekable();
        self.ensure(desired_states.peek().is_some(), Invariant::FrozenNodeKeepsItsTaints, taint_id)?;
        // A taint is no orphan if a stale cache added it for, or first attributed it to, a declaration that was already
        // lost.
        let lacks_attributed_taint = |state: &&State| {
            let node = state.nodes.get(&self.after.name);
            node.is_none_or(|node| !node.has_taint(taint_id) || !node.annotations.contains_key(names::DECLARED_BY))
        };
        let state_before_taint = self.store.states_since(0).iter().rfind(lacks_attributed_taint);
        let was_lost =
            |name: &str| state_before_taint.is_some_and(|state| state.lost.keys().any(|id| id.to_string() == name));
        let is_intended = |desired: &ExpectedState<'_>| {
            self.before
                .list_declarers(taint_id)
                .all(|source| !self.is_in_git(desired, &source, taint_id) || was_lost(source.name))
        };
        self.ensure(
            desired_states.any(|desired| is_declared_absent(desired) || is_intended(desired)),
            Invariant::OrphanIsKept,
            taint_id,
        )
    }

    /// If a MachineDeployment last selected the Machine directly, the engine cannot know that a lost MachineSet links
    /// them too.
    fn is_in_git(&self, desired: &ExpectedState<'_>, source: &ProvenanceEntry<'_>, taint_id: TaintId) -> bool {
        let was_direct = |state| {
            let selecting = ExpectedState::compute(state, self.after).selecting;
            selecting.iter().any(|each| each.id.kind == Kind::MachineDeployment && each.id.to_string() == source.name)
                && selecting.iter().all(|each| each.id.kind != Kind::MachineSet)
        };
        let is_direct = source.uid_chain.split('.').count() == 3 && self.store.states_since(0).iter().any(was_direct);
        desired.is_in_git(source.name, taint_id, self.after, !is_direct)
    }

    /// A remaining taint is adopted only if it is declared, and an orphan keeps its `declared-by` entry.
    fn check_retained_taint(&self, taint_id: TaintId) -> Result<(), Violation> {
        let is_declared = self
            .desired_states
            .iter()
            .any(|desired| desired.selecting.iter().any(|each| each.declares_always(taint_id)));
        match [self.before, self.after].map(|node| node.is_managed_taint(taint_id)) {
            [false, true] => self.ensure(is_declared, Invariant::ForeignTaintIsKept, taint_id),
            [true, false] => self.ensure(false, Invariant::ManagedTaintStaysListed, taint_id),
            [true, true] if !is_declared => {
                let mut dropped_entries = self
                    .before
                    .list_declarers(taint_id)
                    .filter(|old| self.after.list_declarers(taint_id).all(|new| new.name != old.name));
                let is_intended =
                    |source| self.desired_states.iter().any(|desired| !self.is_in_git(desired, &source, taint_id));
                self.ensure(dropped_entries.all(is_intended), Invariant::OrphanIsKept, taint_id)
            }
            _ => Ok(()),
        }
    }

    fn check_taint_value(&self, taint: &Taint) -> Result<(), Violation> {
        // Like an added taint, a Machine's new value needs no consistent read unless it is NoExecute.
        let from_machine = self.after.list_declarers(taint.id).any(|source| source.name.starts_with("Machine/"));
        if from_machine && taint.id.effect != Effect::NoExecute {
            return Ok(());
        }
        let is_declared = |desired: &ExpectedState<'_>| matches!(desired.get_taint_spec(taint.id), Some(TaintSpec::Always(value)) if value == taint.value);
        self.ensure(self.desired_states.iter().any(is_declared), Invariant::DisruptiveTaintIsDeclared, taint.id)?;
        self.ensure(self.unfrozen_states().any(is_declared), Invariant::FrozenNodeKeepsItsTaints, taint.id)
    }

    fn check_startup_taint_removal(&self) -> Result<(), Violation> {
        let is_complete = |desired: &ExpectedState<'_>| {
            desired.taint_specs.iter().all(|(&taint_id, taint_spec)| {
                match (taint_spec, self.after.find_taint(taint_id)) {
                    (TaintSpec::Always(value), taint) => taint.is_some_and(|taint| taint.value == *value),
                    (TaintSpec::Once, None) => {
                        self.before.added_one_time_taints.contains(&taint_id) || self.was_lifted_immediately(taint_id)
                    }
                    (TaintSpec::Once, Some(_)) | (TaintSpec::Absent, _) => true,
                }
            })
        };
        let is_valid = self.unfrozen_states().any(|desired| !desired.selecting.is_empty() && is_complete(desired));
        self.ensure(is_valid, Invariant::StartupTaintIsRemovedLast, STARTUP)
    }

    /// A taint whose `lift` condition is true from the start is only recorded, never added.
    fn was_lifted_immediately(&self, taint_id: TaintId) -> bool {
        taint_id == DRIVER && self.after.lists_taint_id(names::SET_ONCE, taint_id)
    }

    /// The driver must be Ready in a state that is no older than the engine's watch of its Pods.
    fn check_lift(&self) -> Result<(), Violation> {
        let is_satisfied = |lift| {
            let mut states = self.store.list_changes(self.driver_pods_revision, |state| &state.pods);
            states.any(|state| is_lift_satisfied(state, self.after, lift))
        };
        let is_valid =
            self.unfrozen_states().any(|desired| desired.lifts().next().is_some() && desired.lifts().all(is_satisfied));
        self.ensure(is_valid, Invariant::LiftConditionIsMet, DRIVER)
    }
}

pub(super) fn is_lift_satisfied(state: &State, node: &Node, lift: Lift) -> bool {
    // A Pod that has been Ready since before the Node registered says nothing about the new machine.
    let has_ready_driver = state
        .list_pods_on(&node.name)
        .any(|pod| pod.app == apps::DRIVER && pod.is_ready() && pod.ready_transition_at >= node.created_at);
    let has_label = node.labels.contains_key(TESTED_LABEL);
    match lift {
        Lift::Label => has_label,
        Lift::DaemonSet => has_ready_driver,
        Lift::LabelAndDaemonSet => has_label && has_ready_driver,
    }
}
