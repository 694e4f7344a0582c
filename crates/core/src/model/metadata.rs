use std::{collections::BTreeMap, sync::Arc};

use chrono::{DateTime, Utc};
use serde::{Deserialize, de::IgnoredAny};

use crate::support::time;

/// An object's name, cheap to clone.
pub type Name = Arc<str>;

/// The part of `ObjectMeta` that we read. `managedFields`, often its largest part, is skipped unless a type is given.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Metadata<ManagedFields = IgnoredAny> {
    pub name: Name,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub uid: String,
    pub generation: i64,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub deletion_timestamp: Option<String>,
    resource_version: String,
    creation_timestamp: Option<String>,
    owner_references: Vec<OwnerReference>,
    pub(crate) managed_fields: Option<ManagedFields>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OwnerReference {
    pub api_version: String,
    pub kind: String,
    pub name: Name,
    controller: bool,
}

/// An entry of `status.conditions`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Condition {
    pub(crate) r#type: String,
    pub(crate) status: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) last_transition_time: Option<String>,
}

/// The JSON layout that the views are deserialized from.
#[derive(Deserialize)]
pub(super) struct ObjectJson<Spec, Status = IgnoredAny> {
    pub(super) metadata: Metadata,
    pub(super) spec: Option<Spec>,
    pub(super) status: Option<Status>,
}

impl<ManagedFields> Metadata<ManagedFields> {
    /// The resourceVersion as a number. It increases, unless etcd is restored from a snapshot.
    pub fn resource_version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }

    pub fn created_at(&self) -> Option<DateTime<Utc>> {
        self.creation_timestamp.as_deref().map(time::parse)
    }

    /// The owner reference with `controller: true`.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller)
    }
}
