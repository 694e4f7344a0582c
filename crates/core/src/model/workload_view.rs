use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;

use super::{
    metadata::{Condition, Name, ObjectJson},
    placement::Toleration,
    pod::PodView,
    workload::{Workload, WorkloadKind},
};
use crate::support::time;

/// A Deployment, ReplicaSet, StatefulSet, `ReplicationController` or DaemonSet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "ObjectJson<WorkloadSpec, WorkloadStatus>")]
pub struct WorkloadView {
    pub namespace: Name,
    pub name: Name,
    /// Whether it is being deleted, and so creates no more Pods.
    pub is_deleted: bool,
    pub resource_version: u64,
    /// It changes with the Pod template. For a Deployment or a StatefulSet it does not change when an HPA scales it.
    pub revision: String,
    /// The Deployment that controls it.
    pub deployment: Option<Workload>,
    pub replicas: usize,
    pub min_ready_seconds: i32,
    /// The message of the condition `ReplicaFailure`: why it cannot create a Pod.
    pub replica_failure: Option<Box<str>>,
    /// Whether `podManagementPolicy` is `OrderedReady`, a StatefulSet's default.
    pub is_ordered: bool,
    /// The ordinal of a StatefulSet's first Pod.
    pub first_ordinal: usize,
    /// The revision from which a StatefulSet recreates a Pod.
    pub update_revision: Option<String>,
    /// A StatefulSet's Pods with a lower ordinal keep their revision.
    pub partition: usize,
    /// Whether its template has a `nodeName`.
    pub is_pinned: bool,
    pub selector: Selector,
    /// The tolerations in its template.
    pub tolerations: Box<[Toleration]>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WorkloadSpec {
    replicas: Option<usize>,
    min_ready_seconds: i32,
    pod_management_policy: String,
    ordinals: Ordinals,
    update_strategy: UpdateStrategy,
    selector: Option<AnySelector>,
    template: PodTemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: usize,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct UpdateStrategy {
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RollingUpdate {
    partition: usize,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WorkloadStatus {
    conditions: Vec<Condition>,
    update_revision: Option<String>,
}

/// A `ReplicationController` has plain labels where the others have a `LabelSelector`.
#[derive(Deserialize)]
#[serde(untagged)]
enum AnySelector {
    Labels(BTreeMap<String, String>),
    Full(LabelSelector),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodTemplateSpec {
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct PodSpec {
    node_name: String,
    tolerations: Box<[Toleration]>,
}

impl From<ObjectJson<WorkloadSpec, WorkloadStatus>> for WorkloadView {
    fn from(ObjectJson { metadata, spec, status }: ObjectJson<WorkloadSpec, WorkloadStatus>) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let namespace = Name::from(&*metadata.namespace);
        let owner = metadata.controller().map(|owner| Workload::from_owner(&namespace, owner));
        let revision =
            status.update_revision.as_ref().or(metadata.annotations.get("deployment.kubernetes.io/revision"));
        let revision = revision.cloned().unwrap_or_else(|| metadata.generation.to_string());
        let failure =
            status.conditions.into_iter().find(|each| each.r#type == "ReplicaFailure" && each.status == "True");
        Self {
            namespace,
            resource_version: metadata.resource_version(),
            revision,
            deployment: owner.filter(|owner| owner.kind == WorkloadKind::Deployment),
            min_ready_seconds: spec.min_ready_seconds,
            replica_failure: failure.map(|each| each.message.into()),
            name: metadata.name,
            is_deleted: metadata.deletion_timestamp.is_some(),
            replicas: spec.replicas.unwrap_or(1),
            is_ordered: spec.pod_management_policy == "OrderedReady",
            first_ordinal: spec.ordinals.start,
            update_revision: status.update_revision,
            partition: spec.update_strategy.rolling_update.partition,
            is_pinned: !spec.template.spec.node_name.is_empty(),
            selector: match spec.selector {
                Some(AnySelector::Labels(labels)) => labels.into_iter().collect(),
                Some(AnySelector::Full(selector)) => selector.try_into().unwrap_or_default(),
                None => Selector::default(),
            },
            tolerations: spec.template.spec.tolerations,
        }
    }
}

impl WorkloadView {
    /// Returns when its `pod` has been Ready for `minReadySeconds`, or `None` if it is not Ready.
    pub fn available_at(&self, pod: &PodView) -> Option<DateTime<Utc>> {
        pod.is_ready().then(|| match self.min_ready_seconds {
            // The kubelet's clock may be ahead of ours.
            ..=0 => DateTime::<Utc>::MIN_UTC,
            seconds => time::saturating_add(pod.readiness_changed_at, TimeDelta::seconds(seconds.into())),
        })
    }

    pub fn to_workload(&self, kind: WorkloadKind) -> Workload {
        Workload { namespace: self.namespace.clone(), kind, name: self.name.clone() }
    }
}
