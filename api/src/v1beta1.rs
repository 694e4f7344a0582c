//! The older version. It has no taints: they travel in an annotation, see [`conversion`](crate::conversion).

use k8s_openapi::{
    api::core::v1::ObjectReference,
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector},
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which Node this is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta1", kind = "Machine", namespaced, status = "MachineStatus")]
#[kube(doc = "A Machine stands for one Node. Use v1beta2 to see or change its taints.", derive = "PartialEq")]
#[serde(rename_all = "camelCase")]
pub struct MachineSpec {
    /// The name of the Node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// The providerID of the Node.
    #[serde(default, rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    /// The workload cluster that the Node is in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_name: Option<String>,
}

/// Which Machines are in the set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta1", kind = "MachineSet", namespaced, status = "GroupStatus")]
#[kube(doc = "A MachineSet groups Machines. Use v1beta2 to see or change its taints.", derive = "PartialEq")]
pub struct MachineSetSpec {
    /// Selects Machines.
    pub selector: LabelSelector,
    /// The fields common to all groups.
    #[serde(flatten)]
    pub group: GroupSpec,
}

/// Which MachineSets are in the deployment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta1", kind = "MachineDeployment", namespaced, status = "GroupStatus")]
#[kube(doc = "A MachineDeployment groups MachineSets. Use v1beta2 to see or change its taints.", derive = "PartialEq")]
pub struct MachineDeploymentSpec {
    /// Selects MachineSets, and Machines that no MachineSet selects.
    pub selector: LabelSelector,
    /// The fields common to all groups.
    #[serde(flatten)]
    pub group: GroupSpec,
}

/// Which Nodes are in the pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta1", kind = "MachinePool", namespaced, status = "GroupStatus")]
#[kube(doc = "A MachinePool groups Nodes. Use v1beta2 to see or change its taints.", derive = "PartialEq")]
#[serde(rename_all = "camelCase")]
pub struct MachinePoolSpec {
    /// Selects Nodes by their labels.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// The providerIDs of the Nodes, in place of a selector.
    #[serde(default, rename = "providerIDList", skip_serializing_if = "Option::is_none")]
    pub provider_id_list: Option<Vec<String>>,
    /// The fields common to all groups.
    #[serde(flatten)]
    pub group: GroupSpec,
}

/// What the three groups have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupSpec {
    /// The workload cluster that the Nodes are in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_name: Option<String>,
}

/// What the controller last saw of a Machine's Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineStatus {
    /// The Node that this Machine is bound to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_ref: Option<ObjectReference>,
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Status in the form of the next version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub v1beta2: Option<NextStatus>,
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
    /// Status in the form of the next version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub v1beta2: Option<NextStatus>,
}

/// Status in the form of v1beta2.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NextStatus {
    /// `TaintsApplied` is True once the Nodes are as declared.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}
