//! Compares the forecasts of one cluster without the files (the baseline) and with them.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use taintsync_api::v1beta2::{Reason, Strategy};
use taintsync_core::{
    Problem, Taint, drain,
    index::WorkloadReader,
    model::{Name, NodeView, ObjectRef, PodRole},
    status::compute_status,
};

use super::{
    forecast::{ClusterForecast, is_open},
    lifts::{LiftPlan, plan_lifts},
    workloads::{ComparedEviction, PdbPlan, PodPlan, WorkloadPlan, find_limiting_pdbs, plan_workloads},
};
use crate::inspect::{Cluster, Installation, NodeForecast, TaintChange};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ClusterPlan {
    pub(super) namespace: String,
    pub(super) cluster_name: Option<String>,
    pub(super) nodes: Vec<NodePlan>,
    #[serde(rename = "ledgerOnly")]
    pub(super) annotations_only: Vec<Name>,
    pub(super) called_off: Vec<CanceledChange>,
    pub(super) workloads: Vec<WorkloadPlan>,
    #[serde(rename = "budgets")]
    pub(super) pdbs: Vec<PdbPlan>,
    pub(super) lifts: Vec<LiftPlan>,
    pub(super) notes: Vec<Note>,
    pub(super) warnings: Vec<String>,
    pub(super) total_nodes: usize,
    /// Nodes to which a Pod with no tolerations can be scheduled.
    pub(super) open_nodes_before: usize,
    pub(super) open_nodes_after: usize,
    #[serde(skip)]
    pub(super) open_nodes_baseline: usize,
}

#[derive(Serialize)]
pub(super) struct NodePlan {
    pub(super) name: Name,
    pub(super) changes: Vec<ChangePlan>,
    pub(super) paced: bool,
    pub(super) blocked: bool,
    pub(super) pods: Vec<PodPlan>,
    #[serde(rename = "toleratingPods")]
    pub(super) tolerating_pods: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ChangePlan {
    #[serde(flatten)]
    pub(super) change: TaintChange,
    /// True if the baseline has it too.
    pub(super) under_way: bool,
}

#[derive(Serialize)]
pub(super) struct CanceledChange {
    pub(super) node: Name,
    #[serde(flatten)]
    pub(super) change: TaintChange,
}

#[derive(Serialize)]
pub(super) struct Note {
    pub(super) object: String,
    reason: Reason,
    pub(super) message: String,
}

impl ClusterPlan {
    pub(super) fn new(
        before: &ClusterForecast<'_>,
        after: &ClusterForecast<'_>,
        changed: &BTreeSet<ObjectRef>,
        installation: Option<&Installation>,
        reader: &dyn WorkloadReader,
    ) -> Self {
        let baseline: HashMap<_, _> = before.evictions.iter().map(|each| (each.pod.key(), each)).collect();
        let compare = |eviction| ComparedEviction::new(eviction, &baseline);
        let comparisons: Vec<_> = after.evictions.iter().map(compare).collect();
        let by_node = comparisons.chunk_by(|one, other| one.node() == other.node());
        let by_node: HashMap<_, _> = by_node.map(|comparisons| (comparisons[0].node(), comparisons)).collect();
        let final_taints = after.list_nodes().map(|(node, forecast)| (node, forecast.get_final_taints(node)));
        let pods = after.evictions.first().and_then(|_| reader.pod_index().ok());
        let mut plan = Self {
            namespace: after.cluster.scope.namespace.clone(),
            cluster_name: after.cluster.scope.cluster_name.clone(),
            workloads: pods.map_or_default(|pods| plan_workloads(&comparisons, pods)),
            pdbs: pods.map_or_default(|pods| find_limiting_pdbs(&after.evictions, pods)),
            lifts: plan_lifts(before, after, changed, reader),
            notes: collect_notes(after, changed),
            warnings: installation.and_then(|found| found.check_schedulable(final_taints)).into_iter().collect(),
            total_nodes: after.forecasts.len(),
            open_nodes_before: after.list_nodes().filter(|(node, _)| is_open(&node.managed.taints)).count(),
            open_nodes_after: after.count_open_nodes(),
            open_nodes_baseline: before.count_open_nodes(),
            ..Self::default()
        };
        for ((node, forecast), baseline) in after.list_nodes().zip(before.forecasts.values()) {
            let comparisons = by_node.get(&node.name).copied().unwrap_or_default();
            plan.add_node(node, forecast, baseline, comparisons, reader);
        }
        plan
    }

