use std::collections::BTreeSet;

use taintsync_core::{
    index::ClusterIndex,
    model::{Edit, NodeView, Rules},
    reconcile::attribute_edit,
};
use tracing::info;

use super::{
    context::Context,
    event::Event,
    protocol::{Command, Metric},
};

/// The log line, Event and metrics for a write to a Node. It is built before the write, which removes the provenance.
#[derive(Default)]
pub(super) struct WriteSummary {
    changes: String,
    declarations: String,
    removal_count: usize,
}

impl WriteSummary {
    pub(super) fn new(edits: &[Edit], node: &NodeView, index: &ClusterIndex, rules: &Rules) -> Self {
        let desired = index.compute_desired_state(node);
        let mut declarations: BTreeSet<_> =
            edits.iter().flat_map(|edit| attribute_edit(edit, node, &desired, rules)).collect();
        if declarations.is_empty() {
            declarations.extend(index.selecting_declarations(&node.name).iter().map(ToString::to_string));
            declarations.extend(index.former_declarations(&node.name).iter().cloned());
        }
        let names = rules.conventions.names();
        let is_removal =
            |edit: &&Edit| edit.sets().is_none() && ![names.pending, names.startup].contains(&&*edit.taint().key);
        Self {
            changes: edits.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
            declarations: Vec::from_iter(declarations).join(", "),
            removal_count: edits.iter().filter(is_removal).count(),
        }
    }

    pub(super) fn emit(self, node: &NodeView, cx: &mut Context) {
        let Self { changes, declarations, removal_count } = self;
        if changes.is_empty() {
            return info!(node = &*node.name, declarations, "annotations updated");
        }
        info!(node = &*node.name, changes, declarations, "taints changed");
        // The declarations come first, since a long message is truncated.
        let cause = if declarations.is_empty() { "no longer declared" } else { &declarations };
        cx.events.push(Event::for_node(node, "TaintsChanged", format!("{cause}: {changes}")));
        cx.commands.extend((0..removal_count).map(|_| Command::Metric(Metric::TaintRemoved)));
    }
}
