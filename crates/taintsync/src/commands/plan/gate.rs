//! `--fail-on`. It counts only what the files cause, so that a stuck rollout does not fail its own fix.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;
use taintsync_api::reserved::{self, Usage};
use taintsync_core::Edit;

use super::{
    comparison::{ClusterPlan, NodePlan},
    workloads::{PodOutcome, WorkloadPlan},
};
use crate::output::format_count;

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Gate {
    /// Pods would be evicted or deleted
    Evictions,
    /// A Node would be blocked
    Blocked,
    /// A workload would have no Ready Pod for a while, or lose Pods that no PDB protects
    Downtime,
    /// No Node would be left for Pods with no tolerations
    NoOpenNodes,
    /// A Node would lose a taint, and get no other with the same key
    Removals,
}

/// `message` contains no user input, so it is safe in Markdown.
#[derive(Serialize)]
pub(super) struct GateFailure {
    gate: Gate,
    message: String,
}

/// Checks `clusters`, and then `resumed`: the plans with everything unpaused.
pub(super) fn check_gates(gates: &[Gate], clusters: &[ClusterPlan], resumed: &[ClusterPlan]) -> Vec<GateFailure> {
    let failure = |&gate: &Gate| {
        let fail = |clusters: &[ClusterPlan], when: &str| {
            let violation_count = clusters.iter().map(|cluster| gate.count_violations(cluster)).sum();
            (violation_count > 0)
                .then(|| GateFailure { gate, message: gate.describe_violations(violation_count) + when })
        };
        fail(clusters, "").or_else(|| fail(resumed, " once the pause ends"))
    };
    Gate::value_variants().iter().filter(|gate| gates.contains(gate)).filter_map(failure).collect()
}

impl Gate {
    fn count_violations(self, cluster: &ClusterPlan) -> usize {
        let nodes = cluster.nodes.iter();
        match self {
            Self::Evictions => {
                nodes.flat_map(|node| &node.pods).filter(|pod| pod.is_new && pod.outcome != PodOutcome::Blocked).count()
            }
            Self::Blocked => nodes.filter(|node| node.pods.iter().any(|pod| pod.newly_blocks)).count(),
            Self::Downtime => WorkloadPlan::count_distinct(
                cluster.workloads.iter().filter(|each| each.downtime.is_some() && !each.under_way),
            ),
            Self::NoOpenNodes => usize::from(cluster.open_nodes_after == 0 && cluster.open_nodes_baseline > 0),
            Self::Removals => nodes.filter(|node| loses_taint(node)).count(),
        }
    }

    fn describe_violations(self, violation_count: usize) -> String {
        match self {
            Self::Evictions => format!("{} would be evicted", format_count(violation_count, "Pod")),
            Self::Blocked => format!("{} would be blocked", format_count(violation_count, "Node")),
            Self::Downtime => format!("{} would be down or unprotected", format_count(violation_count, "workload")),
            Self::NoOpenNodes => {
                format!("{} would have no Node for Pods with no tolerations", format_count(violation_count, "cluster"))
            }
            Self::Removals => format!("{} would lose a taint", format_count(violation_count, "Node")),
        }
    }
}

/// Ignores reserved taints, such as the startup taint, whose removal is expected.
fn loses_taint(node: &NodePlan) -> bool {
    let is_set = |key: &str| node.changes.iter().filter_map(|each| each.change.edit.sets()).any(|set| set.key == key);
    node.changes.iter().filter(|each| !each.under_way).any(|each| match &each.change.edit {
        Edit::Remove(taint) => {
            reserved::find_reservation_reason(&taint.key, Usage::Absent).is_none() && !is_set(&taint.key)
        }
        Edit::Add(_) | Edit::Change { .. } => false,
    })
}

impl fmt::Display for GateFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gate = self.gate.to_possible_value().ok_or(fmt::Error)?;
        write!(f, "Fails on {}: {}.", gate.get_name(), self.message)
    }
}
