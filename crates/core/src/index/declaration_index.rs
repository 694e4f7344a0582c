//! One cluster's declarations, and the MachineDeployment, MachineSet and Machine hierarchy among them.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use taintsync_api::{Kind, MachineTaint};

use crate::{
    model::{
        Declaration, FreezeCause, NodeTarget, ObjectRef, Origin,
        inherit::{self, Inherited},
    },
    support::MultiMap,
};

#[derive(Clone, Debug, Default)]
pub struct DeclarationIndex {
    by_id: HashMap<ObjectRef, Arc<Declaration>>,
    by_kind: MultiMap<Kind, ObjectRef>,
    /// Every kind that has been inserted, to parse a `Kind/name`.
    known_kinds: BTreeSet<(Origin, Kind)>,
    with_unknown_target: BTreeSet<ObjectRef>,
}

impl DeclarationIndex {
    /// Replaces the declaration `id`. `None` removes it.
    pub(super) fn replace(&mut self, id: &ObjectRef, new: Option<Arc<Declaration>>) {
        self.with_unknown_target.remove(id);
        let Some(new) = new else {
            self.by_kind.remove(&id.kind, id);
            self.by_id.remove(id);
            return;
        };
        self.with_unknown_target.extend((new.target == NodeTarget::Unknown).then(|| id.clone()));
        self.known_kinds.insert((id.origin, id.kind));
        self.by_kind.insert(id.kind, id.clone());
        self.by_id.insert(id.clone(), new);
    }

    pub(super) fn get_shared(&self, id: &ObjectRef) -> Option<Arc<Declaration>> {
        self.by_id.get(id).cloned()
    }

    pub fn get(&self, id: &ObjectRef) -> Option<&Declaration> {
        self.by_id.get(id).map(|declaration| &**declaration)
    }

    /// Looks up a `Kind/name`, as stored in `declared-by`.
    pub fn find_by_name(&self, qualified_name: &str) -> Option<&Declaration> {
        let (kind_name, name) = qualified_name.split_once('/')?;
        let &(origin, kind) =
            self.known_kinds.iter().find(|(origin, kind)| origin.qualified_kind(*kind) == kind_name)?;
        self.get(&ObjectRef { kind, origin, name: name.into() })
    }

    /// All declarations, in arbitrary order.
    pub fn iter(&self) -> impl Iterator<Item = &Declaration> {
        self.by_id.values().map(|declaration| &**declaration)
    }

    pub(super) fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Declaration> {
        self.by_kind.get(&kind).filter_map(|id| self.get(id))
    }

    /// All declarations except the Machines.
    pub fn groups(&self) -> impl Iterator<Item = &ObjectRef> {
        Kind::ALL.iter().filter(|kind| **kind != Kind::Machine).flat_map(|kind| self.by_kind.get(kind))
    }

    /// A declaration with an unknown target may select any Node, so it freezes all of them.
    pub(super) fn find_unknown_target(&self) -> Option<&FreezeCause> {
        self.with_unknown_target.iter().find_map(|id| self.by_id[id].freeze_cause())
    }

    /// The MachineSets and Machines that `group` owns or selects.
    pub fn children<'a>(&'a self, group: &'a Declaration) -> impl Iterator<Item = &'a Declaration> {
        let is_parent = matches!(group.id.kind, Kind::MachineSet | Kind::MachineDeployment);
        let kinds = Kind::ALL.into_iter().filter(move |kind| is_parent && *kind < group.id.kind);
        kinds.flat_map(|kind| self.of_kind(kind)).filter(|member| group.has_member(member))
    }

    /// The groups of `kind` that own or select `child`.
    pub(super) fn find_parents(&self, child: &Declaration, kind: Kind) -> Vec<&Declaration> {
        match &child.owner {
            Some(owner) if owner.kind == kind => self.get(owner).into_iter().collect(),
            Some(_) => Vec::new(),
            None => self.of_kind(kind).filter(|group| group.has_member(child)).collect(),
        }
    }

    /// Returns the MachineDeployment of a MachineSet, or a MachineDeployment itself.
    pub(super) fn find_deployment<'a>(&'a self, group: &'a Declaration) -> Option<&'a Declaration> {
        match group.id.kind {
            Kind::Machine | Kind::MachinePool => None,
            Kind::MachineDeployment => Some(group),
            Kind::MachineSet => self.find_parents(group, Kind::MachineDeployment).pop(),
        }
    }

    /// Returns whether `machine` is of an older revision than its group, or `None` if an owner or revision is missing.
    pub(super) fn is_outdated(&self, machine: &Declaration) -> Option<bool> {
        let find_parent = |child, kind| self.find_parents(child, kind).pop();
        // Only an embedder's machines have a revision of their own.
        if machine.revision.is_some() {
            let groups = [Kind::MachineSet, Kind::MachineDeployment].map(|kind| find_parent(machine, kind));
            if groups.iter().flatten().any(|group| group.revision > machine.revision) {
                return Some(true);
            }
        }
        let Some(set) = find_parent(machine, Kind::MachineSet) else { return machine.owner.is_none().then_some(false) };
        let Some(deployment) = find_parent(set, Kind::MachineDeployment) else {
            return set.owner.is_none().then_some(false);
        };
        Some(set.revision? < deployment.revision?)
    }

    /// Returns the list that `child` should have, if its owner's template is copied into it.
    pub fn compute_inherited_taints(&self, child: &Declaration) -> Option<Inherited> {
        let (owner, copied_ids) = self.find_template_owner(child)?;
        let template: Vec<_> = self.resolve_taints(owner).into_iter().cloned().collect();
        Some(inherit::overwrite(&template, &child.taints, copied_ids))
    }

    /// Returns the taints that `child` has once its owner's template is copied. Nodes do not wait for that write.
    pub(super) fn resolve_taints<'a>(&'a self, child: &'a Declaration) -> Vec<&'a MachineTaint> {
        match self.find_template_owner(child) {
            Some((owner, copied_ids)) => inherit::merge(&self.resolve_taints(owner), &child.taints, copied_ids),
            None => child.taints.iter().collect(),
        }
    }

    fn find_template_owner<'a>(&'a self, child: &'a Declaration) -> Option<(&'a Declaration, &'a str)> {
        let owner = self.get(child.owner.as_ref()?)?;
        (!owner.is_frozen() && !child.is_frozen()).then_some((owner, child.copied_taint_ids()?))
    }
}
