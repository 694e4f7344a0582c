//! The working state of one decision, which the steps in `always`, `one_time`, `outdated` and `removals` edit.

use foldhash::{HashMap, HashSet};
use taintsync_api::Effect;

use super::{
    context::{Decision, ReconcileContext, ReconcilePass},
    node_phase::NodePhase,
    ownership::OtherManagers,
    provenance::ProvenanceBuilder,
};
use crate::{
    drain::DrainFields,
    index::{DesiredState, DesiredTaint, PacedTaint, WorkloadReader},
    model::{Cause, FreezeCause, ManagedNodeFields, NodeView, Profile, Taint, TaintId, taint_id_list},
};

pub(super) struct TaintDiff<'a> {
    pub(super) node: &'a NodeView,
    pub(super) desired: &'a DesiredState<'a>,
    pub(super) context: &'a ReconcileContext<'a>,
    pub(super) phase: NodePhase,
    pub(super) freeze: Option<&'a FreezeCause>,
    pub(super) reader: &'a dyn WorkloadReader,
    pub(super) other_managers: OtherManagers<'a>,

    /// The entries of the old managed-taints annotation that no step has processed yet.
    pub(super) previously_managed: HashSet<TaintId<'a>>,
    /// The entries of the new managed-taints annotation.
    pub(super) managed: Vec<TaintId<'a>>,
    /// The entries to add to the set-once annotation.
    pub(super) set_once: Vec<TaintId<'a>>,
    /// The paced taints that this write does not set.
    pub(super) awaiting_drain: Vec<&'a PacedTaint<'a>>,
    /// Whether an `Always` taint cannot be set for a reason other than a drain.
    pub(super) has_rejected_taint: bool,
    pub(super) provenance: ProvenanceBuilder<'a>,
    pub(super) decision: Decision,

    /// The index of each taint in the Node's `spec.taints`, and so in `taints`.
    indexes: HashMap<TaintId<'a>, usize>,
    taints: Vec<Taint>,
    removed: Vec<Taint>,
}

impl<'a> TaintDiff<'a> {
    pub(super) fn new(
        node: &'a NodeView,
        desired: &'a DesiredState<'a>,
        context: &'a ReconcileContext<'a>,
        phase: NodePhase,
        freeze: Option<&'a FreezeCause>,
        provenance: ProvenanceBuilder<'a>,
        reader: &'a dyn WorkloadReader,
    ) -> Self {
        Self {
            node,
            desired,
            context,
            phase,
            freeze,
            reader,
            other_managers: OtherManagers::new(node, context.rules),
            previously_managed: node.managed.taint_ids_in(context.rules.conventions.names.managed_taints).collect(),
            managed: Vec::with_capacity(desired.taints.len()),
            set_once: Vec::new(),
            awaiting_drain: Vec::new(),
            has_rejected_taint: false,
            provenance,
            decision: Decision::default(),
            indexes: node.managed.taints.iter().map(Taint::id).zip(0..).collect(),
            taints: node.managed.taints.clone(),
            removed: Vec::new(),
        }
    }

    /// The taint that the Node has before this write.
    pub(super) fn current_taint(&self, taint_id: TaintId<'_>) -> Option<&'a Taint> {
        self.indexes.get(&taint_id).map(|&index| &self.node.managed.taints[index])
    }

    /// The Node's taints after the steps so far.
    pub(super) fn resulting_taints(&self) -> impl Iterator<Item = &Taint> {
        self.taints.iter().filter(|taint| !self.removed.contains(taint))
    }

    pub(super) fn set_taint(&mut self, taint: Taint) {
        match self.indexes.get(&taint.id()).copied() {
            Some(index) => self.taints[index] = taint,
            None => self.taints.push(taint),
        }
    }

    pub(super) fn remove_taint(&mut self, taint: &Taint) {
        self.removed.push(taint.clone());
    }

    /// Keeps an undeclared taint in the managed-taints annotation, with its provenance, so a later write removes it.
    pub(super) fn keep_managed(&mut self, taint_id: TaintId<'a>) {
        self.provenance.carry_over(taint_id);
        self.managed.push(taint_id);
    }

    /// Reports `cause` on each declaration of `desired`.
    pub(super) fn report(&mut self, desired: DesiredTaint<'a>, cause: &Cause) {
        self.decision.diagnostics.extend(self.desired.diagnose(desired, cause));
    }

    /// Returns false if a freeze or a provisional pass leaves work for a later write.
    pub(super) fn is_complete(&self) -> bool {
        self.freeze.is_none() && self.context.pass == ReconcilePass::Full
    }

    pub(super) fn freeze_cause(&self) -> Option<Cause> {
        self.freeze.map(|freeze| Cause::NodeFrozen(self.node.name.clone(), freeze.clone()))
    }

    /// Returns the freeze if it forbids setting `desired`. A frozen Node has no value changed, and gets a NoExecute
    /// taint only if its own Machine declares it with the strategy `Immediate`.
    pub(super) fn find_blocking_freeze(&self, desired: DesiredTaint<'a>) -> Option<Cause> {
        let is_from_group = desired.source.drain.as_ref().is_some_and(|drain| drain.group.is_some());
        let may_delete_pods = desired.taint.effect == Effect::NoExecute
            && (is_from_group || self.desired.paced_taint(desired.id()).is_some());
        if may_delete_pods || self.current_taint(desired.id()).is_some() { self.freeze_cause() } else { None }
    }

    /// Builds the new taints and annotations. With `drain_fields` of `None`, the Node's drain state is not changed.
    pub(super) fn into_decision(self, drain_fields: Option<&DrainFields>) -> Decision {
        let is_complete = self.is_complete();
        let Self { node, desired, context, mut taints, .. } = self;
        let (conventions, names) = (&context.rules.conventions, context.rules.conventions.names);
        taints.retain(|taint| !self.removed.contains(taint));
        let mut update = ManagedNodeFields {
            taints,
            annotations: node.managed.annotations.clone(),
            is_cordoned: node.managed.is_cordoned,
        };
        if let Some(drain_fields) = drain_fields {
            drain_fields.apply_to(&mut update, names);
        }

        let managed_taints = taint_id_list::format(self.managed);
        if let Some(scope_uids) = context.scope_uids {
            let declared_by = self.provenance.build(scope_uids, &managed_taints, self.phase, self.freeze);
            update.set_annotation(names.declared_by, declared_by);
        }
        if conventions.profile != Profile::ClusterApi && !self.set_once.is_empty() {
            let set_once = taint_id_list::format(node.managed.taint_ids_in(names.set_once).chain(self.set_once));
            update.set_annotation(names.set_once, Some(set_once));
        }
        if let Some(owner) = &context.rules.owner {
            if !desired.declarations.is_empty() {
                update.set_annotation(names.owner, Some(owner.clone()));
            } else if managed_taints.is_empty() && is_complete && !context.is_move_in_progress {
                update.set_annotation(names.owner, None);
            }
        }
        update.set_annotation(names.managed_taints, Some(managed_taints));
        Decision { update: Some(update), ..self.decision }
    }
}
