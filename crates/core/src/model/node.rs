use std::{borrow::Cow, collections::BTreeMap};

use chrono::{DateTime, Utc};
use internment::ArcIntern;
use k8s_openapi::api::core::v1::Node;
use serde::Deserialize;
use serde_json::json;
use taintsync_api::{
    Effect, MachineTaint,
    names::{self, cluster_api},
};

use super::{
    metadata::{Name, ObjectJson},
    resources::Resources,
    taint::{Taint, TaintId},
    taint_id_list,
};

/// The annotations that a decision reads.
const TRACKED_ANNOTATIONS: [&str; 7] = [
    names::MANAGED_TAINTS,
    names::OWNER,
    names::SET_ONCE,
    names::DECLARED_BY,
    names::DRAIN_STATE,
    cluster_api::MANAGED_TAINTS,
    names::TALOS_OWNED_TAINTS,
];

/// Returns `key` if it is a tracked annotation, or one of ours under an embedder's domain.
fn to_tracked_key(key: String) -> Option<Cow<'static, str>> {
    if let Some(tracked) = TRACKED_ANNOTATIONS.into_iter().find(|tracked| *tracked == key) {
        return Some(tracked.into());
    }
    let (_, name) = key.split_once('/')?;
    TRACKED_ANNOTATIONS.iter().any(|tracked| tracked.strip_prefix("taintsync.dev/") == Some(name)).then(|| key.into())
}

/// The fields of a Node that we patch, and that the patch tests first. Unrelated to `metadata.managedFields`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ManagedNodeFields {
    /// All of `spec.taints`, in order.
    pub taints: Vec<Taint>,
    /// The annotations in which we and other tools record who manages which taint.
    pub annotations: BTreeMap<Cow<'static, str>, String>,
    /// `spec.unschedulable`. A patch tests it only if it changes it.
    pub is_cordoned: bool,
}

impl ManagedNodeFields {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// `None` removes the annotation.
    pub fn set_annotation(&mut self, key: &'static str, value: Option<String>) {
        match value {
            Some(value) => self.annotations.insert(key.into(), value),
            None => self.annotations.remove(key),
        };
    }

    /// Parses the annotation `key` as a [`taint_id_list`]. A missing annotation has no entries.
    pub fn taint_ids_in(&self, key: &str) -> impl Iterator<Item = TaintId<'_>> + use<'_> {
        taint_id_list::parse(self.annotation(key).unwrap_or_default())
    }

    pub fn taint(&self, taint_id: TaintId<'_>) -> Option<&Taint> {
        self.taints.iter().find(|taint| taint.id() == taint_id)
    }

    /// Returns true if the Node has the `declared` taint with its value.
    pub fn has_declared_taint(&self, declared: &MachineTaint) -> bool {
        self.taint(declared.into()).is_some_and(|taint| taint.has_value_of(declared))
    }

    pub fn has_taint_key(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    pub fn has_taint(&self, key: &str, effect: Effect) -> bool {
        self.taint(TaintId { key, effect }).is_some()
    }

    pub(crate) fn apply_to(&self, node: &mut Node) -> serde_json::Result<()> {
        let taints: Vec<_> = serde_json::from_value(json!(self.taints))?;
        let spec = node.spec.get_or_insert_default();
        spec.taints = Some(taints).filter(|taints| !taints.is_empty());
        spec.unschedulable.take_if(|is_cordoned| *is_cordoned && !self.is_cordoned);
        let annotations = node.metadata.annotations.get_or_insert_default();
        annotations.retain(|key, _| to_tracked_key(key.clone()).is_none());
        annotations.extend(self.annotations.iter().map(|(key, value)| (key.to_string(), value.clone())));
        Ok(())
    }
}

/// Interned, because the Nodes of a pool mostly have the same taints and annotations.
pub type SharedNodeFields = ArcIntern<ManagedNodeFields>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "ObjectJson<NodeSpec, NodeStatus>")]
pub struct NodeView {
    pub name: Name,
    /// A Node that registers again has a new UID.
    pub uid: String,
    pub resource_version: u64,
    pub created_at: DateTime<Utc>,
    pub labels: BTreeMap<String, String>,
    /// Never an empty string.
    pub provider_id: Option<String>,
    /// Whether it has a `deletionTimestamp`.
    pub is_deleted: bool,
    pub allocatable: ArcIntern<Resources>,
    pub volumes_in_use: Box<[Name]>,
    /// The types of the conditions whose status is True.
    pub conditions: Box<[String]>,
    pub managed: SharedNodeFields,
    /// Set if `managed` comes from our own write that the watch has not delivered yet: that write's resourceVersion.
    pub written_version: Option<u64>,
    /// Whether `metadata.annotations` exists, which a JSON Patch must know.
    pub has_annotations: bool,
    pub has_cluster_api_annotation: bool,
}

