//! Reads a Node's `declared-by` annotation to detect orphans, and builds the new one.

use std::borrow::Cow;

use taintsync_api::Kind;

use super::{
    context::{AnnotationTrust, ReconcileContext, ReconcilePass},
    node_phase::NodePhase,
};
use crate::{
    index::{DesiredState, DesiredTaint},
    model::{
        Declaration, FreezeCause, NodeView, Orphan, Provenance, ProvenanceEntry, ScopeUids, Taint, TaintId,
        taint_id_list,
    },
};

pub(super) struct ProvenanceBuilder<'a> {
    node: &'a NodeView,
    desired: &'a DesiredState<'a>,
    context: &'a ReconcileContext<'a>,
    /// `None` if the annotation is missing or malformed.
    previous: Option<Provenance<'a>>,
    /// For each of `desired.declarations`, the managed taints that it declares.
    declared: Vec<Vec<TaintId<'a>>>,
    /// The entries of managed taints that stay although nothing declares them.
    carried_over: Vec<ProvenanceEntry<'a>>,
    /// Declarations that are not recorded yet, so that a later write still sets their one-time taints.
    postponed: Vec<&'a Declaration>,
    pub(super) overwritable_taints: Vec<TaintId<'a>>,
}

impl<'a> ProvenanceBuilder<'a> {
    pub(super) fn new(node: &'a NodeView, desired: &'a DesiredState<'a>, context: &'a ReconcileContext<'a>) -> Self {
        let names = context.rules.conventions.names;
        let previous = context.scope_uids.and_then(|_| Provenance::from_node(&node.managed, names));
        let declared = vec![Vec::new(); desired.declarations.len()];
        let (carried_over, postponed, overwritable_taints) = <_>::default();
        Self { node, desired, context, previous, declared, carried_over, postponed, overwritable_taints }
    }

