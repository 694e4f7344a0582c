//! Cluster API's kinds: their `spec.taints` in `instead` mode, and our annotations on them in `beside` mode.

use serde_json::{Value, json};
use taintsync_api::{
    Kind, MachineTaint, conversion,
    names::{self, cluster_api},
    validation::{self, FieldError},
};

use super::{
    annotations::{AnnotatedTaints, decode_annotations},
    managed_fields,
    object::RawObject,
};
use crate::model::{
    Cause, Declaration, DeclarationState, DrainSettings, ExternalManager, FreezeCause, Mode, NodeTarget, ObjectRef,
    Scope, TaintSource, taint_id_list,
};

/// The labels that name a Machine's drain group, in order of precedence.
const GROUP_LABELS: [&str; 4] =
    [DEPLOYMENT_LABEL, cluster_api::POOL_NAME, "cluster.x-k8s.io/control-plane-name", "cluster.x-k8s.io/set-name"];
const DEPLOYMENT_LABEL: &str = "cluster.x-k8s.io/deployment-name";

/// Cluster API's `Cluster`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterView {
    pub scope: Scope,
    pub is_paused: bool,
    /// The label `cluster.x-k8s.io/watch-filter`.
    pub watch_filter: Option<String>,
}

impl ClusterView {
    /// Returns why nothing may be written to `scope`, whose `Cluster` is `cluster`.
    pub fn find_pause(cluster: Option<&Self>, scope: &Scope) -> Option<Cause> {
        match cluster {
            None => Some(Cause::ClusterMissing(scope.clone())),
            Some(cluster) => cluster.is_paused.then(|| Cause::ClusterPaused(scope.clone())),
        }
    }
}

impl From<&RawObject> for ClusterView {
    fn from(object: &RawObject) -> Self {
        let metadata = &object.metadata;
        Self {
            scope: Scope { namespace: metadata.namespace.clone(), cluster_name: Some(metadata.name.to_string()) },
            is_paused: object.spec()["paused"] == true || metadata.annotations.contains_key(cluster_api::PAUSED),
            watch_filter: metadata.labels.get(cluster_api::WATCH_FILTER).cloned(),
        }
    }
}

pub(super) fn decode_spec(
    declaration: &mut Declaration,
    object: &RawObject,
    spec: Value,
    mode: Mode,
) -> Vec<FieldError> {
    let kind = declaration.id.kind;
    let to_provider_id = |id: &Value| id.as_str().filter(|id| !id.is_empty()).map(String::from);
    let provider_id_list = spec["providerIDList"].as_array().into_iter().flatten();
    declaration.target = match kind {
        Kind::Machine => NodeTarget::Node { name: None, provider_id: to_provider_id(&spec["providerID"]) },
        Kind::MachinePool => NodeTarget::ProviderIds(provider_id_list.filter_map(to_provider_id).collect()),
        Kind::MachineSet | Kind::MachineDeployment => NodeTarget::Members(None),
    };
    if mode == Mode::Beside && kind == Kind::MachineDeployment {
        // It declares nothing itself. While paused it still scales, so its new Nodes must still be initialized.
        if spec["paused"] == true || declaration.is_frozen() {
            declaration.state = DeclarationState::DrainPaused;
        }
        declaration.taint_source = TaintSource::Unspecified;
        return Vec::new();
    }
    let (taints, mut errors) = decode_taints_field(kind, object, spec);
    if mode == Mode::Instead {
        declaration.taints = taints;
        declaration.taint_source = TaintSource::CopiedFromOwner(list_copied_taints(kind, object));
    } else {
        errors.extend(decode_beside(declaration, object, taints));
    }
    errors
}

fn is_control_plane(kind: Kind, object: &RawObject) -> bool {
    kind == Kind::Machine && object.metadata.labels.contains_key(cluster_api::CONTROL_PLANE)
}

/// Decodes Cluster API's own `taints` field. v1beta1 keeps it in the conversion annotation.
fn decode_taints_field(kind: Kind, object: &RawObject, spec: Value) -> (Vec<MachineTaint>, Vec<FieldError>) {
    let is_v1beta1 = object.api_version.ends_with("/v1beta1");
    let conversion_data = object.metadata.annotations.get(cluster_api::CONVERSION_DATA).filter(|_| is_v1beta1);
    let mut json = json!({"metadata": {"annotations": {cluster_api::CONVERSION_DATA: conversion_data}}});
    json["spec"] = spec;
    if let Err(error) = conversion::restore_taints(kind, &mut json) {
        return (Vec::new(), vec![FieldError::new("metadata.annotations", error.to_string())]);
    }
    let parent = kind.taints_parent();
    let taints = &parent.iter().fold(&json, |value, field| &value[field])["taints"];
    if taints.is_null() || *taints == json!([]) {
        return (Vec::new(), Vec::new());
    }
    let mut checked = validation::spec(Kind::Machine, json!({"taints": taints}), is_control_plane(kind, object));
    for error in &mut checked.errors {
        error.path = error.path.replacen("spec", &parent.join("."), 1);
    }
    (checked.spec.taints, checked.errors)
}

/// Lists the entries copied from the owner's template: by us (our annotation), or by Cluster API (`managedFields`).
fn list_copied_taints(kind: Kind, object: &RawObject) -> String {
    let by_cluster_api = managed_fields::list_cluster_api_taints(kind, object);
    let by_us = object.metadata.annotations.get(names::INHERITED_ANNOTATION);
    taint_id_list::format(by_us.into_iter().chain([&by_cluster_api]).flat_map(|list| taint_id_list::parse(list)))
}

/// Decodes a Machine or MachinePool in `beside` mode. Cluster API manages `their_taints`.
fn decode_beside(
    declaration: &mut Declaration,
    object: &RawObject,
    their_taints: Vec<MachineTaint>,
) -> Vec<FieldError> {
    let (kind, metadata) = (declaration.id.kind, &object.metadata);
    let AnnotatedTaints { taints, rollout, errors } =
        decode_annotations(&metadata.annotations, is_control_plane(kind, object));
    let group_label = match kind {
        Kind::MachinePool => Some((cluster_api::POOL_NAME, &*metadata.name)),
        _ => GROUP_LABELS.into_iter().find_map(|key| Some((key, metadata.labels.get(key)?.as_str()))),
    };
    let group = group_label.map(|(key, value)| format!("{key}={value}").into());
    declaration.drain = Some(DrainSettings { group, rollout });
    let is_in_pool = group_label.is_some_and(|(key, _)| key == cluster_api::POOL_NAME);
    declaration.external_manager = Some(ExternalManager { taints: their_taints, overwrites_taints: is_in_pool });
    if kind == Kind::Machine {
        // MachineSets are not watched in this mode, so the label links the Machine to its MachineDeployment.
        let (kind, origin) = (Kind::MachineDeployment, declaration.id.origin);
        let name = metadata.labels.get(DEPLOYMENT_LABEL);
        declaration.owner = name.map(|name| ObjectRef { kind, origin, name: name.as_str().into() });
    }
    if metadata.deletion_timestamp.is_some() {
        declaration.state = DeclarationState::Frozen(FreezeCause::BeingDeleted(declaration.id.clone()));
    }
    match taints {
        Some(taints) => declaration.taints = taints,
        None => declaration.taint_source = TaintSource::Unspecified,
    }
    errors
}
