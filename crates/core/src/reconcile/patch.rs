//! Builds the conditional JSON Patch for a Node.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use taintsync_api::names::{self, cluster_api};

use crate::model::{ManagedNodeFields, NodeView};

/// What the patch tests besides the Node's UID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precondition {
    /// The taints and the annotations that a decision reads. Unlike the resourceVersion, these survive a heartbeat.
    ManagedFields,
    /// Those and the labels, which determine the Node's declarations. For a harmful write, as the Node watch may lag.
    ManagedFieldsAndLabels,
    /// The API server compares a `test` value byte by byte with its own encoding, which escapes `&`, for example. So a
    /// test of the content can fail permanently, and this is the fallback.
    ResourceVersion,
}

/// From this count on, the API server spends more time on the taints in the patch than on the write itself.
const MANY_TAINTS: usize = 16;

pub fn has_many_taints(node: &NodeView) -> bool {
    node.managed.taints.len() >= MANY_TAINTS
}

/// Returns a JSON Patch that writes `update`, and fails if the fields of `precondition` differ from `node`.
pub fn build_patch(node: &NodeView, update: &ManagedNodeFields, precondition: Precondition) -> Value {
    let current = &node.managed;
    let op = |op: &str, path: &str, value: Value| json!({"op": op, "path": path, "value": value});
    let to_path = |key: &str| format!("/metadata/annotations/{}", key.replace('/', "~1"));
    // A drain that cordons its Node starts without a change to the taints, so only its annotation can reveal it.
    let (pending, drain) =
        (names::PENDING_TAINT.trim_prefix(names::GROUP), names::DRAIN_STATE.trim_prefix(names::GROUP));
    let domains = current.taints.iter().filter_map(|taint| taint.key.strip_suffix(pending));
    let drain_keys: Vec<_> = domains.map(|domain| format!("{domain}{drain}")).collect();
    let mut keys = BTreeSet::from([names::OWNER, cluster_api::MANAGED_TAINTS, names::TALOS_OWNED_TAINTS]);
    keys.extend(current.annotations.keys().chain(update.annotations.keys()).map(|key| &**key));
    keys.extend(drain_keys.iter().map(String::as_str));

    // A test against null passes if the field is missing.
    let mut ops = vec![op("test", "/metadata/uid", json!(node.uid))];
    if precondition == Precondition::ResourceVersion {
        ops.push(op("test", "/metadata/resourceVersion", json!(node.resource_version.to_string())));
    } else {
        ops.push(op("test", "/spec/taints", json!(Some(&current.taints).filter(|taints| !taints.is_empty()))));
    }
    if precondition == Precondition::ManagedFieldsAndLabels {
        ops.push(op("test", "/metadata/labels", json!(Some(&node.labels).filter(|labels| !labels.is_empty()))));
    }
    if update.is_cordoned != current.is_cordoned {
        // Someone else's cordon must not be recorded as ours.
        ops.push(op("test", "/spec/unschedulable", json!(current.is_cordoned.then_some(true))));
        ops.push(op("add", "/spec/unschedulable", json!(update.is_cordoned)));
    }
    if !node.has_annotations {
        ops.extend([op("test", "/metadata/annotations", Value::Null), op("add", "/metadata/annotations", json!({}))]);
    }
    for key in keys {
        if precondition != Precondition::ResourceVersion {
            ops.push(op("test", &to_path(key), json!(current.annotation(key))));
        }
        match update.annotation(key) {
            unchanged if unchanged == current.annotation(key) => {}
            Some(value) => ops.push(op("add", &to_path(key), json!(value))),
            None => ops.push(json!({"op": "remove", "path": to_path(key)})),
        }
    }
    if has_many_taints(node) && update.taints.len() == current.taints.len() {
        let changed = update.taints.iter().zip(&current.taints).enumerate().filter(|(_, (new, old))| new != old);
        ops.extend(changed.map(|(index, (new, _))| op("replace", &format!("/spec/taints/{index}"), json!(new))));
    } else if update.taints != current.taints {
        ops.push(op("add", "/spec/taints", json!(update.taints)));
    }
    ops.into()
}
