//! `spec.rollout`: what each strategy waits for, and which wins where declarations differ.

use super::*;

#[tokio::test]
async fn each_strategy_waits_as_documented() -> Result<()> {
    run_test_cases![
        budgets_only_evicts_what_would_block_and_awaits_no_replacement,
        budgets_only_waits_for_a_pdb,
        immediate_waits_for_nothing,
        out_of_service_is_never_paced,
        a_machine_chooses_its_strategy,
        machines_with_the_same_taint_share_one_rollout,
        the_most_cautious_strategy_wins,
        the_lowest_limit_wins,
        a_deployments_limit_applies_across_its_sets,
        a_new_value_rolls_out_to_two_nodes_at_a_time_and_queued_nodes_keep_the_old_one,
    ]
}

async fn budgets_only_evicts_what_would_block_and_awaits_no_replacement(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b"], &[]).await?;
    case.run_bare_pod("bare", "a", annotated(SAFE_TO_EVICT, "false")).await?;
    case.deploy_workload(job("report"), &["a"]).await?;
    case.deploy_pinned_workload(deployment("pinned", 2), &["b", "b"]).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &["bare"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE]).with(strategy("BudgetsOnly"))).await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    assert_eq!(["bare", "report", "pinned"].map(|app| case.count_evictions(app)), [1, 1, 2]);
    assert_eq!(case.get_max_draining_count().await?, 1);
    Ok(())
}

async fn budgets_only_waits_for_a_pdb(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    let web = case.deploy_workload(deployment("web", 3), &["a"; 3]).await?;
    case.create_pdb("web", 2).await?;
    case.apply(&case.pool(&[NO_EXECUTE]).with(strategy("BudgetsOnly"))).await?;
    case.wait_for_case_pods("web", 1, |pod| node_of(pod).is_empty()).await?;
    case.wait_for_message(&case.pool(&[]), "RollingOut", &["web-pdb"]).await?;
    // An autoscaler adds a Node for the Pending Pod.
    case.create_nodes(&[], &["new"]).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 2);
    Ok(())
}

async fn assert_no_drain(case: &TestCase, declaration: &Value, taint: &str) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    case.deploy_workload(deployment("web", 1), &["a"]).await?;
    case.create_pdb("web", 1).await?;
    case.apply_and_wait_for_message(declaration, "Applied", &[]).await?;
    case.wait_for_case_pods("web", 0, |pod| node_of(pod) == case.full_name("a")).await?;
    assert!(case.get_node_versions("a").await?.iter().all(|node| taints_of(node).iter().all(|own| own == taint)));
    assert_eq!(case.eviction_requests("").len(), 0);
    Ok(())
}

async fn immediate_waits_for_nothing(case: TestCase) -> Result<()> {
    assert_no_drain(&case, &case.pool(&[NO_EXECUTE]).with(strategy("Immediate")), NO_EXECUTE).await
}

async fn out_of_service_is_never_paced(case: TestCase) -> Result<()> {
    const TAINT: &str = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";
    assert_no_drain(&case, &machine(&case.full_name("a"), &[TAINT]), TAINT).await
}

async fn a_machine_chooses_its_strategy(case: TestCase) -> Result<()> {
    case.create_nodes(&[], &["a"]).await?;
    case.run_bare_pod("bare", "a", json!({})).await?;
    let own = machine(&case.full_name("a"), &["chosen:NoExecute"]);
    case.apply_and_wait_for_message(&own, "Blocked", &["bare"]).await?;
    case.apply_and_wait_for_message(&own.with(strategy("BudgetsOnly")), "Applied", &[]).await?;
    assert_eq!(case.count_evictions("bare"), 1);
    Ok(())
}

/// Applies declarations that give three Nodes a taint, and asserts that only one Node drains at a time.
async fn assert_one_drain_at_a_time(case: &TestCase, declarations: &[Value]) -> Result<()> {
    let web = deploy_with_closed_pdb(case, &["a", "b", "c"]).await?;
    case.apply_all(declarations.iter().cloned()).await?;
    for declaration in declarations {
        case.wait_for_message(declaration, "RollingOut", &[]).await?;
    }
    wait_until_true("a drain has started", async || case.get_max_draining_count().await.is_ok_and(|count| count > 0))
        .await?;
    case.assert_running(&web.pods).await?;
    open_pdb(case, "web").await?;
    for declaration in declarations {
        case.wait_for_message(declaration, "Applied", &[]).await?;
    }
    assert_eq!(case.get_max_draining_count().await?, 1);
    Ok(())
}

