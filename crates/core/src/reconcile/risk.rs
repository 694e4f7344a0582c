//! Classifies a write by whether it would do harm if the cached declarations were stale.

use foldhash::HashSet;
use taintsync_api::{Effect, Kind};

use super::node_phase::NodePhase;
use crate::{
    index::DesiredState,
    model::{Edit, ManagedNodeFields, NodeView, Provenance, Rules, TaintId},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteRisk {
    #[default]
    Harmless,
    /// It must wait for a consistent read of the Node's declarations.
    HarmfulIfStale,
}

/// Returns true if `update` removes a taint, may delete Pods, or changes which taints or Nodes we manage.
pub(super) fn has_harmful_edit(
    node: &NodeView,
    update: &ManagedNodeFields,
    desired: &DesiredState<'_>,
    rules: &Rules,
) -> bool {
    let (current, names) = (&*node.managed, rules.conventions.names);
    let queued = TaintId { key: names.pending, effect: Effect::PreferNoSchedule };
    let is_harmful = |edit: &Edit| match edit {
        // A release must never wait. It adds a taint only if the Node had lost its `PreferNoSchedule` one.
        Edit::Add(taint) if taint.id() == queued && current.has_taint_key(names.pending) => false,
        Edit::Add(taint) => taint.effect == Effect::NoExecute || taint.key == names.pending,
        Edit::Remove(taint) => taint.key != names.pending,
        // Nothing overrides a Machine, but a declaration that we have not seen may override a group's value.
        Edit::Change { taint, .. } => {
            taint.effect == Effect::NoExecute
                || desired.taint(taint.id()).is_none_or(|desired| desired.source.id.kind != Kind::Machine)
        }
    };
    let [old_ids, new_ids] =
        [current, update].map(|each| each.taint_ids_in(names.managed_taints).collect::<HashSet<_>>());
    // An adopted taint may later be removed, so someone else's is not adopted for a deleted declaration.
    let adopts_taint = new_ids.difference(&old_ids).any(|&taint_id| current.taint(taint_id).is_some());

    Edit::between(&current.taints, &update.taints).iter().any(is_harmful)
        || (update.is_cordoned && !current.is_cordoned)
        || adopts_taint
        || !old_ids.is_subset(&new_ids)
        || (current.annotation(names.owner).is_some() && update.annotation(names.owner).is_none())
}

/// Returns true if `update` drops something from `declared-by`, or ends a declaration's chance to set one-time taints.
pub(super) fn discards_provenance_or_initialization(
    node: &NodeView,
    update: &ManagedNodeFields,
    phase: Option<NodePhase>,
    rules: &Rules,
) -> bool {
    let (current, names) = (&*node.managed, rules.conventions.names);
    if current.annotation(names.managed_taints).is_none() {
        return true;
    }
    if current.annotation(names.declared_by) == update.annotation(names.declared_by) {
        return false;
    }
    let (Some(old), Some(new)) = (Provenance::from_node(current, names), Provenance::from_node(update, names)) else {
        return current.annotation(names.declared_by).is_some();
    };
    let keeps_entries = old.entries.iter().all(|old| new.entries.iter().any(|new| new.is_superset_of(old)));
    let adds_entry = new.entries.iter().any(|new| !old.has_entry(&new.name));
    !keeps_entries || old.is_joining != new.is_joining || (adds_entry && phase != Some(NodePhase::Initialized))
}
