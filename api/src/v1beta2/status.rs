use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::taint::{Effect, Propagation};

/// What the controller last saw of a Machine's Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineStatus {
    /// The Node that this Machine is bound to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_ref: Option<NodeRef>,
    /// All that is declared for the Node, groups included.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<DeclaredTaint>,
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `TaintsApplied` is True once the Node is as declared.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// The progress of a group's rollout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupStatus {
    /// How many Nodes the group selects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<i32>,
    /// How many of them are as declared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub up_to_date_nodes: Option<i32>,
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `TaintsApplied` is True once every Node is as declared.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// A Node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeRef {
    /// The name of the Node.
    pub name: String,
}

/// A taint, and where it is declared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DeclaredTaint {
    /// The key of the taint.
    pub key: String,
    /// The value of the taint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// The effect of the taint.
    pub effect: Effect,
    /// When the taint is put on the Node.
    pub propagation: Propagation,
    /// The declaration that it comes from, as Kind/name.
    pub from: String,
}

/// The reason of `TaintsApplied`. Of several that apply, the first in this order is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reason {
    /// The object has no `clusterName` and is outside the trusted namespace.
    NamespaceNotTrusted,
    /// The object, or another for the same Node, breaks a rule.
    Invalid,
    /// The feature gate is off.
    FeatureDisabled,
    /// The object, its Cluster, or another object for the same Node is paused.
    Paused,
    /// The cluster cannot be watched.
    ClusterUnreachable,
    /// Two Nodes have one providerID, or two Machines name one Node.
    AmbiguousNode,
    /// No Node matches yet.
    WaitingForNode,
    /// The API server refused the write.
    WriteRefused,
    /// Another tool manages the taint, or the Node.
    OwnedByOther,
    /// A competing writer keeps reverting the controller's writes.
    Contested,
    /// Another declaration disagrees, and wins.
    Conflict,
    /// A Pod blocks the drain of a Node, or an evicted Pod's replacement cannot be scheduled.
    Blocked,
    /// The rollout is in progress.
    RollingOut,
    /// The Nodes are as declared. This is the one reason of a True condition.
    Applied,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