    pub(super) fn previous(&self) -> Option<&Provenance<'a>> {
        self.previous.as_ref()
    }

    /// Returns true if `taint_id` is recorded as overriding an `absentTaints` entry.
    pub(super) fn was_overriding(&self, taint_id: TaintId<'_>) -> bool {
        self.previous().is_some_and(|previous| previous.overriding_taints.contains(&taint_id))
    }

    /// Returns true if a declaration of `desired` is missing from the previous annotation.
    pub(super) fn has_new_declarer(&self, desired: DesiredTaint<'a>) -> bool {
        let Some(previous) = self.previous() else { return false };
        self.desired.declarers(desired).any(|declaration| !previous.has_entry(&declaration.id.to_string()))
    }

    /// Returns true if `taint_id` is recorded for `declaration`, or for no declaration.
    pub(super) fn may_have_declared(&self, declaration: &Declaration, taint_id: TaintId<'a>) -> bool {
        let entries = self.find_previous_entries(taint_id);
        entries.is_empty() || entries.iter().any(|entry| entry.name == declaration.id.to_string())
    }

    pub(super) fn postpone_declarers(&mut self, desired: DesiredTaint<'a>) {
        self.postponed.extend(self.desired.declarers(desired));
    }

    /// Records each declaration of the taint ID of `desired`, whatever its value.
    pub(super) fn record_declarers(&mut self, desired: DesiredTaint<'a>) {
        for (declaration, taint_ids) in self.desired.declarations.iter().zip(&mut self.declared) {
            if desired.is_declared_by(declaration) || (!declaration.is_frozen() && declaration.declares(desired.id())) {
                taint_ids.push(desired.id());
            }
        }
    }

    /// Keeps the previous entries of `taint_id`.
    pub(super) fn carry_over(&mut self, taint_id: TaintId<'a>) {
        let entries = self.find_previous_entries(taint_id).into_iter().map(|entry| entry.with_only(taint_id));
        self.carried_over.extend(entries.collect::<Vec<_>>());
        // Format version 1 had no `declared-by`, so a frozen declaration may never have been recorded.
        for (declaration, taint_ids) in self.desired.declarations.iter().zip(&mut self.declared) {
            if self.previous.is_none() && declaration.is_frozen() && declaration.declares(taint_id) {
                taint_ids.push(taint_id);
            }
        }
    }

    /// If the undeclared managed `taint` is an orphan, keeps its entries and returns it.
    pub(super) fn keep_if_orphaned(&mut self, taint: &'a Taint) -> Option<Orphan> {
        self.keep_orphan(taint, self.find_orphaned_entries(taint.id()))
    }

    /// As [`Self::keep_if_orphaned`], if the deleted declaration had priority over the source of `desired`. After a
    /// reinstall that source may be recreated first, and its value could delete Pods.
    pub(super) fn keep_if_higher_priority(&mut self, taint: &'a Taint, desired: DesiredTaint<'a>) -> Option<Orphan> {
        let source = &desired.source.id;
        let was_source_overridden = self.previous()?.has_entry(&source.to_string());
        let mut entries = self.find_orphaned_entries(taint.id());
        entries.retain(|entry| {
            let is_recreated = self.desired.declarations.iter().any(|each| each.id.to_string() == entry.name);
            let had_priority = |kind| kind < source.kind || (kind == source.kind && was_source_overridden);
            !is_recreated && source.parse_role_of(&entry.name).is_some_and(had_priority)
        });
        self.keep_orphan(taint, entries)
    }

    fn keep_orphan(&mut self, taint: &Taint, entries: Vec<ProvenanceEntry<'a>>) -> Option<Orphan> {
        if entries.is_empty() {
            return None;
        }
        let names = entries.iter().map(|entry| entry.name.to_string());
        let declared_by = names.filter(|name| name != ProvenanceEntry::UNKNOWN).collect();
        self.carried_over.extend(entries);
        Some(Orphan { node: self.node.name.clone(), taint: taint.clone(), declared_by })
    }

    /// Returns the declarations of `taint_id` that were deleted with their namespace or CRD, or moved, and have not
    /// been recreated without the taint. A malformed or untrusted annotation gives one unknown declaration.
    fn find_orphaned_entries(&self, taint_id: TaintId<'a>) -> Vec<ProvenanceEntry<'a>> {
        let ReconcileContext { rules, scope_uids: Some(scope_uids), trust, is_move_in_progress, .. } = *self.context
        else {
            return Vec::new();
        };
        let is_malformed =
            self.previous.is_none() && self.node.managed.annotation(rules.conventions.names.declared_by).is_some();
        let may_be_forged = match trust {
            AnnotationTrust::Trusted => false,
            AnnotationTrust::OnlyObserved(observed) => observed.iter().all(|taint| taint.id() != taint_id),
        };
        let has_frozen_declarer =
            self.desired.declarations.iter().any(|each| each.is_frozen() && each.declares(taint_id));
        if (is_malformed || may_be_forged) && taint_id != TaintId::OUTDATED_REVISION && !has_frozen_declarer {
            return vec![ProvenanceEntry::for_orphan(ProvenanceEntry::UNKNOWN.into(), taint_id)];
        }
        let entries = self.find_previous_entries(taint_id).into_iter();
        let orphaned = entries.filter_map(|entry| match self.find_declaration(&entry.name) {
            Some(existing) if !existing.is_frozen() && !existing.declares(taint_id) => None,
            _ if !scope_uids.contains_chain(&entry.uid_chain) => Some(entry.with_only(taint_id)),
            // A MachineDeployment that still exists also stops selecting a Node when the Machine between them moves.
            existing if is_move_in_progress && existing.is_none_or(|each| each.id.kind != Kind::MachinePool) => {
                Some(ProvenanceEntry::for_orphan(entry.name.clone(), taint_id))
            }
            _ => None,
        });
        orphaned.collect()
    }

    fn find_declaration(&self, name: &str) -> Option<&'a Declaration> {
        let mut existing = self.desired.declarations.iter().chain(&self.desired.former_declarations).copied();
        existing.find(|declaration| declaration.id.to_string() == name)
    }

    fn find_previous_entries(&self, taint_id: TaintId<'a>) -> Vec<&ProvenanceEntry<'a>> {
        self.previous.iter().flat_map(|previous| previous.entries_declaring(taint_id)).collect()
    }

    /// Returns the new annotation, or `None` to remove it. A freeze or a provisional pass drops no previous entry.
    pub(super) fn build(
        self,
        scope_uids: &ScopeUids,
        managed_taints: &str,
        phase: NodePhase,
        freeze: Option<&FreezeCause>,
    ) -> Option<String> {
        let Self { desired, context, .. } = self;
        let managed: Vec<_> = taint_id_list::parse(managed_taints).collect();
        let is_provisional = context.pass == ReconcilePass::Provisional;
        let is_partial = is_provisional || freeze.is_some();
        let is_overriding = |&taint_id: &TaintId<'_>| {
            let is_declared = || desired.taint(taint_id).is_some();
            (desired.declarations.iter().any(|each| each.declares_absent(taint_id)) && is_declared())
                || (self.was_overriding(taint_id) && (is_partial || !is_declared()))
        };
        let was_joining = phase == NodePhase::New || self.previous().is_some_and(|previous| previous.is_joining);
        // An annotation without entries distinguishes a late declaration from one that format version 1 did not record.
        // It is kept afterwards too, because removing it would cost a write.
        let keeps_empty = self.previous().is_some_and(|old| phase != NodePhase::Initialized || *old == <_>::default());
        let mut new = Provenance {
            entries: Vec::new(),
            is_joining: is_provisional || (is_partial && was_joining),
            overriding_taints: managed.iter().copied().filter(is_overriding).collect(),
            overwritable_taints: self.overwritable_taints,
        };
        if is_partial || (context.is_move_in_progress && desired.declarations.is_empty()) {
            for mut entry in self.previous.into_iter().flat_map(|previous| previous.entries) {
                entry.taint_ids.retain(|taint_id| is_partial && managed.contains(taint_id));
                new.merge_entry(entry);
            }
        }
        for (&declaration, taint_ids) in desired.declarations.iter().zip(self.declared) {
            let is_postponed = declaration.is_frozen() || self.postponed.iter().any(|each| each.id == declaration.id);
            if taint_ids.is_empty() && is_postponed {
                continue;
            }
            let name = Cow::from(declaration.id.to_string());
            let mut uid_chain = Cow::from(scope_uids.build_chain(declaration, &desired.declarations));
            // Without a consistent read, the declaration may be from a deleted namespace, so its recorded UIDs stay.
            if let Some(recorded) = new.entries.iter_mut().find(|entry| entry.name == name) {
                recorded.extend_chain(&uid_chain);
                uid_chain.clone_from(&recorded.uid_chain);
            }
            new.merge_entry(ProvenanceEntry { name, uid_chain, taint_ids });
        }
        self.carried_over.into_iter().for_each(|entry| new.merge_entry(entry));
        (new != Provenance::default() || keeps_empty).then(|| new.format(managed_taints))
    }
}
