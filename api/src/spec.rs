use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::{
    lift::Lift,
    taint::{AbsentTaint, MachineTaint},
    v1beta2::{GroupSpec, MachineDeploymentSpec, MachinePoolSpec, MachineSetSpec, MachineSpec, NodeTaints, Rollout},
};

/// The spec of any of the four kinds, in one shape.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    /// The workload cluster, or nothing for the cluster that holds the object.
    pub cluster_name: Option<String>,
    /// What it selects.
    pub target: Target,
    /// The taints that its Nodes should carry.
    pub taints: Vec<MachineTaint>,
    /// The taints that they should not.
    pub absent_taints: Vec<AbsentTaint>,
    /// The taints to remove once a Node is ready.
    pub lift: Vec<Lift>,
    /// How a NoExecute taint that would delete Pods is rolled out.
    pub rollout: Rollout,
}

/// What a declaration selects.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Target {
    /// One Node. All that is given must match; with nothing given, no Node does.
    Node {
        /// Its name.
        name: Option<String>,
        /// Its providerID.
        provider_id: Option<String>,
    },
    /// The Machines or MachineSets that it owns, and those with no owner that this selects.
    Members(LabelSelector),
    /// The Nodes with these labels.
    Nodes(LabelSelector),
    /// The Nodes with these providerIDs.
    ProviderIds(Vec<String>),
    /// Unknown, because the object is invalid.
    #[default]
    Unknown,
}

impl Spec {
    pub(crate) fn new(cluster_name: Option<String>, target: Target, node: NodeTaints, rollout: Rollout) -> Self {
        Self {
            cluster_name,
            target,
            taints: node.taints.map_or_default(Vec::from),
            absent_taints: node.absent_taints,
            lift: node.lift,
            rollout,
        }
    }

    fn group(group: GroupSpec, target: Target) -> Self {
        Self::new(group.cluster_name, target, group.template.spec, group.rollout)
    }
}

impl From<MachineSpec> for Spec {
    fn from(spec: MachineSpec) -> Self {
        let target = Target::Node { name: spec.node_name, provider_id: spec.provider_id };
        Self::new(spec.cluster_name, target, spec.node, spec.rollout)
    }
}

impl From<MachineSetSpec> for Spec {
    fn from(spec: MachineSetSpec) -> Self {
        Self::group(spec.group, Target::Members(spec.selector))
    }
}

impl From<MachineDeploymentSpec> for Spec {
    fn from(spec: MachineDeploymentSpec) -> Self {
        Self::group(spec.group, Target::Members(spec.selector))
    }
}

impl From<MachinePoolSpec> for Spec {
    fn from(spec: MachinePoolSpec) -> Self {
        let target = match (spec.node_selector, spec.provider_id_list) {
            (Some(selector), None) => Target::Nodes(selector),
            (None, Some(ids)) => Target::ProviderIds(ids),
            _ => Target::Unknown,
        };
        Self::group(spec.group, target)
    }
}
