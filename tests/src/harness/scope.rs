//! Declarations in the namespace `fleet`, which a test can delete, or for a workload cluster.

use serde_json::{Value, json};
use taintsync_testbed::{
    cluster_api::CLUSTER_NAME,
    objects::{MergePatch, machine},
};

use super::objects::in_namespace;

pub(crate) const TRUST_FLEET_NAMESPACE: &str = "--trusted-namespace=fleet";

/// Moves `object` to the namespace `fleet`.
pub(crate) fn in_fleet_namespace(object: Value) -> Value {
    object.with(in_namespace("fleet"))
}

/// Sets the `clusterName` of the workload cluster from [`start_cluster_pair`](super::cluster_api::start_cluster_pair).
pub(crate) fn for_workload_cluster(declaration: Value) -> Value {
    declaration.with(json!({"spec": {"clusterName": CLUSTER_NAME}}))
}

/// A Machine for `node` with `key` in its `absentTaints`.
pub(crate) fn exempting_machine(node: &str, key: &str) -> Value {
    machine(node, &[]).with(json!({"spec": {"absentTaints": [{"key": key}]}}))
}
