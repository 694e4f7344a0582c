use garde::Validate;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    machine::NodeTaints,
    rollout::Rollout,
    serde_defaults::{is_default, null_as_default},
    status::GroupStatus,
};
use crate::rules;

/// Which Machines are in the set, and their taints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta2", kind = "MachineSet", namespaced, status = "GroupStatus")]
#[kube(doc = "A MachineSet declares taints for the Nodes of the Machines that it selects or owns.")]
#[kube(derive = "PartialEq")]
pub struct MachineSetSpec {
    /// Selects Machines with the same namespace and cluster name. It must not be empty.
    #[garde(custom(rules::validate_selector))]
    #[schemars(extend("x-kubernetes-validations" = rules::build_selector_rules()))]
    pub selector: LabelSelector,
    /// The fields common to all groups.
    #[garde(dive)]
    #[serde(flatten)]
    pub group: GroupSpec,
}

/// Which MachineSets and Machines are in the deployment, and their taints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta2", kind = "MachineDeployment", namespaced, status = "GroupStatus")]
#[kube(doc = "A MachineDeployment declares taints for the Nodes of all its MachineSets, old and new.")]
#[kube(derive = "PartialEq")]
pub struct MachineDeploymentSpec {
    /// Selects MachineSets, and Machines that no MachineSet selects, with the same namespace and cluster name.
    /// It must not be empty.
    #[garde(custom(rules::validate_selector))]
    #[schemars(extend("x-kubernetes-validations" = rules::build_selector_rules()))]
    pub selector: LabelSelector,
    /// The fields common to all groups.
    #[garde(dive)]
    #[serde(flatten)]
    pub group: GroupSpec,
}

/// Which Nodes are in the pool, and their taints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate, CustomResource)]
#[kube(group = "taintsync.dev", version = "v1beta2", kind = "MachinePool", namespaced, status = "GroupStatus")]
#[kube(doc = "A MachinePool declares taints for Nodes directly, with no Machine objects.")]
#[kube(derive = "PartialEq")]
#[schemars(extend("x-kubernetes-validations" = [rules::build_pool_target_rule()]))]
#[serde(rename_all = "camelCase")]
pub struct MachinePoolSpec {
    /// Selects Nodes by their labels. It must not be empty: to select every Node, use an Exists expression.
    #[garde(inner(custom(rules::validate_selector)))]
    #[schemars(extend("x-kubernetes-validations" = rules::build_selector_rules()))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// The providerIDs of the Nodes, in place of a selector.
    #[garde(length(max = 10_000))]
    #[serde(default, rename = "providerIDList", skip_serializing_if = "Option::is_none")]
    pub provider_id_list: Option<Vec<String>>,
    /// The fields common to all groups.
    #[garde(dive)]
    #[serde(flatten)]
    pub group: GroupSpec,
}

/// What the three groups have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate)]
#[serde(rename_all = "camelCase")]
pub struct GroupSpec {
    /// The workload cluster that the Nodes are in. Without it, they are in this cluster.
    #[garde(length(chars, min = 1, max = 63))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_name: Option<String>,
    /// What each Node of the group gets.
    #[garde(dive)]
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    #[schemars(extend("nullable" = true))]
    pub template: Template,
    /// How a NoExecute taint that would delete Pods is rolled out to the Nodes.
    #[garde(dive)]
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    #[schemars(extend("nullable" = true))]
    pub rollout: Rollout,
}

/// What each Node of a group gets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate)]
pub struct Template {
    /// The taints that each Node should and should not have.
    #[garde(dive)]
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    #[schemars(extend("nullable" = true))]
    pub spec: NodeTaints,
}
