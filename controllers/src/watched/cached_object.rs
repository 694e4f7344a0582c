use std::sync::Arc;

use serde_json::{Value, json};
use taintsync_api::{
    Kind,
    names::{INHERITED_ANNOTATION, cluster_api},
};
use taintsync_core::{
    decode::{RawObject, decode_declaration, managed_fields},
    model::{Declaration, Mode, Origin, Scope},
};

use super::observed_status::{ObservedStatus, StatusSchema};

/// A declaration, and what is needed to write to its object.
#[derive(Clone)]
pub(crate) struct CachedObject {
    pub(crate) declaration: Arc<Declaration>,
    pub(crate) uid: String,
    pub(crate) resource_version: u64,
    pub(crate) generation: i64,
    pub(crate) status: StatusSink,
    /// Whether `clusterctl move` is about to delete it.
    pub(crate) is_being_moved: bool,
    /// Whether it has the label for `clusterctl move`. `None` if that label is not ours to set.
    pub(crate) has_move_label: Option<bool>,
    /// New `managedFields`, if our field manager owns copied taints that Cluster API's should.
    pub(crate) managed_fields_transfer: Option<Box<Value>>,
}

/// Where an object's status is reported, in addition to Events.
#[derive(Clone)]
pub(crate) enum StatusSink {
    /// We patch its `status`, which currently has this content.
    Subresource(ObservedStatus),
    /// The embedder writes it from a `Report`.
    Report,
    None,
}

impl CachedObject {
    pub(super) fn decode(mode: Mode, origin: Origin, kind: Kind, object: &RawObject) -> (Scope, Self) {
        let (scope, declaration) = decode_declaration(mode, origin, kind, object);
        let observe = |schema| StatusSink::Subresource(ObservedStatus::decode(schema, &object.status()));
        let status = match origin {
            Origin::Taintsync if kind == Kind::Machine => observe(StatusSchema::Machine),
            Origin::Taintsync => observe(StatusSchema::Group),
            Origin::Custom(_) => StatusSink::Report,
            Origin::ClusterApi if mode != Mode::Instead => StatusSink::None,
            Origin::ClusterApi if object.api_version.ends_with("/v1beta1") => observe(StatusSchema::ClusterApiV1beta1),
            Origin::ClusterApi => observe(StatusSchema::ClusterApi),
        };
        let metadata = &object.metadata;
        let has_copies = mode == Mode::Instead && metadata.annotations.contains_key(INHERITED_ANNOTATION);
        let transfer = has_copies.then(|| managed_fields::transfer_to_cluster_api(kind, object)).flatten();
        let cached = Self {
            declaration: Arc::new(declaration),
            uid: metadata.uid.clone(),
            resource_version: metadata.resource_version(),
            generation: metadata.generation,
            status,
            is_being_moved: metadata.annotations.contains_key(cluster_api::DELETE_FOR_MOVE),
            has_move_label: (origin == Origin::Taintsync).then(|| metadata.labels.contains_key(cluster_api::MOVE)),
            managed_fields_transfer: transfer.map(Box::new),
        };
        (scope, cached)
    }

    /// Returns a merge patch of `metadata` that fails if the object has changed.
    pub(crate) fn build_conditional_patch(&self, mut metadata: Value) -> Value {
        metadata["resourceVersion"] = self.resource_version.to_string().into();
        json!({"metadata": metadata})
    }
}
