//! A controller that takes over during a drain skips no wait.

use super::*;

const LEADER_ELECTION_FLAGS: [&str; 4] = [
    "--leader-elect",
    "--leader-elect-lease-duration=4s",
    "--leader-elect-renew-deadline=3s",
    "--leader-elect-retry-period=200ms",
];

/// Replaces the controller while an evicted Pod is still terminating, and again while the last replacement is starting.
async fn replace_controller_during_drain(
    case: &TestCase,
    mut replace_controller: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    let web = case
        .deploy_pinned_workload(replica_set("web", 2).with(in_template(stuck_terminating(true))), &["a", "a"])
        .await?;
    allow_on_node(case, "web", "spare").await?;
    let api = case.deploy_workload(deployment("api", 1), &["b"]).await?;
    case.make_replacements_unready(&web).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    let first = case.wait_for_unready_pods("web", 1).await?.remove(0);
    case.add_to_pool("b").await?;

    replace_controller().await?;
    case.wait_until_idle().await?;
    assert_eq!(case.count_evictions("web"), 1, "the first replacement is not Ready");
    case.set_pod_state(&first, PodState::Ready).await?;
    case.wait_for_case_pods("web", 2, is_terminating).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    for pod in &web.pods {
        case.patch(&path_of(pod), &stuck_terminating(false)).await?;
    }
    wait_until_deleted_from(case, "web", "a").await?;
    let last = case.wait_for_unready_pods("web", 1).await?.remove(0);

    // No Pod is left on the Node, so only the annotation records the open disruption.
    replace_controller().await?;
    case.assert_running(&api.pods).await?;
    assert_still_draining(case, "a").await?;
    case.wait_for_message(&case.pool(&[]), "RollingOut", &[]).await?;
    case.set_pod_state(&last, PodState::Ready).await?;
    wait_until_applied(case, &["a", "b"]).await?;
    assert!(
        case.find_pod_event_version(&last, |event| is_ready(&event["object"])).await?
            < case.find_taint_version("b", DRAINING).await?
    );
    assert_eq!(web.get_min_ready_count().await?, 1);
    Ok(())
}

/// The controller is killed between an eviction and its reply, so the next one has only what was written before.
async fn kill_controller_during_eviction(case: &TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 2), &["a", "a"]).await?;
    case.make_replacements_unready(&web).await?;
    let mut controller = case.start_controller(&[]).await?;
    let eviction = case.proxy.block_requests(|request| request.matches("POST", "/eviction"));
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    eviction.wait_for_request().await?;
    controller.kill();
    let path = case.eviction_requests("web").remove(0).path;
    let pod = web.pods.iter().find(|pod| path.contains(name(pod))).context("the eviction is for no Pod of web")?;
    case.send_request(http::Method::POST, &path, "application/json", &object("policy/v1", "Eviction", name(pod)))
        .await?;
    case.wait_for_unready_pods("web", 1).await?;
    case.wait_for_case_pods("web", 0, is_terminating).await?;
    drop(eviction);

    let _controller = case.start_controller(&[]).await?;
    case.assert_running(&case.wait_for_case_pods("web", 1, is_ready).await?).await?;
    case.make_replacements_ready(&web).await?;
    wait_until_applied(case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 1);
    Ok(())
}

/// An autoscaler may delete the emptied Node, and with it the record of its disruption.
async fn delete_node_during_disruption(case: &TestCase) -> Result<()> {
    case.create_nodes(&["a", "empty"], &["b", "spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 2), &["a", "b"]).await?;
    case.make_replacements_unready(&web).await?;
    let mut controller = case.start_controller(&[]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    let replacement = case.wait_for_unready_pods("web", 1).await?.remove(0);
    wait_until_deleted_from(case, "web", "a").await?;
    case.delete(&node_path(&case.full_name("a"))).await?;
    case.wait_for_message(&case.pool(&[]), "RollingOut", &[&case.full_name("empty"), name(&replacement)]).await?;
    case.wait_for_object(&node_path(&case.full_name("empty")), |node| annotation(node, DRAIN_STATE).is_some()).await?;

    controller.kill();
    let _controller = case.start_controller(&[]).await?;
    case.add_to_pool("b").await?;
    case.wait_for_object(&node_path(&case.full_name("b")), |node| has_taint(node, QUEUED)).await?;
    case.wait_until_idle().await?;
    assert_eq!(case.count_evictions("web"), 1, "the first replacement is not Ready");
    case.make_replacements_ready(&web).await?;
    wait_until_applied(case, &["b", "empty"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_restart_skips_no_wait() -> Result<()> {
    let shared = SharedCluster::start().await?;
    kill_controller_during_eviction(&shared.create_test_case().await?).await?;
    delete_node_during_disruption(&shared.create_test_case().await?).await?;
    let case = shared.create_test_case().await?;
    let mut controller = case.start_controller(&[]).await?;
    replace_controller_during_drain(&case, async || {
        controller.kill();
        controller = case.start_controller(&[]).await?;
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_failover_skips_no_wait() -> Result<()> {
    let shared = SharedCluster::start().await?;
    let case = shared.create_test_case().await?;
    let mut leader = case.start_controller(&LEADER_ELECTION_FLAGS).await?;
    leader.wait_for_log("leading").await?;
    let mut standbys = vec![case.start_controller(&LEADER_ELECTION_FLAGS).await?];
    replace_controller_during_drain(&case, async || {
        leader.kill();
        leader = standbys.remove(0);
        leader.wait_for_log("leading").await?;
        standbys.push(case.start_controller(&LEADER_ELECTION_FLAGS).await?);
        Ok(())
    })
    .await
}
