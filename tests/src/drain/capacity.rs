//! A drain starts only if its Pods fit on other Nodes, unless `capacityCheck` is `Disabled`.

use super::*;

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

#[tokio::test]
async fn no_pod_is_evicted_that_does_not_fit_elsewhere() -> Result<()> {
    run_test_cases![
        a_pod_that_requests_more_cpu_than_is_free_blocks,
        pods_that_fit_only_separately_block,
        hostname_anti_affinity_blocks_until_a_node_is_added,
        capacity_is_checked_again_before_each_eviction,
        following_the_advice_disrupts_only_one_pod,
        with_the_check_disabled_an_autoscaler_adds_a_node_for_each_replacement,
    ]
}

fn capacity_check_disabled() -> Value {
    rollout(&json!({"capacityCheck": "Disabled"}))
}

fn is_unschedulable(pod: &Value) -> bool {
    pod["status"]["conditions"][0]["reason"] == "Unschedulable"
}

async fn a_pod_that_requests_more_cpu_than_is_free_blocks(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let filler = case.run_bare_pod("filler", "spare", cpu_request(7)).await?;
    let db = case.deploy_workload(stateful_set("database", 1).with(in_template(cpu_request(4))), &["a"]).await?;
    assert_plan_is_blocked(&case, "database").await?;
    assert_contains(&assert_blocked_by(&case, &db.pods[0]).await?, "capacityCheck");
    case.delete(&path_of(&filler)).await?;
    wait_until_applied(&case, &["a"]).await?;
    wait_for_ready_pods_on(&case, "database", 1, "spare").await.map(drop)
}

async fn pods_that_fit_only_separately_block(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.run_bare_pod("filler", "spare", cpu_request(3)).await?;
    let web = case.deploy_workload(deployment("web", 2).with(in_template(cpu_request(3))), &["a", "a"]).await?;
    assert_plan_is_blocked(&case, "web").await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &[&case.full_name("a"), "web-"]).await?;
    case.assert_running(&web.pods).await?;
    case.create_nodes(&[], &["new"]).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn hostname_anti_affinity_blocks_until_a_node_is_added(case: TestCase) -> Result<()> {
    let with_hostname = |node: Value| node.clone().with(labelled(HOSTNAME_LABEL, name(&node)));
    let nodes = [case.pool_node("a", &[]), case.unpooled_node("b", &[]), case.unpooled_node("c", &[])];
    case.apply_all(nodes.map(with_hostname)).await?;
    let term = json!({"topologyKey": HOSTNAME_LABEL, "labelSelector": {"matchLabels": {"app": "web"}}});
    let affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    let template = in_template(json!({"spec": {"affinity": affinity}}));
    let web = case.deploy_workload(deployment("web", 3).with(template), &["a", "b", "c"]).await?;
    assert_plan_is_blocked(&case, "web").await?;
    assert_blocked_by(&case, &wait_for_ready_pods_on(&case, "web", 1, "a").await?[0]).await?;
    case.create(&with_hostname(case.unpooled_node("new", &[]))).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 2);
    Ok(())
}

async fn capacity_is_checked_again_before_each_eviction(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 2).with(in_template(cpu_request(3))), &["a", "a"]).await?;
    case.make_replacements_unready(&web).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_unready_pods("web", 1).await?;
    let remaining = wait_for_ready_pods_on(&case, "web", 1, "a").await?;
    case.run_bare_pod("filler", "spare", cpu_request(4)).await?;
    case.make_replacements_ready(&web).await?;
    case.wait_for_message(&case.pool(&[]), "Blocked", &[name(&remaining[0])]).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    case.assert_running(&remaining).await
}

async fn following_the_advice_disrupts_only_one_pod(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    let web = case.deploy_workload(deployment("web", 4), &["a"; 4]).await?;
    let message = case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &["web-"]).await?;
    ensure!(message.contains("capacityCheck") && !message.contains("BudgetsOnly"), "the advice is unsafe: {message}");

    // The cluster has no autoscaler, so the advice does not help.
    case.apply(&case.pool(&[NO_EXECUTE]).with(capacity_check_disabled())).await?;
    case.wait_for_case_pods("web", 1, is_unschedulable).await?;
    assert_still_draining(&case, "a").await?;
    assert_eq!((case.count_evictions("web"), web.get_min_ready_count().await?), (1, 3));
    Ok(())
}

async fn with_the_check_disabled_an_autoscaler_adds_a_node_for_each_replacement(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b"], &[]).await?;
    let web = case.deploy_workload(deployment("web", 2).with(in_template(cpu_request(5))), &["a", "b"]).await?;
    let add_nodes = async || {
        for pod in case.list_case_pods("web").await?.iter().filter(|pod| is_unschedulable(pod)) {
            case.create_nodes(&[], &[&format!("for-{}", name(pod))]).await?;
        }
        Ok(())
    };
    case.apply(&case.pool(&[NO_EXECUTE]).with(capacity_check_disabled())).await?;
    run_with_stand_in(STAND_IN_INTERVAL, add_nodes, wait_until_applied(&case, &["a", "b"])).await?;
    assert_eq!((case.count_evictions("web"), web.get_min_ready_count().await?), (2, 1));
    Ok(())
}
