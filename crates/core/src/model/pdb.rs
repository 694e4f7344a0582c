use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;

use super::{
    metadata::{Condition, Name, ObjectJson},
    pod::{PodPhase, PodView},
};

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "ObjectJson<PdbSpec, PdbStatus>")]
pub struct Pdb {
    pub namespace: Name,
    pub name: Name,
    pub resource_version: u64,
    /// `None` selects no Pod, and an empty selector every Pod of the namespace.
    pub selector: Option<Selector>,
    /// Whether `unhealthyPodEvictionPolicy` is `AlwaysAllow`.
    pub always_allows_unready: bool,
    /// 0 while `observedGeneration` is behind, as in the Eviction API.
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    pub expected_pods: i32,
    /// Why the disruption controller cannot compute the status, if `DisruptionAllowed` has the reason `SyncFailed`.
    pub sync_failure: Option<Box<str>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PdbSpec {
    selector: Option<LabelSelector>,
    unhealthy_pod_eviction_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PdbStatus {
    observed_generation: i64,
    disruptions_allowed: i32,
    current_healthy: i32,
    desired_healthy: i32,
    expected_pods: i32,
    conditions: Vec<Condition>,
}

impl From<ObjectJson<PdbSpec, PdbStatus>> for Pdb {
    fn from(ObjectJson { metadata, spec, status }: ObjectJson<PdbSpec, PdbStatus>) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let is_stale = status.observed_generation < metadata.generation;
        Self {
            resource_version: metadata.resource_version(),
            selector: spec.selector.and_then(|selector| selector.try_into().ok()),
            always_allows_unready: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
            disruptions_allowed: if is_stale { 0 } else { status.disruptions_allowed },
            current_healthy: status.current_healthy,
            // An outdated status must not make the PDB look as if it needed every Pod.
            desired_healthy: if is_stale { 0 } else { status.desired_healthy },
            expected_pods: status.expected_pods,
            sync_failure: status
                .conditions
                .into_iter()
                .find(|each| each.reason == "SyncFailed")
                .map(|each| each.message.into()),
            namespace: metadata.namespace.into(),
            name: metadata.name,
        }
    }
}

impl Pdb {
    /// `pod` must be in the PDB's namespace.
    pub fn selects(&self, pod: &PodView) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.template.labels))
    }

    /// Returns true if the Eviction API evicts `pod` without decrementing `disruptionsAllowed`.
    pub fn exempts(&self, pod: &PodView) -> bool {
        let is_satisfied = self.desired_healthy > 0 && self.current_healthy >= self.desired_healthy;
        matches!(pod.phase, PodPhase::Unbound | PodPhase::Pending)
            || (!pod.is_ready() && (self.always_allows_unready || is_satisfied))
    }
}
