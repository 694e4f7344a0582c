//! A Pod that tolerates the pending taints can be rescheduled to its draining Node.

use super::*;

#[tokio::test]
async fn a_pod_that_is_rescheduled_to_its_node_is_not_evicted_again() -> Result<()> {
    run_test_cases![
        paced_releases_the_node_and_drains_the_next,
        a_template_with_a_node_name_is_not_evicted,
        budgets_only_leaves_the_pod_to_the_taint,
        a_pod_that_is_scheduled_elsewhere_blocks_nothing,
        a_pod_that_tolerates_every_no_schedule_taint_moves_to_a_half_empty_node,
    ]
}

/// Runs `workload` on Node `a`. Its Pods tolerate both pending taints, and have an affinity for `preferred_node`.
async fn deploy_with_preferred_node(case: &TestCase, workload: Value, preferred_node: &str) -> Result<Workload> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    case.patch_node(preferred_node, &labelled("preferred", "yes")).await?;
    let preference =
        json!({"weight": 100, "preference": {"matchExpressions": [{"key": "preferred", "operator": "Exists"}]}});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}});
    let template = tolerating_keys(&[PENDING_TAINT]).with(json!({"spec": {"affinity": affinity}}));
    case.deploy_workload(workload.with(in_template(template)), &["a"]).await
}

async fn assert_evicted_only_once(case: &TestCase) -> Result<()> {
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &[&case.full_name("a"), "sticky"]).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    let sticky = wait_for_ready_pods_on(case, "sticky", 1, "a").await?;

    case.deploy_pinned_workload(deployment("web", 1), &["b"]).await?;
    allow_on_node(case, "web", "spare").await?;
    case.add_to_pool("b").await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.assert_running(&sticky).await?;
    assert_eq!((case.count_evictions("sticky"), case.has_ever_had_taint("a", NO_EXECUTE).await?), (1, false));
    Ok(())
}

async fn paced_releases_the_node_and_drains_the_next(case: TestCase) -> Result<()> {
    let sticky = deploy_with_preferred_node(&case, deployment("sticky", 1), "a").await?;
    // The first Pod keeps terminating until the second is bound, so that the drain cannot end in between.
    case.patch(&path_of(&sticky.pods[0]), &stuck_terminating(true)).await?;
    assert_evicted_only_once(&case).await?;
    case.patch(&path_of(&sticky.pods[0]), &stuck_terminating(false)).await?;
    case.delete(&path_of(&sticky.object)).await?;
    wait_until_applied(&case, &["a", "b"]).await
}

async fn a_template_with_a_node_name_is_not_evicted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.apply_in_namespace(
        deployment("pinned", 1).with(in_template(json!({"spec": {"nodeName": case.full_name("a")}}))),
    )
    .await?;
    let pods = case.wait_for_case_pods("pinned", 1, is_ready).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &[name(&pods[0]), "nodeName"]).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    case.assert_running(&pods).await
}

async fn budgets_only_leaves_the_pod_to_the_taint(case: TestCase) -> Result<()> {
    let sticky = deploy_with_preferred_node(&case, deployment("sticky", 1), "a").await?;
    // The first Pod keeps terminating until the second is bound, so that the drain cannot end in between.
    case.patch(&path_of(&sticky.pods[0]), &stuck_terminating(true)).await?;
    case.apply(&case.pool(&[NO_EXECUTE]).with(strategy("BudgetsOnly"))).await?;
    case.wait_for_case_pods("sticky", 1, is_terminating).await?;
    let second = wait_for_ready_pods_on(&case, "sticky", 1, "a").await?;
    case.assert_running(&second).await?;
    case.patch(&path_of(&sticky.pods[0]), &stuck_terminating(false)).await?;
    wait_until_applied(&case, &["a"]).await?;
    case.wait_for_case_pods("sticky", 1, |pod| is_ready(pod) && node_of(pod) != case.full_name("a")).await?;
    assert_eq!((case.eviction_requests(name(&second[0])).len(), case.count_evictions("sticky")), (0, 1));
    Ok(())
}

async fn a_pod_that_is_scheduled_elsewhere_blocks_nothing(case: TestCase) -> Result<()> {
    deploy_with_preferred_node(&case, deployment("sticky", 1), "spare").await?;
    run_rollout(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("sticky"), 1);
    Ok(())
}

async fn a_pod_that_tolerates_every_no_schedule_taint_moves_to_a_half_empty_node(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    // By resources alone, the scheduler prefers Node `a`.
    case.run_bare_pod("filler", "spare", cpu_request(4)).await?;
    let template = cpu_request(1).with(toleration(&json!({"operator": "Exists", "effect": "NoSchedule"})));
    let web = case.deploy_workload(deployment("web", 1).with(in_template(template)), &["a"]).await?;
    // The taint cannot be written, and so repel the replacement, while this Pod is terminating.
    case.patch(&path_of(&web.pods[0]), &stuck_terminating(true)).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_for_ready_pods_on(&case, "web", 1, "spare").await?;
    case.patch(&path_of(&web.pods[0]), &stuck_terminating(false)).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("web"), 1);
    Ok(())
}
