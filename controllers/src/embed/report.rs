//! The status of an embedder's object, which the embedder writes itself.

use chrono::Utc;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use taintsync_api::v1beta2::{NodeRef, Reason};
use taintsync_core::{
    Problem, Synced,
    status::{self, DeclarationStatus},
};

use super::node_sync::SyncError;
use crate::client::CallError;

/// The status of the taints of one of your objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    problem: Problem,
    generation: i64,
    /// `None` while the Nodes are not listed.
    nodes: Option<NodeSummary>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct NodeSummary {
    node_ref: Option<NodeRef>,
    node_count: usize,
    up_to_date: usize,
}

impl Report {
    pub(crate) fn new(status: &DeclarationStatus, are_nodes_listed: bool, generation: i64) -> Self {
        let node_ref = status.node.as_ref().map(|name| NodeRef { name: name.to_string() });
        let nodes = NodeSummary { node_ref, node_count: status.node_count, up_to_date: status.up_to_date_count };
        Self { problem: (&status.cause).into(), generation, nodes: are_nodes_listed.then_some(nodes) }
    }

    /// The report on a call to [`NodeSync`](crate::NodeSync) or [`sync_node`](crate::sync_node), for an object at this
    /// generation. It has a condition, but says nothing of which Node that was.
    pub fn of(result: &Result<Synced, SyncError>, generation: Option<i64>) -> Self {
        let problem = match result {
            Ok(synced) => {
                Problem::first(&synced.problems).cloned().unwrap_or_else(|| Problem::new(Reason::Applied, ""))
            }
            Err(error) => Problem::new(to_reason(error), error.to_string()),
        };
        Self { problem, generation: generation.unwrap_or_default(), nodes: None }
    }

    /// Whether the Nodes are as declared.
    pub fn is_applied(&self) -> bool {
        self.problem.reason == Reason::Applied
    }

    /// The reason of the condition.
    pub fn reason(&self) -> Reason {
        self.problem.reason
    }

    /// The message of the condition, which says what to do. It may be empty.
    pub fn message(&self) -> &str {
        &self.problem.message
    }

    /// How many Nodes the object selects, or `None` while they cannot be listed.
    pub fn nodes(&self) -> Option<usize> {
        self.nodes.as_ref().map(|nodes| nodes.node_count)
    }

    /// How many of them are as declared, or `None` while they cannot be listed.
    pub fn up_to_date_nodes(&self) -> Option<usize> {
        self.nodes.as_ref().map(|nodes| nodes.up_to_date)
    }

    /// The condition `TaintsApplied`, as of now.
    pub fn condition(&self) -> Condition {
        status::build_taints_applied(&self.problem, self.generation, Utc::now())
    }

    /// Adds or updates the condition in `conditions`. `lastTransitionTime` changes only with the status, so an
    /// unchanged report changes nothing.
    pub fn set_condition(&self, conditions: &mut Vec<Condition>) {
        let new = self.condition();
        match conditions.iter_mut().find(|old| old.type_ == new.type_) {
            Some(old) if old.status == new.status => {
                *old = Condition { last_transition_time: old.last_transition_time.clone(), ..new }
            }
            Some(old) => *old = new,
            None => conditions.push(new),
        }
    }

    /// Sets or clears a machine's reference to its Node. While the Nodes cannot be listed, it is not changed.
    pub fn set_node_ref(&self, node_ref: &mut Option<NodeRef>) {
        if let Some(nodes) = &self.nodes {
            node_ref.clone_from(&nodes.node_ref);
        }
    }

    pub(crate) fn generation(&self) -> i64 {
        self.generation
    }
}

fn to_reason(error: &SyncError) -> Reason {
    match error {
        SyncError::Taints(_) => Reason::Invalid,
        SyncError::Call(CallError::Refused(_)) => Reason::WriteRefused,
        SyncError::Call(CallError::Throttled { .. }) => Reason::RollingOut,
        SyncError::Call(_) => Reason::ClusterUnreachable,
        SyncError::NoNode(_) => Reason::WaitingForNode,
        SyncError::AmbiguousNode { .. } => Reason::AmbiguousNode,
        SyncError::Contested(_) | SyncError::BackingOff { .. } => Reason::Contested,
    }
}
