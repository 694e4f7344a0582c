//! A competing writer, which removes a managed taint from a Node.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use taintsync_testbed::{objects::*, wait_until};

use super::{objects::has_taint, test_cluster::TestCluster};

/// Removes `removed_taint` if the Node has it. With `changes_label`, the same write also changes a label.
pub(crate) async fn revert_taint(
    cluster: &TestCluster,
    node: &str,
    removed_taint: &str,
    changes_label: bool,
) -> Result<()> {
    wait_until("the competing writer has removed the taint", async || {
        let current = cluster.get_node(node).await?;
        if !has_taint(&current, removed_taint) {
            return Ok(());
        }
        let version = &current["metadata"]["resourceVersion"];
        let others: Vec<_> =
            taints_of(&current).iter().filter(|each| *each != removed_taint).map(|each| taint(each)).collect();
        let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"taints": others}});
        let patch = if changes_label { patch.with(labelled("round", version.clone())) } else { patch };
        cluster.patch(&node_path(node), &patch).await.map(drop)
    })
    .await
}

/// Removes the taint from the Machine's Node each time it is restored, until the Machine reports `Contested`.
pub(crate) async fn revert_until_contested(
    (management, workload): (&TestCluster, &TestCluster),
    machine: &Value,
    removed_taint: &str,
    changes_label: bool,
) -> Result<()> {
    let (node, request_offset) = (name(machine), workload.request_count());
    wait_until("the Machine reports Contested", async || {
        revert_taint(workload, node, removed_taint, changes_label).await?;
        let writes = workload.requests_since(request_offset, "PATCH", &node_path(node)).len();
        assert!(writes <= 20, "{writes} writes were reverted, and the Machine does not report Contested");
        ensure!(reason(&management.get(&path_of(machine)).await?) == Some("Contested"), "{writes} writes so far");
        Ok(())
    })
    .await
}
