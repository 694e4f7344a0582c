//! The two kinds.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use taintsync_api::{
    Taints,
    v1beta2::{NodeRef, NodeTaints, Rollout},
};

/// A bare-metal server.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "example.com", version = "v1", kind = "Server", namespaced, status = "ServerStatus")]
pub(crate) struct ServerSpec {
    /// The boot image.
    pub(crate) image: String,
    /// The revision of its group that it was created from.
    pub(crate) revision: Option<u64>,
    /// The taints of its Node, besides those of its group.
    pub(crate) taints: Option<Taints>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct ServerStatus {
    #[serde(rename = "providerID")]
    pub(crate) provider_id: Option<String>,
    pub(crate) node_ref: Option<NodeRef>,
    pub(crate) conditions: Vec<Condition>,
}

/// Servers that are created from one template.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "example.com", version = "v1", kind = "ServerGroup", namespaced, status = "ServerGroupStatus")]
pub(crate) struct ServerGroupSpec {
    pub(crate) replicas: u16,
    pub(crate) template: Template,
    /// How a NoExecute taint is rolled out to the Nodes.
    pub(crate) rollout: Option<Rollout>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Template {
    /// The boot image of each Server. A change replaces them all.
    pub(crate) image: String,
    /// The taints of each Node. They change in place.
    #[serde(flatten)]
    pub(crate) node: NodeTaints,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct ServerGroupStatus {
    pub(crate) revision: u64,
    /// The template with which that revision began.
    pub(crate) template: Option<Template>,
    pub(crate) conditions: Vec<Condition>,
}
