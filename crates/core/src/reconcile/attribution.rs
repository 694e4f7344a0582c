use crate::{
    index::DesiredState,
    model::{Declaration, Edit, NodeView, Provenance, Rules, TaintSource},
};

/// Returns the `Kind/name` of the declarations that cause `edit`, for logs, Events and `plan`. It is empty only for a
/// taint that predates the Node's `declared-by` annotation.
pub fn attribute_edit(edit: &Edit, node: &NodeView, desired: &DesiredState<'_>, rules: &Rules) -> Vec<String> {
    let (taint, names) = (edit.taint(), rules.conventions.names);
    let desired_taint = desired.taint(taint.id());
    let causes_edit = |declaration: &&&Declaration| {
        if taint.key == names.pending {
            let mut paced = desired.paced_taints.iter().map(|paced| paced.desired);
            paced.any(|each| each.source.id == declaration.id && !node.managed.has_declared_taint(each.taint))
        } else if rules.conventions.is_startup_taint(taint) {
            declaration.taint_source != TaintSource::Unspecified
        } else if edit.sets().is_some() {
            // The outdated-revision taint is in no declaration's list.
            desired_taint.map_or(declaration.revision.is_some(), |desired| desired.is_declared_by(declaration))
        } else {
            declaration.declares_absent(taint.id())
                || declaration.lift.iter().any(|lift| lift.names(&taint.key, taint.effect))
        }
    };
    let current: Vec<_> = desired.declarations.iter().filter(causes_edit).map(|each| each.id.to_string()).collect();
    match current.is_empty().then(|| Provenance::from_node(&node.managed, names)).flatten() {
        Some(provenance) => provenance.entries_declaring(taint.id()).map(|entry| entry.name.to_string()).collect(),
        None => current,
    }
}
