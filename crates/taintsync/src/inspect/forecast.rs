//! Predicts what the controller would write to a Node.

use std::collections::BTreeMap;

use chrono::Utc;
use serde::Serialize;
use taintsync_api::{Effect, v1beta2::Strategy};
use taintsync_core::{
    Edit, Taint,
    drain::NoDrain,
    index::WorkloadReader,
    model::{Cause, Diagnostic, ManagedNodeFields, Name, NodeView, Orphan, Profile, ScopeUids},
    reconcile::{ReconcileContext, attribute_edit, decide},
};

use super::cluster::Cluster;

pub(crate) type NodeForecasts = BTreeMap<Name, NodeForecast>;

pub(crate) fn forecast_nodes(cluster: &Cluster, reader: &dyn WorkloadReader) -> NodeForecasts {
    cluster.index.nodes().map(|node| (node.name.clone(), NodeForecast::new(cluster, node, reader))).collect()
}

/// The state of one Node after any rollout has finished.
#[derive(Default)]
pub(crate) struct NodeForecast {
    /// `None` if the Node is not written.
    pub(crate) after: Option<ManagedNodeFields>,
    pub(crate) changes: Vec<TaintChange>,
    pub(crate) no_execute_taints: Vec<(Taint, Strategy)>,
    pub(crate) is_initializing: bool,
    pub(crate) diagnostics: Vec<Diagnostic>,
    /// The `AwaitingLift` diagnostics, one per taint.
    pub(crate) lifting: Vec<Diagnostic>,
    pub(crate) orphans: Vec<Orphan>,
}

#[derive(Clone, PartialEq, Serialize)]
pub(crate) struct TaintChange {
    #[serde(flatten)]
    pub(crate) edit: Edit,
    /// The declarations that cause it, as `Kind/name`.
    pub(crate) from: Vec<String>,
    /// True for a removal that may not happen, because checking for orphans is forbidden.
    #[serde(skip)]
    pub(crate) may_be_orphan: bool,
}

impl NodeForecast {
    pub(crate) fn new(cluster: &Cluster, node: &NodeView, reader: &dyn WorkloadReader) -> Self {
        let Cluster { index, rules, freeze: None, scope_uids, .. } = cluster else { return Self::default() };
        let desired = index.compute_desired_state(node);
        let decide_with = |scope_uids| {
            let context = ReconcileContext { scope_uids, ..ReconcileContext::new(rules, Utc::now()) };
            decide(node, &desired, &context, reader, &mut NoDrain)
        };
        let decision = decide_with(scope_uids.as_ref());
        let after = decision.update.as_ref();
        let edits = after.map_or_default(|after| Edit::between(&node.managed.taints, &after.taints));
        // Without UIDs, every taint that can be an orphan counts as one.
        let unknown = ScopeUids::default();
        let needs_orphan_check =
            scope_uids.is_none() && rules.conventions.profile != Profile::ClusterApi && !edits.is_empty();
        let possible_orphans = if needs_orphan_check { decide_with(Some(&unknown)).orphans } else { Vec::new() };
        let change = |edit: Edit| TaintChange {
            from: attribute_edit(&edit, node, &desired, rules),
            may_be_orphan: possible_orphans.iter().any(|orphan| orphan.taint.id() == edit.taint().id()),
            edit,
        };
        let with_strategy = |taint: &Taint| {
            let paced = desired.paced_taints.iter().find(|paced| taint.id() == paced.desired.taint.into());
            (taint.clone(), paced.map_or(Strategy::Immediate, |paced| paced.rollout.strategy))
        };
        let no_execute_taints = edits.iter().filter_map(Edit::sets).filter(|taint| taint.effect == Effect::NoExecute);
        let awaits_lift = |diagnostic: &&Diagnostic| matches!(diagnostic.cause, Cause::AwaitingLift { .. });
        let mut lifting: Vec<_> = decision.diagnostics.iter().filter(awaits_lift).cloned().collect();
        lifting.dedup_by(|one, other| one.taint == other.taint);
        Self {
            no_execute_taints: no_execute_taints.map(with_strategy).collect(),
            changes: edits.into_iter().map(change).collect(),
            lifting,
            is_initializing: decision.is_initializing(),
            after: decision.update,
            diagnostics: decision.diagnostics,
            orphans: decision.orphans,
        }
    }

    pub(crate) fn has_edit(&self, change: &TaintChange) -> bool {
        self.changes.iter().any(|own| own.edit == change.edit)
    }

    pub(crate) fn get_final_taints<'a>(&'a self, node: &'a NodeView) -> &'a [Taint] {
        &self.after.as_ref().unwrap_or(&node.managed).taints
    }
}

impl TaintChange {
    pub(crate) fn describe_possible_orphan(&self, node: &str) -> String {
        let taint = self.edit.taint();
        format!(
            "Taint {taint} will be removed from Node {node} unless it is orphaned. Checking requires `get` on \
             namespaces and customresourcedefinitions"
        )
    }
}
