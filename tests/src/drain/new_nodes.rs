//! A Node's Pods are listed before it gets a NoExecute taint, even if it is initializing.

use super::*;

#[tokio::test]
async fn a_new_node_is_drained_only_if_it_has_pods() -> Result<()> {
    run_test_cases![
        a_startup_taint_does_not_skip_the_drain,
        daemon_set_pods_alone_need_no_drain,
        a_nominated_pod_delays_the_taint,
        a_one_time_taint_that_would_need_a_drain_is_skipped,
    ]
}

async fn a_startup_taint_does_not_skip_the_drain(case: TestCase) -> Result<()> {
    case.apply_all([case.unpooled_node("a", &[]), case.unpooled_node("spare", &[])]).await?;
    let web = deploy_with_closed_pdb(&case, &["a", "a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    let join_patch = labelled("pool", case.full_name("pool")).with(json!({"spec": {"taints": [taint(STARTUP)]}}));
    case.patch_node("a", &join_patch).await?;
    case.wait_for_node_taints("a", &[STARTUP, QUEUED, DRAINING]).await?;
    case.assert_running(&web.pods).await
}

async fn daemon_set_pods_alone_need_no_drain(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    case.deploy_daemon_set(daemon_set("agent")).await?;
    case.wait_for_case_pods("agent", 1, is_ready).await?;
    // It keeps the Node initializing, however long the list of its Pods takes.
    case.edit_taints(&case.full_name("a"), |taints| taints.push(taint(STARTUP))).await?;
    case.wait_until_idle().await?;
    run_rollout(&case, &["a"]).await?;
    assert!(!case.has_ever_had_taint("a", DRAINING).await?);
    Ok(())
}

async fn a_nominated_pod_delays_the_taint(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    // The default scheduler would bind the Pod, or clear its nomination.
    let unbound = pod("nominated", "nominated", "").with(json!({"spec": {"schedulerName": "manual"}}));
    let nominated = case.apply_in_namespace(unbound).await?;
    let nomination = json!({"status": {"nominatedNodeName": case.full_name("a")}});
    case.patch(&format!("{}/status", path_of(&nominated)), &nomination).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_object(&node_path(&case.full_name("a")), |node| !taints_of(node).is_empty()).await?;
    case.wait_until_idle().await?;
    ensure!(!case.has_ever_had_taint("a", NO_EXECUTE).await?, "the taint would delete the Pod once it is bound");

    case.bind_pod(&nominated, "a").await?;
    case.wait_for_message(&case.pool(&[]), "Blocked", &["nominated"]).await?;
    case.assert_running(std::slice::from_ref(&nominated)).await?;
    case.delete(&path_of(&nominated)).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn a_one_time_taint_that_would_need_a_drain_is_skipped(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(deployment("web", 1), &["a"]).await?;
    case.apply_and_wait_for_message(&case.pool(&["once deadly:NoExecute"]), "Applied", &["skipped"]).await?;
    assert!(case.get_node_versions("a").await?.iter().all(|node| taints_of(node).is_empty()));
    case.assert_running(&web.pods).await
}

#[tokio::test]
async fn a_failed_pod_list_does_not_skip_a_one_time_taint() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let mut faults = [Fault::Status(500)].into_iter();
    cluster.proxy.inject_faults(move |request| request.matches("GET", "/pods").then(|| faults.next())?);
    cluster.apply_all([pool("p", &["once deadly:NoExecute"]), pooled_node("a", "p", &[])]).await?;
    cluster.wait_for_taints("a", &[NO_EXECUTE]).await.map(drop)
}
