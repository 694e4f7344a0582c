//! A draining Node is released, and accepts Pods again, when its drain does harm or makes no progress.

use super::*;

#[tokio::test]
async fn a_draining_node_is_released() -> Result<()> {
    run_test_cases![
        when_a_replacement_has_been_unschedulable_for_a_minute,
        when_the_progress_deadline_passes_and_another_node_can_drain,
        until_the_updated_pod_of_a_daemon_set_is_bound,
    ]
}

async fn when_a_replacement_has_been_unschedulable_for_a_minute(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    for node in ["a", "spare"] {
        case.patch_node(node, &labelled("zone", node)).await?;
    }
    // The capacity check ignores spread constraints. This one allows the replacement only on Node `a`.
    let constraints = json!([{
        "topologyKey": "zone",
        "maxSkew": 1,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }]);
    let spread = |constraints: Value| in_template(json!({"spec": {"topologySpreadConstraints": constraints}}));
    let web = case.deploy_workload(replica_set("web", 2).with(spread(constraints)), &["a", "spare"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_until_deleted_from(&case, "web", "a").await?;
    assert_still_draining(&case, "a").await?;

    // Nothing is due for most of the minute, and the wait below could time out in it.
    let evicted_at = case.eviction_requests("web")[0].received_at;
    tokio::time::sleep_until((evicted_at + Duration::from_secs(55)).into()).await;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    // The minute is measured between timestamps in whole seconds.
    assert!(evicted_at.elapsed().as_secs() >= 58, "Node a was released early");
    let replacement = wait_for_ready_pods_on(&case, "web", 1, "a").await?;
    case.wait_for_message(&case.pool(&[]), "Blocked", &[&case.full_name("a"), "web"]).await?;
    case.assert_running(&replacement).await?;
    assert_eq!(case.count_evictions("web"), 1);

    // An edit of the workload ends the backoff.
    case.patch(&path_of(&web.object), &spread(Value::Null)).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 1);
    Ok(())
}

async fn when_the_progress_deadline_passes_and_another_node_can_drain(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    let web = deploy_with_closed_pdb(&case, &["a", "a"]).await?;
    case.deploy_pinned_workload(deployment("api", 1), &["b"]).await?;
    allow_on_node(&case, "api", "spare").await?;
    let pool = case.pool(&[NO_EXECUTE]).with(rollout(&json!({"progressDeadlineSeconds": 3})));
    case.apply_and_wait_for_message(&pool, "Blocked", &[&case.full_name("a"), "web-pdb"]).await?;
    // No other Node is queued, so a release would gain nothing.
    assert_still_draining(&case, "a").await?;

    case.add_to_pool("b").await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    case.assert_running(&web.pods).await?;
    open_pdb(&case, "web").await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    assert_eq!(case.get_max_draining_count().await?, 1);
    Ok(())
}

async fn until_the_updated_pod_of_a_daemon_set_is_bound(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let storage = case.deploy_daemon_set(daemon_set("storage").with(in_template(tolerating_keys(&["deadly"])))).await?;
    case.wait_for_case_pods("storage", 2, is_ready).await?;
    let clients = deploy_with_closed_pdb(&case, &["a", "a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;

    case.patch(&path_of(&storage), &in_template(annotated("version", "2"))).await?;
    case.wait_for_case_pods("storage", 2, |pod| is_ready(pod) && annotation(pod, "version").is_some()).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    case.assert_running(&clients.pods).await?;
    open_pdb(&case, "web").await?;
    wait_until_applied(&case, &["a"]).await
}