impl NodeView {
    /// Returns the Node as it is after a write of `managed`.
    #[must_use]
    pub fn with_managed_fields(&self, managed: ManagedNodeFields) -> Self {
        Self {
            has_annotations: self.has_annotations || !managed.annotations.is_empty(),
            has_cluster_api_annotation: self.has_cluster_api_annotation
                || managed.annotation(cluster_api::MANAGED_TAINTS).is_some(),
            managed: managed.into(),
            ..self.clone()
        }
    }

    pub fn edit_managed_fields(&mut self, edit: impl FnOnce(&mut ManagedNodeFields)) {
        let mut managed = ManagedNodeFields::clone(&self.managed);
        edit(&mut managed);
        self.managed = managed.into();
    }

    /// The highest resourceVersion that the Node is known to have had.
    pub fn latest_version(&self) -> u64 {
        self.written_version.unwrap_or(self.resource_version)
    }

    pub fn has_condition(&self, condition_type: &str) -> bool {
        self.conditions.iter().any(|condition| condition == condition_type)
    }

    pub fn is_ready(&self) -> bool {
        self.has_condition("Ready")
    }

    pub(crate) fn has_same_identity(&self, other: &Self) -> bool {
        self.uid == other.uid && self.provider_id == other.provider_id
    }

    /// Returns true if they differ in nothing that a decision about this Node reads, as after a kubelet's heartbeat.
    pub fn has_same_inputs(&self, other: &Self) -> bool {
        self.has_same_identity(other)
            && (&self.labels, &self.managed, &self.conditions) == (&other.labels, &other.managed, &other.conditions)
            && (self.is_deleted, &self.allocatable) == (other.is_deleted, &other.allocatable)
            && self.volumes_in_use == other.volumes_in_use
            && self.has_annotations == other.has_annotations
            && self.has_cluster_api_annotation == other.has_cluster_api_annotation
    }

    pub(crate) fn awaits_provider_id(&self) -> bool {
        self.provider_id.is_none() && self.managed.has_taint_key(names::CLOUD_PROVIDER_TAINT)
    }

    pub(crate) fn has_cluster_api_startup_taint(&self) -> bool {
        self.managed.has_taint(cluster_api::STARTUP_TAINT, Effect::NoSchedule)
    }
}

impl TryFrom<&Node> for NodeView {
    type Error = serde_json::Error;

    fn try_from(node: &Node) -> serde_json::Result<Self> {
        let conditions = node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        serde_json::from_value(
            json!({"metadata": node.metadata, "spec": node.spec, "status": {"conditions": conditions}}),
        )
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
    taints: Vec<Taint>,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct NodeStatus {
    allocatable: Resources,
    volumes_in_use: Box<[Name]>,
    conditions: Vec<Condition>,
}

/// Every heartbeat is decoded, so the other fields are skipped.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl From<ObjectJson<NodeSpec, NodeStatus>> for NodeView {
    fn from(ObjectJson { metadata, spec, status }: ObjectJson<NodeSpec, NodeStatus>) -> Self {
        let mut spec = spec.unwrap_or_default();
        spec.taints.shrink_to_fit();
        let NodeStatus { allocatable, volumes_in_use, conditions } = status.unwrap_or_default();
        let keep_tracked = |(key, value)| Some((to_tracked_key(key)?, value));
        Self {
            resource_version: metadata.resource_version(),
            created_at: metadata.created_at().unwrap_or_default(),
            name: metadata.name,
            uid: metadata.uid,
            labels: metadata.labels,
            provider_id: Some(spec.provider_id).filter(|id| !id.is_empty()),
            is_deleted: metadata.deletion_timestamp.is_some(),
            allocatable: allocatable.into(),
            volumes_in_use,
            conditions: conditions.into_iter().filter(|each| each.status == "True").map(|each| each.r#type).collect(),
            written_version: None,
            has_annotations: !metadata.annotations.is_empty(),
            has_cluster_api_annotation: metadata.annotations.keys().any(|key| key.starts_with("cluster.x-k8s.io/")),
            managed: ArcIntern::new(ManagedNodeFields {
                taints: spec.taints,
                is_cordoned: spec.unschedulable,
                annotations: metadata.annotations.into_iter().filter_map(keep_tracked).collect(),
            }),
        }
    }
}
