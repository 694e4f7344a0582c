use serde::Deserialize;

use super::{
    metadata::{Name, ObjectJson},
    placement::NodeAffinity,
};

/// A `PersistentVolumeClaim`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "ObjectJson<ClaimSpec>")]
pub struct ClaimView {
    pub namespace: Name,
    pub name: Name,
    pub resource_version: u64,
    pub volume_name: Option<Name>,
    /// The scheduler binds no new Pod whose claim has a `deletionTimestamp`.
    pub is_deleted: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSpec {
    volume_name: Option<Name>,
}

impl From<ObjectJson<ClaimSpec>> for ClaimView {
    fn from(ObjectJson { metadata, spec, .. }: ObjectJson<ClaimSpec>) -> Self {
        Self {
            resource_version: metadata.resource_version(),
            volume_name: spec.and_then(|spec| spec.volume_name),
            is_deleted: metadata.deletion_timestamp.is_some(),
            namespace: metadata.namespace.into(),
            name: metadata.name,
        }
    }
}

/// A `PersistentVolume`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "ObjectJson<VolumeSpec>")]
pub struct VolumeView {
    pub name: Name,
    pub resource_version: u64,
    /// `spec.nodeAffinity.required`.
    pub affinity: Option<NodeAffinity>,
    /// For a CSI volume, its entry in a Node's `status.volumesInUse`.
    pub unique_name: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeSpec {
    node_affinity: Option<VolumeNodeAffinity>,
    csi: Option<CsiSource>,
}

#[derive(Deserialize)]
struct VolumeNodeAffinity {
    required: Option<NodeAffinity>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CsiSource {
    driver: String,
    volume_handle: String,
}

impl From<ObjectJson<VolumeSpec>> for VolumeView {
    fn from(ObjectJson { metadata, spec, .. }: ObjectJson<VolumeSpec>) -> Self {
        let VolumeSpec { node_affinity, csi } = spec.unwrap_or_default();
        Self {
            resource_version: metadata.resource_version(),
            name: metadata.name,
            affinity: node_affinity.and_then(|affinity| affinity.required),
            unique_name: csi.map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle).into()),
        }
    }
}