    fn add_node(
        &mut self,
        node: &NodeView,
        forecast: &NodeForecast,
        baseline: &NodeForecast,
        comparisons: &[ComparedEviction<'_>],
        reader: &dyn WorkloadReader,
    ) {
        for change in baseline.changes.iter().filter(|change| !forecast.has_edit(change) && !change.may_be_orphan) {
            self.called_off.push(CanceledChange { node: node.name.clone(), change: change.clone() });
        }
        let mut changes = Vec::new();
        for change in &forecast.changes {
            // A taint that is declared today is no orphan, so a removal that the files cause is certain.
            match baseline.has_edit(change) {
                true if change.may_be_orphan => self.warnings.push(change.describe_possible_orphan(&node.name)),
                under_way => changes.push(ChangePlan { change: change.clone(), under_way }),
            }
        }
        if changes.is_empty() {
            self.annotations_only
                .extend((forecast.after.is_some() && forecast.changes.is_empty()).then(|| node.name.clone()));
            return;
        }
        let needs_drain = |(taint, strategy): &(Taint, Strategy)| {
            *strategy != Strategy::Immediate
                && drain::needs_drain(node, taint, forecast.is_initializing, reader) == Ok(true)
        };
        self.nodes.push(NodePlan {
            name: node.name.clone(),
            changes,
            paced: forecast.no_execute_taints.iter().any(needs_drain),
            blocked: comparisons.iter().any(|comparison| comparison.eviction.is_blocked()),
            pods: comparisons.iter().map(PodPlan::from).collect(),
            tolerating_pods: list_tolerating_pods(node, forecast, reader),
        });
    }
}

/// Returns the Pods that stay on `node` although it gets a NoExecute taint, as `namespace/name`.
fn list_tolerating_pods(node: &NodeView, forecast: &NodeForecast, reader: &dyn WorkloadReader) -> Vec<String> {
    let taints = || forecast.no_execute_taints.iter().map(|(taint, _)| taint);
    let pods = taints().next().and_then(|_| reader.list_pods_on(&node.name, None).ok()).unwrap_or_default();
    let running = pods.iter().filter(|pod| pod.is_active() && pod.role != PodRole::Static);
    running.filter(|pod| !taints().any(|taint| pod.is_deleted_by(taint))).map(ToString::to_string).collect()
}

/// Returns what the changed declarations, and those that lose a conflict, would report.
fn collect_notes(after: &ClusterForecast<'_>, changed: &BTreeSet<ObjectRef>) -> Vec<Note> {
    let ClusterForecast { cluster, forecasts, .. } = after;
    let Cluster { index, rules, freeze, .. } = cluster;
    let diagnostics = |node: &Name| forecasts.get(node).into_iter().flat_map(|forecast| &forecast.diagnostics);
    let all = forecasts.values().flat_map(|forecast| &forecast.diagnostics);
    let conflicts = all.filter(|diagnostic| diagnostic.cause.reason() == Reason::Conflict);
    let overridden = conflicts.filter_map(|conflict| conflict.declaration.as_ref());
    let note = |id: &ObjectRef| {
        let status = compute_status(index, index.declarations().get(id)?, rules, freeze.as_ref(), diagnostics);
        let Problem { reason, message, .. } = Problem::from(&status.cause);
        (!message.is_empty()).then(|| Note { object: id.to_string(), reason, message })
    };
    changed.iter().chain(overridden).collect::<BTreeSet<_>>().into_iter().filter_map(note).collect()
}
