//! URL paths, merge patches, Nodes and declarations.

use serde_json::{Value, json};

/// The collection of Nodes.
pub const NODES: &str = "/api/v1/nodes";

const CLUSTER_SCOPED_KINDS: [&str; 10] = [
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "Namespace",
    "Node",
    "PersistentVolume",
    "RuntimeClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
];

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An object's name.
pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// The URL path of an object's collection. The namespace defaults to `default`.
pub fn collection_of(object: &Value) -> String {
    let (version, kind) = (text(&object["apiVersion"]), text(&object["kind"]));
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
    let namespace =
        if CLUSTER_SCOPED_KINDS.contains(&kind) { String::new() } else { format!("namespaces/{namespace}/") };
    let plural = format!("{kind}s").to_lowercase().replace("policys", "policies").replace("classs", "classes");
    format!("/{root}/{version}/{namespace}{plural}")
}

/// The URL path of an object.
pub fn path_of(object: &Value) -> String {
    format!("{}/{}", collection_of(object), name(object))
}

/// The URL path of a Node.
pub fn node_path(name: &str) -> String {
    format!("{NODES}/{name}")
}

/// JSON merge patch.
pub trait MergePatch {
    /// Merges `patch` into `self`. A null value removes the field.
    #[must_use]
    fn with(self, patch: Value) -> Value;
}

impl MergePatch for Value {
    fn with(self, patch: Value) -> Value {
        let Value::Object(patch) = patch else { return patch };
        let mut fields = if let Value::Object(fields) = self { fields } else { <_>::default() };
        for (name, value) in patch {
            let merged = fields.remove(&name).unwrap_or_default().with(value);
            fields.extend((!merged.is_null()).then_some((name, merged)));
        }
        fields.into()
    }
}

/// A merge patch that sets an annotation.
pub fn annotated(name: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"annotations": {name: value.into()}}})
}

/// A merge patch that sets a label.
pub fn labelled(name: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"labels": {name: value.into()}}})
}

/// An object with nothing but a name.
pub fn object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

/// A taint on a Node, from `key=value:Effect`.
pub fn taint(text: &str) -> Value {
    let (pair, effect) = text.split_once(':').unwrap_or((text, ""));
    let (key, value) = pair.split_once('=').map_or((pair, None), |(key, value)| (key, Some(value)));
    json!({"key": key, "effect": effect}).with(json!({"value": value}))
}

/// A declaration's taint list, or null if empty. An entry with the prefix `once ` is `OnInitialization`; others are
/// `Always`.
pub fn declared(entries: &[&str]) -> Value {
    let entry = |text: &&str| match text.strip_prefix("once ") {
        Some(text) => taint(text).with(json!({"propagation": "OnInitialization"})),
        None => taint(text).with(json!({"propagation": "Always"})),
    };
    if entries.is_empty() { Value::Null } else { entries.iter().map(entry).collect() }
}

/// A Ready Node with allocatable capacity.
pub fn node(name: &str, taints: &[&str]) -> Value {
    let capacity = json!({"cpu": "8", "memory": "32Gi", "pods": "110"});
    object("v1", "Node", name).with(json!({
        "spec": {"taints": taints.iter().map(|text| taint(text)).collect::<Vec<_>>()},
        "status": {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]},
    }))
}

/// A Node with the label that [`pool`] selects.
pub fn pooled_node(name: &str, pool: &str, taints: &[&str]) -> Value {
    node(name, taints).with(json!({"metadata": {"labels": {"pool": pool}}}))
}

/// A Machine for the Node of the same name.
pub fn machine(name: &str, taints: &[&str]) -> Value {
    object("taintsync.dev/v1beta2", "Machine", name)
        .with(json!({"spec": {"nodeName": name, "taints": declared(taints)}}))
}

/// A group that selects the label `pool=<name>`.
pub fn group(kind: &str, name: &str, taints: &[&str]) -> Value {
    let selector = if kind == "MachinePool" { "nodeSelector" } else { "selector" };
    let spec = json!({selector: {"matchLabels": {"pool": name}}, "template": {"spec": {"taints": declared(taints)}}});
    object("taintsync.dev/v1beta2", kind, name).with(json!({"spec": spec}))
}

/// A MachinePool that selects the label `pool=<name>`.
pub fn pool(name: &str, taints: &[&str]) -> Value {
    group("MachinePool", name, taints)
}

/// A Node's taints, as `key=value:Effect`.
pub fn taints_of(node: &Value) -> Vec<String> {
    let taints = node["spec"]["taints"].as_array().into_iter().flatten();
    let write = |taint: &Value| {
        let value = taint["value"].as_str().map_or_default(|value| format!("={value}"));
        format!("{}{value}:{}", text(&taint["key"]), text(&taint["effect"]))
    };
    taints.map(write).collect()
}

/// A declaration's `TaintsApplied` condition, or null.
pub fn condition(object: &Value) -> &Value {
    let status = &object["status"];
    let lists = [&status["conditions"], &status["v1beta2"]["conditions"]];
    lists
        .into_iter()
        .filter_map(Value::as_array)
        .flatten()
        .find(|each| each["type"] == "TaintsApplied")
        .unwrap_or(&Value::Null)
}

/// The reason that a declaration reports for its current generation.
pub fn reason(object: &Value) -> Option<&str> {
    let condition = condition(object);
    condition["reason"].as_str().filter(|_| condition["observedGeneration"] == object["metadata"]["generation"])
}
