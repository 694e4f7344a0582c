//! A competing writer keeps reverting a write. The backoff is per taint, and resets only when the conflict ends.

use crate::harness::{
    cluster_api::{CLUSTER_NAME, kubeconfig_secret, start_cluster_pair},
    competing_writer::{revert_taint, revert_until_contested},
    scope::*,
    *,
};

const CONTESTED: &str = "fought:NoSchedule";
const UNCONTESTED: &str = "calm:NoSchedule";

#[tokio::test]
async fn a_competing_writer_that_also_changes_a_label_causes_a_backoff() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let machine = machine("a", &[CONTESTED]);
    cluster.apply_all([node("a", &[]), machine.clone()]).await?;
    revert_until_contested((&cluster, &cluster), &machine, CONTESTED, true).await?;
    cluster.wait_for_reason(&machine, "Applied").await?;
    assert_eq!(cluster.get_taints("a").await?, [CONTESTED]);
    Ok(())
}

#[tokio::test]
async fn a_write_conflict_on_one_taint_does_not_delay_another() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let machine = machine("a", &[CONTESTED, UNCONTESTED]);
    cluster.apply_all([node("a", &[]), machine.clone()]).await?;
    revert_until_contested((&cluster, &cluster), &machine, CONTESTED, false).await?;

    // A backoff may expire at that moment, but each is longer than the previous one.
    for _ in 0..3 {
        cluster.edit_taints("a", Vec::clear).await?;
        if !has_taint(&cluster.wait_for_object(&node_path("a"), |node| has_taint(node, UNCONTESTED)).await?, CONTESTED)
        {
            return Ok(());
        }
    }
    anyhow::bail!("{UNCONTESTED} was only restored together with {CONTESTED}")
}

#[tokio::test]
async fn a_new_kubeconfig_for_the_same_cluster_keeps_the_backoff() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    let machine = for_workload_cluster(machine("a", &[CONTESTED]));
    workload.create(&node("a", &[])).await?;
    management.apply(&machine).await?;
    revert_until_contested((&management, &workload), &machine, CONTESTED, false).await?;

    let (mut rotated, request_offset) =
        (workload.proxy.route_kubeconfig(workload.control_plane().kubeconfig()), workload.request_count());
    rotated["users"][0]["user"]["as"] = "rotated".into();
    rotated["users"][0]["user"]["as-groups"] = json!(["system:masters"]);
    management.apply(&kubeconfig_secret(CLUSTER_NAME, &rotated)).await?;
    wait_until_true("the new kubeconfig is in use", async || {
        !workload.requests_since(request_offset, "WATCH", NODES).is_empty()
    })
    .await?;
    for _ in 0..6 {
        revert_taint(&workload, "a", CONTESTED, false).await?;
        wait_until_idle(&management, &workload, for_workload_cluster).await?;
    }
    let writes = workload.requests_since(request_offset, "PATCH", "/nodes/a").len();
    assert!(writes <= 4, "the taint was restored {writes} times with no backoff");
    Ok(())
}
