//! No eviction violates a PDB, and a PDB that can never allow one blocks only its own Node.

use super::*;

#[tokio::test]
async fn pdbs_are_respected() -> Result<()> {
    run_test_cases![
        forty_pods_under_a_pdb_that_allows_one_disruption_need_at_most_two_requests_each,
        a_pdb_that_allows_two_disruptions_gets_two_concurrent_evictions,
        a_timed_toleration_under_a_pdb_blocks_until_no_schedule_is_declared_too,
        a_pdb_applies_to_a_machines_own_taint,
        a_pdb_applies_to_a_node_that_registers_again,
        a_pdb_that_needs_every_replica_blocks_only_its_node,
        a_sync_failed_pdb_blocks_only_its_node,
        the_message_for_an_unready_pod_names_the_unhealthy_pod_eviction_policy,
        a_webhook_that_denies_an_eviction_is_quoted,
    ]
}

async fn forty_pods_under_a_pdb_that_allows_one_disruption_need_at_most_two_requests_each(
    case: TestCase,
) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(deployment("web", 40), &["a"; 40]).await?;
    case.create_pdb("web", 39).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    // A single wait for all 40 evictions would time out on a busy machine.
    for count in 1..=40 {
        wait_until_true("another Pod is evicted", async || case.count_evictions("web") >= count).await?;
    }
    run_rollout(&case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 39);
    for pod in &web.pods {
        let requests = case.eviction_requests(name(pod)).len();
        assert!((1..=2).contains(&requests), "{requests} requests for {}", name(pod));
    }
    Ok(())
}

async fn a_pdb_that_allows_two_disruptions_gets_two_concurrent_evictions(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 4), &["a"; 4]).await?;
    case.make_replacements_unready(&web).await?;
    case.create_pdb("web", 2).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_unready_pods("web", 2).await?;
    case.make_replacements_ready(&web).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 2);
    Ok(())
}

/// Asserts that both Pods of `web` stay on Node `a` while their PDB is closed, and are then evicted one at a time.
async fn assert_pdb_is_respected(case: &TestCase, web: &Workload, declaration: &Value) -> Result<()> {
    case.apply_and_wait_for_message(declaration, "RollingOut", &[&case.full_name("a"), "web-pdb"]).await?;
    case.wait_for_object(&node_path(&case.full_name("a")), |node| has_taint(node, DRAINING)).await?;
    case.assert_running(&web.pods).await?;
    assert!(!case.has_ever_had_taint("a", NO_EXECUTE).await?);
    open_pdb(case, "web").await?;
    case.wait_for_message(declaration, "Applied", &[]).await?;
    assert_eq!((case.count_evictions("web"), web.get_min_ready_count().await?), (2, 2));
    Ok(())
}

async fn a_timed_toleration_under_a_pdb_blocks_until_no_schedule_is_declared_too(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = deploy_app_with_closed_pdb(&case, "web", timed_toleration(1), &["a", "a"]).await?;
    assert_contains(&assert_blocked_by(&case, &web.pods[0]).await?, "NoSchedule");
    assert_pdb_is_respected(&case, &web, &case.pool(&[NO_EXECUTE, "deadly:NoSchedule"])).await?;
    wait_for_ready_pods_on(&case, "web", 2, "spare").await.map(drop)
}

async fn a_pdb_applies_to_a_machines_own_taint(case: TestCase) -> Result<()> {
    case.create_nodes(&[], &["a", "spare"]).await?;
    assert_pdb_is_respected(
        &case,
        &deploy_with_closed_pdb(&case, &["a", "a"]).await?,
        &machine(&case.full_name("a"), &[NO_EXECUTE]),
    )
    .await
}

async fn a_pdb_applies_to_a_node_that_registers_again(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = deploy_with_closed_pdb(&case, &["a", "a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    case.delete(&node_path(&case.full_name("a"))).await?;
    case.create(&case.pool_node("a", &[STARTUP])).await?;
    assert_pdb_is_respected(&case, &web, &case.pool(&[NO_EXECUTE])).await
}

/// Asserts that `pdb_name` blocks Node `a`, which is first in the queue, and that Node `b` is drained meanwhile.
async fn assert_pdb_blocks_only_node_a(case: &TestCase, pod: &Value, pdb_name: &str) -> Result<String> {
    case.deploy_workload(deployment("api", 1), &["b"]).await?;
    assert_plan_is_blocked(case, pdb_name).await?;
    let parts = [&case.full_name("a"), name(pod), pdb_name];
    let message = case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &parts).await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.assert_running(std::slice::from_ref(pod)).await?;
    assert!(!case.has_ever_had_taint("a", DRAINING).await?);
    Ok(message)
}

async fn a_pdb_that_needs_every_replica_blocks_only_its_node(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b"], &["spare"]).await?;
    let web = case.deploy_workload(deployment("web", 1), &["a"]).await?;
    case.create_pdb("web", 1).await?;
    assert_pdb_blocks_only_node_a(&case, &web.pods[0], "web-pdb").await?;
    case.patch(&path_of(&web.object), &json!({"spec": {"replicas": 2}})).await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 1);
    Ok(())
}

async fn a_sync_failed_pdb_blocks_only_its_node(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b"], &["spare"]).await?;
    let pod = case.run_bare_pod("database", "a", create_custom_owner(&case).await?).await?;
    // `maxUnavailable` needs an owner with a scale subresource.
    let spec = json!({"spec": {"minAvailable": null, "maxUnavailable": 1}});
    let invalid = case.apply_in_namespace(pdb("database", 0).with(named("database-pdb")).with(spec)).await?;
    case.wait_for_object(&path_of(&invalid), |pdb| pdb["status"]["conditions"][0]["reason"] == "SyncFailed").await?;
    assert_contains(&assert_pdb_blocks_only_node_a(&case, &pod, "database-pdb").await?, "SyncFailed");
    case.apply_pdb("database", 0).await?;
    wait_until_applied(&case, &["a", "b"]).await
}

async fn the_message_for_an_unready_pod_names_the_unhealthy_pod_eviction_policy(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let unready = deployment("web", 2).with(in_template(PodState::Unready.annotation()));
    let mut web = case.deploy_workload(unready, &["a", "spare"]).await?;
    web.pods.retain(|pod| node_of(pod) == case.full_name("a"));
    backdate_unready_pod(&case, &web.pods[0], 600).await?;
    let web_pdb = case.create_pdb("web", 1).await?;
    case.apply_and_wait_for_message(
        &case.pool(&[NO_EXECUTE]),
        "RollingOut",
        &[name(&web.pods[0]), "unhealthyPodEvictionPolicy"],
    )
    .await?;
    case.assert_running(&web.pods).await?;
    case.patch(&path_of(&web_pdb), &json!({"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}})).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn a_webhook_that_denies_an_eviction_is_quoted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.deploy_workload(deployment("guarded", 1), &["a"]).await?;
    case.proxy.inject_faults(|request| request.matches("POST", "/pods/guarded-").then_some(Fault::Denied(429)));
    case.apply_and_wait_for_message(
        &case.pool(&[NO_EXECUTE]),
        "RollingOut",
        &["guarded-", "admission webhook \"test\" denied"],
    )
    .await?;
    case.proxy.clear_faults();
    wait_until_applied(&case, &["a"]).await
}
