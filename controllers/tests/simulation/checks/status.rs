//! No generation is reported as `Applied` early.

use super::{Invariant, ObservedRevisions, Violation, ensure};
use crate::{
    model::{
        declaration::{Declaration, TaintSpec},
        node::Node,
        store::{State, Store},
        taint::ALWAYS,
    },
    oracle::{self, ExpectedState},
};

/// Each Node that `declaration` has selected since its edit must have had its taints, and each Node must have lost the
/// taints that it dropped. Another writer may have reverted that since, unobserved.
pub(crate) fn check_applied_not_early(
    store: &Store,
    declaration: &Declaration,
    observed: ObservedRevisions,
) -> Result<(), Violation> {
    // A watch that stalled during an etcd restore looks idle, and resourceVersions are reused. No controller that
    // relies on them can know the restored state.
    if observed.min_revision() < store.restored_at() {
        return Ok(());
    }
    let id = &declaration.id;
    let is_this_generation = |state: &State| {
        state
            .declarations
            .get(id)
            .is_some_and(|each| (each.uid, each.generation) == (declaration.uid, declaration.generation))
    };
    let edit_revision = store.states_since(0).iter().rposition(|state| !is_this_generation(state)).unwrap() + 1;
    let start_revision = edit_revision.min(observed.min_revision());
    let name = id.to_string();
    for current in store.current().nodes.values() {
        let versions = |start_revision| {
            store
                .states_since(start_revision)
                .iter()
                .map(|state| (state, state.nodes.get(&current.name).map(|node| &**node)))
        };
        let existing = || versions(start_revision).filter_map(|(state, node)| Some((state, node?)));
        let is_selected = |(state, node): (&State, Option<&Node>)| {
            node.is_some_and(|node| ExpectedState::compute(state, node).selecting.iter().any(|each| each.id == *id))
        };
        // Another declaration of the same taint ID can validly override this one.
        let has_conflict = |taint_id, own: Option<TaintSpec>| {
            existing().any(|(state, node)| {
                let mut others =
                    ExpectedState::compute(state, node).selecting.into_iter().filter(|each| each.id != *id);
                others.any(|other| {
                    other.spec.taint_specs.get(&taint_id).is_some_and(|taint_spec| Some(*taint_spec) != own)
                })
            })
        };
        for taint_id in ALWAYS {
            let taint_spec = declaration.spec.taint_specs.get(&taint_id).copied();
            let is_in_sync = |(_, node): (&State, &Node)| match (taint_spec, node.find_taint(taint_id)) {
                (Some(TaintSpec::Always(value)), taint) => taint.is_some_and(|taint| taint.value == value),
                (Some(TaintSpec::Absent), taint) => taint.is_none(),
                _ => true,
            };
            let is_done = existing().any(is_in_sync)
                || !versions(edit_revision).all(is_selected)
                || has_conflict(taint_id, taint_spec);
            ensure(is_done, Invariant::AppliedIsNotEarly, || {
                format!("{id} has not applied {taint_id} on Node {}", current.name)
            })?;

            let is_removed = |(state, node): (&State, Option<&Node>)| {
                let is_remaining = |node: &Node| {
                    node.has_taint(taint_id) && node.list_declarers(taint_id).any(|source| source.name == name)
                };
                node.is_none_or(|node| !is_remaining(node) || oracle::is_orphan(state, node, taint_id))
            };
            let is_kept = || declaration.declares_always(taint_id) && versions(start_revision).any(is_selected);
            let is_done = versions(start_revision).any(is_removed)
                || is_kept()
                || has_conflict(taint_id, Some(TaintSpec::Absent));
            ensure(is_done, Invariant::AppliedIsNotEarly, || {
                format!("{id} has left {taint_id} on Node {}", current.name)
            })?;
        }
    }
    Ok(())
}