async fn machines_with_the_same_taint_share_one_rollout(case: TestCase) -> Result<()> {
    case.create_nodes(&[], &["a", "b", "c", "spare"]).await?;
    let machines = ["a", "b", "c"].map(|node| machine(&case.full_name(node), &[&format!("shared={node}:NoExecute")]));
    assert_one_drain_at_a_time(&case, &machines).await
}

async fn the_most_cautious_strategy_wins(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    let pod = case.run_bare_pod("bare", "a", json!({})).await?;
    assert_blocked_by(&case, &pod).await?;
    let second_pool = case.label_extra_pool("second", &["a"], &[NO_EXECUTE]).await?;
    for name in ["BudgetsOnly", "Immediate"] {
        case.apply_and_wait_for_message(&second_pool.clone().with(strategy(name)), "Blocked", &["bare"]).await?;
        case.assert_running(std::slice::from_ref(&pod)).await?;
    }
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]).with(strategy("BudgetsOnly")), "Applied", &[]).await?;
    assert_eq!(case.count_evictions("bare"), 1, "it was evicted, and not left to the taint");
    Ok(())
}

async fn the_lowest_limit_wins(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b", "c"], &["spare"]).await?;
    let second_pool = case.label_extra_pool("second", &["a", "b", "c"], &[NO_EXECUTE]).await?;
    assert_one_drain_at_a_time(&case, &[second_pool, case.pool(&[NO_EXECUTE]).with(max_evicting_nodes(3))]).await
}

async fn a_deployments_limit_applies_across_its_sets(case: TestCase) -> Result<()> {
    case.create_nodes(&[], &["a", "b", "c", "spare"]).await?;
    let (deployment, label) = (case.full_name("workers"), labelled("pool", case.full_name("workers")));
    for (set, nodes) in [("old", &["a"][..]), ("new", &["b", "c"])] {
        let selector = json!({"spec": {"selector": {"matchLabels": {"pool": deployment, "set": set}}}});
        case.apply(
            &group("MachineSet", &case.full_name(set), &[])
                .with(label.clone())
                .with(selector)
                .with(max_evicting_nodes(3)),
        )
        .await?;
        case.apply_all(
            nodes.iter().map(|node| machine(&case.full_name(node), &[]).with(label.clone()).with(labelled("set", set))),
        )
        .await?;
    }
    assert_one_drain_at_a_time(&case, &[group("MachineDeployment", &deployment, &["inherited:NoExecute"])]).await
}

async fn a_new_value_rolls_out_to_two_nodes_at_a_time_and_queued_nodes_keep_the_old_one(case: TestCase) -> Result<()> {
    let (nodes, old, new) = (["a", "b", "c", "d"], "team=1:NoExecute", "team=2:NoExecute");
    case.create_nodes(&nodes, &["spare"]).await?;
    case.apply_and_wait_for_message(&case.pool(&[old]), "Applied", &[]).await?;
    deploy_app_with_closed_pdb(&case, "web", toleration(&json!({"key": "team", "value": "1"})), &nodes).await?;
    case.apply(&case.pool(&[new]).with(max_evicting_nodes(2))).await?;
    wait_until_true("two drains have started", async || {
        case.get_max_draining_count().await.is_ok_and(|count| count >= 2)
    })
    .await?;
    open_pdb(&case, "web").await?;
    case.wait_for_message(&case.pool(&[]), "Applied", &[]).await?;
    assert_eq!(case.get_max_draining_count().await?, 2);
    for node in nodes {
        let versions = case.get_node_versions(node).await?;
        assert!(
            versions
                .iter()
                .skip_while(|node| !has_taint(node, old))
                .all(|node| has_taint(node, old) || has_taint(node, new))
        );
        case.wait_for_node_taints(node, &[new]).await?;
    }
    Ok(())
}
