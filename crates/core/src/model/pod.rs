use std::{collections::BTreeMap, fmt};

use chrono::{DateTime, TimeDelta, Utc};
use internment::ArcIntern;
use taintsync_api::Effect;

use super::{
    metadata::Name,
    placement::{Placement, TaintEviction},
    taint::Taint,
    workload::Workload,
};

/// Its `Deserialize` implementation is in `decode::pod`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodView {
    pub name: Name,
    pub uid: Name,
    pub resource_version: u64,
    pub created_at: DateTime<Utc>,
    /// `spec.nodeName`, or else `status.nominatedNodeName`. Empty if it has neither.
    pub node: Name,
    pub phase: PodPhase,
    pub role: PodRole,
    /// When the condition Ready last changed. Without the condition, when the Pod was created.
    pub readiness_changed_at: DateTime<Utc>,
    /// The end of its grace period, if it is terminating.
    pub deletion_timestamp: Option<DateTime<Utc>>,
    /// `status.startTime`.
    pub started_at: Option<DateTime<Utc>>,
    /// The scheduler's message, if `PodScheduled` is False with the reason `Unschedulable`.
    pub unschedulable: Option<Box<str>>,
    /// The `PersistentVolumeClaim`s that it mounts, except ephemeral ones.
    pub claims: Box<[Name]>,
    /// Interned, to bound the memory for a cluster's Pods.
    pub template: ArcIntern<PodTemplate>,
}

/// `status.phase`, refined by the binding and the condition Ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodPhase {
    /// Pending, without `spec.nodeName`.
    #[default]
    Unbound,
    Pending,
    Unready,
    Ready,
    /// Succeeded or Failed, and not terminating.
    Finished,
}

/// The fields that the Pods of one workload usually have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodTemplate {
    pub namespace: Name,
    pub labels: BTreeMap<String, String>,
    pub controller: Option<Workload>,
    pub eviction_policy: EvictionPolicy,
    /// The duration in Karpenter's `do-not-disrupt`, which counts from `started_at`.
    pub protected_for: Option<TimeDelta>,
    pub priority: i32,
    /// Whether its `preemptionPolicy` is `Never`.
    pub never_preempts: bool,
    /// An eviction deletes the content of an emptyDir volume.
    pub has_empty_dir: bool,
    /// The names of its generic ephemeral volumes. Each has the claim `POD-VOLUME`.
    pub ephemeral_volumes: Box<[Name]>,
    /// Interned too, because a StatefulSet's Pods differ in their labels but not in this.
    pub placement: ArcIntern<Placement>,
}

/// What a Pod's annotations say about evicting it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum EvictionPolicy {
    #[default]
    Unspecified,
    /// It may be evicted, whatever its controller.
    Allowed,
    OnCompletion,
    /// The annotation with this key forbids it.
    Forbidden(&'static str),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodRole {
    #[default]
    Workload,
    /// Its controller is a kind named DaemonSet, in any API group.
    Daemon,
    /// A mirror Pod. Deleting it does not stop its containers.
    Static,
}

impl PodView {
    pub fn namespace(&self) -> &Name {
        &self.template.namespace
    }

    pub fn controller(&self) -> Option<&Workload> {
        self.template.controller.as_ref()
    }

    /// The namespace and name, by which Pod lists are sorted.
    pub fn key(&self) -> (&str, &str) {
        (self.namespace(), &self.name)
    }

    pub fn is_bound(&self) -> bool {
        self.phase != PodPhase::Unbound
    }

    /// Returns true unless it has finished or is terminating.
    pub fn is_active(&self) -> bool {
        self.phase != PodPhase::Finished && self.deletion_timestamp.is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.phase == PodPhase::Ready && self.is_active()
    }

    /// Returns true from the priority of `system-cluster-critical` upwards.
    pub fn is_critical(&self) -> bool {
        self.template.priority >= 2_000_000_000
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.template.placement.tolerates(taint)
    }

    /// Returns what Kubernetes' taint eviction controller does to the Pod when its Node gets `taints`.
    pub fn predict_eviction<'a>(&self, taints: impl IntoIterator<Item = &'a Taint>) -> TaintEviction {
        if self.role == PodRole::Static {
            return TaintEviction::Never;
        }
        let taints = taints.into_iter().filter(|taint| taint.effect == Effect::NoExecute);
        taints.map(|taint| self.template.placement.predict_eviction(taint)).min().unwrap_or(TaintEviction::Never)
    }

    /// Returns true if `taint` deletes the Pod, immediately or after `tolerationSeconds`.
    pub fn is_deleted_by(&self, taint: &Taint) -> bool {
        self.predict_eviction([taint]) != TaintEviction::Never
    }
}

impl fmt::Display for PodView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace(), self.name)
    }
}
