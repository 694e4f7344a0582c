//! Validates `taintsync.dev` objects and Nodes.

use serde_json::Value;
use taintsync_api::{
    Kind, conversion, hint,
    names::{self, API_VERSION, cluster_api},
    validation::{self, FieldError},
};

use super::taints::truncate_list;

const TOP_LEVEL_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];
const V1BETA2_FIELDS: [&str; 5] = ["taints", "absentTaints", "lift", "template", "rollout"];
const METADATA_FIELDS: [&str; 15] = [
    "name",
    "namespace",
    "labels",
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// The annotations that declare taints on Cluster API's objects.
pub(crate) const TAINT_ANNOTATIONS: [&str; 3] =
    [names::TAINTS_ANNOTATION, names::ONE_TIME_ANNOTATION, names::ROLLOUT_ANNOTATION];

/// Checks the name and the labels of a Node. A misplaced label would be planned as removed.
pub(crate) fn check_node(node: &Value) -> Vec<FieldError> {
    let mut errors = find_unknown_fields(node, "", &TOP_LEVEL_FIELDS);
    errors.extend((node["kind"] != "Node").then(|| FieldError::new("kind", "is not known; write Node")));
    errors.extend(check_metadata(&node["metadata"]));
    for (key, value) in list_fields(&node["metadata"]["labels"]) {
        let message = value.as_str().and_then(|value| validation::label(key, value).err());
        errors.extend(message.map(|message| FieldError::new(format!("metadata.labels.{key}"), message)));
    }
    errors
}

/// Validates a `taintsync.dev` object, and converts it to v1beta2.
pub(crate) fn check_native_object(object: &mut Value) -> Vec<FieldError> {
    let check_choice = |field: &str, choices: &[&str]| {
        let actual = object[field].as_str().unwrap_or_default();
        let message = if actual.is_empty() { "is required".into() } else { format!("{actual:?} is not known") };
        (!choices.contains(&actual))
            .then(|| FieldError::new(field, format!("{message}; {}", hint::suggest_choice(actual, choices))))
    };
    let mut errors = Vec::from_iter(check_choice("apiVersion", &[API_VERSION, conversion::V1BETA1]));
    errors.extend(check_choice("kind", &Kind::ALL.map(Kind::as_str)));
    let Some(kind) = object["kind"].as_str().and_then(Kind::named).filter(|_| errors.is_empty()) else { return errors };
    if object["apiVersion"] == conversion::V1BETA1 {
        let message = format!("v1beta1 has no such field; use {API_VERSION}");
        let present = V1BETA2_FIELDS.into_iter().filter(|field| !object["spec"][field].is_null());
        errors.extend(present.map(|field| FieldError::new(format!("spec.{field}"), &message)));
    }
    if let Err(error) = conversion::convert_json(object, API_VERSION) {
        return vec![FieldError::new("metadata.annotations", error.to_string())];
    }
    errors.extend(find_unknown_fields(object, "", &TOP_LEVEL_FIELDS));
    errors.extend(check_metadata(&object["metadata"]));
    let control_plane = !object["metadata"]["labels"][cluster_api::CONTROL_PLANE].is_null();
    let mut spec = object["spec"].clone();
    for parent in ["", "/template/spec"] {
        for name in ["taints", "absentTaints", "lift"] {
            if let Some(list) = spec.pointer_mut(&format!("{parent}/{name}")) {
                truncate_list(list);
            }
        }
    }
    errors.extend(validation::spec(kind, spec, control_plane).errors);
    errors
}

fn list_fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn find_unknown_fields(object: &Value, prefix: &str, known: &[&str]) -> Vec<FieldError> {
    let unknown = list_fields(object).map(|(name, _)| name).filter(|name| !known.contains(&name.as_str()));
    let error = |name: &String| {
        let hint = Some(hint::suggest_choice(name, known)).filter(|hint| hint.ends_with('?'));
        let hint = hint.as_deref().unwrap_or("check its indentation");
        FieldError::new(format!("{prefix}{name}"), format!("unknown field; {hint}"))
    };
    unknown.map(error).collect()
}

fn check_metadata(metadata: &Value) -> Vec<FieldError> {
    let mut errors = find_unknown_fields(metadata, "metadata.", &METADATA_FIELDS);
    for field in ["name", "namespace"] {
        let message = match &metadata[field] {
            Value::Null if field == "name" => "is required",
            Value::Null => continue,
            Value::String(name) if validation::is_dns_name(name) => continue,
            Value::String(_) => "use lower-case letters, digits, '-' and '.', with a letter or digit at each end",
            _ => "must be a string; put it in quotes",
        };
        errors.push(FieldError::new(format!("metadata.{field}"), message));
    }
    for map in ["labels", "annotations"] {
        if !metadata[map].is_null() && !metadata[map].is_object() {
            errors.push(FieldError::new(format!("metadata.{map}"), "must be a map of strings"));
        }
        errors.extend(check_string_values(&metadata[map], &format!("metadata.{map}")));
    }
    errors
}

pub(super) fn check_string_values(map: &Value, path: &str) -> Vec<FieldError> {
    let names = list_fields(map).filter(|(_, value)| !value.is_string());
    names.map(|(name, _)| FieldError::new(format!("{path}.{name}"), "must be a string; put it in quotes")).collect()
}
