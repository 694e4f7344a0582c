//! A stalled rollout delays only the removals that would leave its Node untainted.

use super::*;

#[tokio::test]
async fn a_stalled_rollout_delays_no_other_change() -> Result<()> {
    run_test_cases![
        another_pools_removal_is_not_delayed,
        a_queued_node_is_drained_for_another_pool,
        a_draining_node_is_drained_for_another_pool_too,
        an_unready_replacement_delays_only_its_own_pool,
        a_removal_from_the_same_declaration_waits,
        a_removal_of_the_same_key_waits,
    ]
}

/// Stalls the pool on a closed PDB, with Node `a` draining and Node `b` queued. `web` tolerates `urgent`.
async fn stall_rollout(case: &TestCase, other_taints: &[&str]) -> Result<Workload> {
    let web = deploy_app_with_closed_pdb(case, "web", tolerating_keys(&["urgent"]), &["a", "b"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("a", &[other_taints, &[QUEUED, DRAINING]].concat()).await?;
    case.add_to_pool("b").await?;
    case.wait_for_node_taints("b", &[other_taints, &[QUEUED]].concat()).await?;
    Ok(web)
}

async fn another_pools_removal_is_not_delayed(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    case.apply_and_wait_for_message(
        &case.label_extra_pool("other", &["a", "b"], &["old:NoSchedule"]).await?,
        "Applied",
        &[],
    )
    .await?;
    stall_rollout(&case, &["old:NoSchedule"]).await?;
    case.apply_and_wait_for_message(&case.label_extra_pool("other", &[], &[]).await?, "Applied", &[]).await?;
    assert_eq!(case.get_taints(&case.full_name("a")).await?, [QUEUED, DRAINING]);
    assert_eq!(case.get_taints(&case.full_name("b")).await?, [QUEUED]);
    case.wait_for_message(&case.pool(&[]), "RollingOut", &["web-pdb"]).await.map(drop)
}

async fn a_queued_node_is_drained_for_another_pool(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    deploy_app_with_closed_pdb(&case, "api", tolerating_keys(&["deadly"]), &["b", "b"]).await?;
    let web = stall_rollout(&case, &[]).await?;
    let urgent = case.label_extra_pool("urgent", &["b"], &["urgent:NoExecute"]).await?;
    let message = case.apply_and_wait_for_message(&urgent, "RollingOut", &[&case.full_name("b"), "api-pdb"]).await?;
    assert!(!message.contains("deadly") && !message.contains("web"), "it names the other pool: {message}");
    open_pdb(&case, "api").await?;
    case.wait_for_message(&urgent, "Applied", &[]).await?;
    case.wait_for_node_taints("b", &["urgent:NoExecute", QUEUED]).await?;
    assert_eq!(case.count_evictions("api"), 2);
    case.assert_running(&web.pods).await
}

async fn a_draining_node_is_drained_for_another_pool_too(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    case.deploy_workload(deployment("api", 1).with(in_template(tolerating_keys(&["deadly"]))), &["a"]).await?;
    stall_rollout(&case, &[]).await?;
    let urgent = case.label_extra_pool("urgent", &["a"], &["urgent:NoExecute"]).await?;
    case.apply_and_wait_for_message(&urgent, "Applied", &[]).await?;
    assert_eq!((case.count_evictions("api"), case.count_evictions("web")), (1, 0));
    open_pdb(&case, "web").await?;
    wait_until_applied(&case, &["b"]).await?;
    assert_eq!(case.get_max_draining_count().await?, 1);
    Ok(())
}

async fn an_unready_replacement_delays_only_its_own_pool(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    let web =
        case.deploy_workload(replica_set("web", 1).with(in_template(tolerating_keys(&["urgent"]))), &["a"]).await?;
    case.deploy_workload(deployment("api", 2).with(in_template(tolerating_keys(&["deadly"]))), &["a", "b"]).await?;
    case.make_replacements_unready(&web).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_unready_pods("web", 1).await?;
    let urgent = case.label_extra_pool("urgent", &["a", "b"], &["urgent:NoExecute"]).await?;
    case.apply_and_wait_for_message(&urgent, "Applied", &[]).await?;
    watch_status_until_applied(&case, &urgent).await?;
    case.wait_for_message(&case.pool(&[]), "RollingOut", &["web"]).await?;

    // `BudgetsOnly` waits for no replacement, so it ends this pool's wait too.
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]).with(strategy("BudgetsOnly")), "Applied", &[]).await?;
    watch_status_until_applied(&case, &case.pool(&[])).await
}

async fn watch_status_until_applied(case: &TestCase, pool: &Value) -> Result<()> {
    case.run_taintsync(&["status", &format!("machinepool/{}", name(pool)), "--watch", "--timeout=1m"], "")
        .await?
        .assert_success();
    Ok(())
}

async fn a_removal_from_the_same_declaration_waits(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "idle"], &["spare"]).await?;
    deploy_with_closed_pdb(&case, &["a", "a"]).await?;
    case.apply_and_wait_for_message(&case.pool(&["old:NoSchedule"]), "Applied", &[]).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE, "new:NoSchedule"]), "RollingOut", &["web-pdb"]).await?;
    case.wait_for_node_taints("idle", &[NO_EXECUTE, "new:NoSchedule"]).await?;
    case.wait_until_idle().await?;
    case.wait_for_node_taints("a", &["old:NoSchedule", "new:NoSchedule", QUEUED, DRAINING]).await?;
    open_pdb(&case, "web").await?;
    case.wait_for_node_taints("a", &[NO_EXECUTE, "new:NoSchedule"]).await
}

async fn a_removal_of_the_same_key_waits(case: TestCase) -> Result<()> {
    const NO_SCHEDULE: &str = "deadly:NoSchedule";
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    case.apply_and_wait_for_message(
        &case.label_extra_pool("other", &["a", "b"], &[NO_SCHEDULE]).await?,
        "Applied",
        &[],
    )
    .await?;
    stall_rollout(&case, &[NO_SCHEDULE]).await?;
    case.apply(&case.label_extra_pool("other", &[], &[]).await?).await?;
    case.wait_until_idle().await?;
    open_pdb(&case, "web").await?;
    for node in ["a", "b"] {
        case.wait_for_node_taints(node, &[NO_EXECUTE]).await?;
        let versions = case.get_node_versions(node).await?;
        assert!(versions.iter().skip_while(|node| !has_taint(node, NO_SCHEDULE)).all(|node| has_taint(
            node,
            NO_SCHEDULE
        ) || has_taint(
            node, NO_EXECUTE
        )));
    }
    Ok(())
}
