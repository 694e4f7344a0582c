//! Well-known taints, and accessors for objects as JSON.

use serde_json::{Value, json};
use taintsync_testbed::objects::taints_of;

pub(crate) const STARTUP: &str = "taintsync.dev/uninitialized:NoSchedule";
pub(crate) const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane:NoSchedule";
/// The taint of a queued Node, which a draining one keeps.
pub(crate) const QUEUED: &str = "taintsync.dev/pending:PreferNoSchedule";
/// The additional taint of a draining Node, unless it is cordoned.
pub(crate) const DRAINING: &str = "taintsync.dev/pending:NoSchedule";
pub(crate) const OUTDATED: &str = "node.cluster.x-k8s.io/outdated-revision:PreferNoSchedule";

pub(crate) fn has_taint(node: &Value, taint: &str) -> bool {
    taints_of(node).iter().any(|own| own == taint)
}

pub(crate) fn annotation<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][name].as_str()
}

pub(crate) fn in_namespace(name: &str) -> Value {
    json!({"metadata": {"namespace": name}})
}

pub(crate) fn resource_version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}
