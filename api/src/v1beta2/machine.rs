use garde::Validate;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    rollout::Rollout,
    serde_defaults::{is_default, null_as_default},
    status::MachineStatus,
};
use crate::{
    lift::Lift,
    rules,
    taint::{AbsentTaint, MAX_TAINTS, Taints},
};

/// The Node of this Machine, and its taints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta2", kind = "Machine", namespaced, status = "MachineStatus")]
#[kube(doc = "A Machine declares the taints of one Node. They change in place; the Node is never replaced.")]
#[kube(derive = "PartialEq")]
#[serde(rename_all = "camelCase")]
pub struct MachineSpec {
    /// The name of the Node. With providerID, both must match. With neither, the Machine waits.
    #[garde(length(chars, min = 1, max = 253))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// The providerID of the Node, which must match exactly.
    #[garde(length(chars, min = 1, max = 512))]
    #[serde(default, rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    /// The workload cluster that the Node is in. Without it, the Node is in this cluster.
    #[garde(length(chars, min = 1, max = 63))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_name: Option<String>,
    /// The taints that the Node should and should not have.
    #[garde(dive)]
    #[serde(flatten)]
    pub node: NodeTaints,
    /// How a NoExecute taint that would delete Pods is rolled out to the Node. Machines that declare the same key and
    /// effect share one drain queue.
    #[garde(dive)]
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    #[schemars(extend("nullable" = true))]
    pub rollout: Rollout,
}

/// The taints that a Node should and should not have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate)]
#[schemars(extend("x-kubernetes-validations" = [rules::build_absent_taints_rule(), rules::build_lift_propagation_rule()]))]
#[serde(rename_all = "camelCase")]
pub struct NodeTaints {
    /// The taints that the Node should have: 1 to 64, each with a key and effect of its own.
    #[garde(dive)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taints: Option<Taints>,
    /// Taints that others set, to be removed whenever they appear.
    #[garde(length(max = MAX_TAINTS), dive)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub absent_taints: Vec<AbsentTaint>,
    /// Taints to remove once the Node is ready: one-time taints, and those that others set.
    #[garde(length(max = MAX_TAINTS), dive)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lift: Vec<Lift>,
}
