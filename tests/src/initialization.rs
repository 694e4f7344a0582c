//! New Nodes: the startup taint, and one-time taints.

use crate::harness::*;

#[tokio::test]
async fn no_pod_is_scheduled_between_the_startup_taint_and_the_declared_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (_controller, _scheduler) = (cluster.start_controller(&[]).await?, cluster.control_plane().start_scheduler()?);
    let history = History::record(&cluster, NODES).await?;
    let plain = pod("plain", "app", "");
    cluster.apply_all([machine("a", &["gpu:NoSchedule"]), plain.clone()]).await?;
    let is_unschedulable_for = |text: &'static str| {
        move |pod: &Value| {
            pod["status"]["conditions"][0]["message"].as_str().is_some_and(|message| message.contains(text))
        }
    };
    cluster.wait_for_object(&path_of(&plain), is_unschedulable_for("no nodes available")).await?;

    cluster.control_plane().kubelet_client("a").await?.create(&node("a", &[STARTUP])).await?;
    let tolerant =
        pod("tolerant", "app", "").with(json!({"spec": {"tolerations": [{"key": "gpu", "operator": "Exists"}]}}));
    cluster.create(&tolerant).await?;
    cluster.wait_for_object(&path_of(&tolerant), |pod| pod["spec"]["nodeName"] == "a").await?;
    cluster.wait_for_object(&path_of(&plain), is_unschedulable_for("untolerated taint")).await?;
    assert_eq!(history.get_initialized_taint_lists("a").await?, ["gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_one_time_taint_that_an_agent_removed_stays_off_after_a_restart() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[STARTUP])).await?;
    cluster.apply_and_wait(&machine("a", &["once driver:NoSchedule"]), "Applied").await?;
    let node = cluster.wait_for_taints("a", &["driver:NoSchedule"]).await?;
    assert_eq!(annotation(&node, MANAGED_TAINTS), Some(""));
    let request_offset = cluster.request_count();
    cluster.edit_taints("a", Vec::clear).await?;
    cluster.wait_until_idle().await?;
    drop(controller);
    let _controller = cluster.start_controller(&[]).await?;
    cluster.assert_no_writes_since(request_offset).await?;
    assert_eq!(cluster.get_taints("a").await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_one_time_taint_added_to_a_group_reaches_only_the_next_new_node() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&pooled_node("old", "p", &[])).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    let before = cluster.get_node("old").await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule", "once driver:NoSchedule"]), "Applied").await?;
    cluster.create(&pooled_node("new", "p", &[STARTUP])).await?;
    cluster.wait_for_taints("new", &["gpu:NoSchedule", "driver:NoSchedule"]).await?;
    assert_eq!(cluster.get_node("old").await?, before);
    Ok(())
}

#[tokio::test]
async fn a_first_install_skips_one_time_taints_on_old_nodes_and_reports_it() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&node("a", &[])).await?;
    let _controller = cluster.start_controller(&["--initialization-window=0s"]).await?;
    let message =
        cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule", "once driver:NoExecute"]), "Applied").await?;
    assert_contains(&message, "driver:NoExecute was skipped on Node a");
    assert_eq!(cluster.get_taints("a").await?, ["gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_node_that_registers_again_gets_all_its_taints_and_no_write_meant_for_the_old_one() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    cluster
        .apply_all([machine("a", &["gpu:NoSchedule", "once driver:NoSchedule"]), pool("old", &["stale:NoSchedule"])])
        .await?;
    cluster.wait_until_idle().await?;

    // The two Nodes differ only in UID and labels, so only the patch's UID test can reject the write.
    let write = cluster.proxy.block_requests(|request| request.matches("PATCH", "/nodes/a"));
    cluster.create(&pooled_node("a", "old", &[STARTUP])).await?;
    write.wait_for_request().await?;
    cluster.delete(&node_path("a")).await?;
    cluster.create(&node("a", &[STARTUP])).await?;
    drop(write);
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "driver:NoSchedule"]).await?;
    assert_eq!(history.get_initialized_taint_lists("a").await?, ["gpu:NoSchedule driver:NoSchedule"]);
    assert!(history.get_taint_lists("a").await?.iter().all(|list| !list.contains("stale")));

    cluster.delete(&node_path("a")).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "driver:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn the_startup_taint_stays_on_a_node_that_nothing_selects() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[STARTUP])).await?;
    assert_contains(&cluster.wait_for_event("a", "NotCovered").await?, "Warning the startup taint stays");
    cluster.assert_no_writes_since(0).await
}

#[tokio::test]
async fn a_node_that_awaits_its_provider_id_is_not_initialized_without_its_machine() -> Result<()> {
    const CLOUD: &str = "node.cloudprovider.kubernetes.io/uninitialized:NoSchedule";
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    let own =
        machine("m", &["once driver:NoSchedule"]).with(json!({"spec": {"nodeName": null, "providerID": "cloud://1"}}));
    cluster.apply_all([own, pooled_node("a", "p", &[CLOUD, STARTUP])]).await?;
    let message = cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "WaitingForNode").await?;
    assert_contains(&message, "may belong to Machine/m");

    cluster.patch(&node_path("a"), &json!({"spec": {"providerID": "cloud://1"}})).await?;
    cluster.wait_for_taints("a", &[CLOUD, "driver:NoSchedule", "gpu:NoSchedule"]).await?;
    assert_eq!(history.get_initialized_taint_lists("a").await?.len(), 1);
    Ok(())
}
