//! The status and the commands report what a one-time taint waits for.

use super::*;

#[tokio::test]
async fn the_status_and_the_commands_name_the_cause() -> Result<()> {
    run_test_cases![
        a_driver_that_is_not_ready,
        a_misspelt_daemon_set,
        a_daemon_set_that_does_not_tolerate_the_taint,
        a_plan_shows_the_lift
    ]
}

/// The pool is `Applied`, and its message, `status` and `explain` all have these words.
async fn assert_reported_everywhere(case: &TestCase, words: &[&str]) -> Result<String> {
    let message = case.wait_for_message(&case.pool(&[]), "Applied", words).await?;
    for arguments in [&["explain", &case.full_name("a")][..], &["status"]] {
        let text = case.run_taintsync(arguments, "").await?.stdout;
        for word in words {
            assert_contains(&text, word);
        }
    }
    Ok(message)
}

async fn a_driver_that_is_not_ready(case: TestCase) -> Result<()> {
    let pod = join_node(&case).await?;
    let message = assert_reported_everywhere(&case, &[KEY, &format!("{}/installer", case.name)]).await?;
    assert!(!message.contains("tolerat"), "it tolerates the taint: {message}");
    case.set_pod_state(&pod, PodState::Ready).await?;
    case.wait_for_object(&path_of(&case.pool(&[])), |pool| !condition(pool).to_string().contains("installer"))
        .await
        .map(drop)
}

async fn a_misspelt_daemon_set(case: TestCase) -> Result<()> {
    let pod = join_node(&case).await?;
    case.apply_and_wait_for_message(&pool_waiting_for(&case, "instaler"), "Applied", &[]).await?;
    case.set_pod_state(&pod, PodState::Ready).await?;
    let message = assert_reported_everywhere(&case, &[&format!("{}/instaler", case.name)]).await?;
    assert_not_lifted(&case).await?;

    // Once there is one of that name, its absence is no longer the cause.
    case.deploy_daemon_set(driver("instaler")).await?;
    case.wait_for_object(&path_of(&case.pool(&[])), |pool| condition(pool)["message"] != message).await?;
    case.set_pod_state(&case.wait_for_unready_pods("instaler", 1).await?[0], PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn a_daemon_set_that_does_not_tolerate_the_taint(case: TestCase) -> Result<()> {
    case.deploy_daemon_set(daemon_set("installer")).await?;
    case.apply_all([pool_waiting_for(&case, "installer"), case.pool_node("a", &[STARTUP])]).await?;
    assert_reported_everywhere(&case, &[&format!("{}/installer", case.name), "tolerat", KEY]).await?;
    assert_not_lifted(&case).await?;
    case.deploy_daemon_set(daemon_set("installer").with(in_template(tolerating_keys(&[KEY])))).await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn a_plan_shows_the_lift(case: TestCase) -> Result<()> {
    case.deploy_daemon_set(driver("installer")).await?;
    case.apply(&case.pool(&[ONCE])).await?;
    case.create(&case.pool_node("a", &[STARTUP])).await?;
    case.wait_for_node_taints("a", &[PENDING]).await?;
    case.set_pod_state(&case.wait_for_unready_pods("installer", 1).await?[0], PodState::Ready).await?;
    let pool = pool_waiting_for(&case, "installer");
    let plan: Value =
        case.run_taintsync(&["plan", "-f", "-", "-o", "json"], &pool.to_string()).await?.stdout.parse()?;
    let mut nodes = plan["clusters"][0]["nodes"].as_array().into_iter().flatten();
    let change = nodes.find(|node| node["name"] == case.full_name("a")).context("the plan leaves the Node as it is")?;
    assert_contains(&change.to_string(), KEY);
    case.apply(&pool).await?;
    case.wait_for_node_taints("a", &[]).await
}

#[tokio::test]
async fn a_gauge_counts_overdue_one_time_taints_and_no_timeout_lifts_them() -> Result<()> {
    const GAUGE: &str = "nodes_with_overdue_one_time_taint";
    let (cluster, metrics) = (TestCluster::new().await?, DiagnosticsClient::new()?);
    let _controller = cluster.start_controller(&[&metrics.metrics_flag(), "--initialization-window=2s"]).await?;
    metrics.wait_for_metric(GAUGE, 0).await?;
    let lifting = lifting_when(pool("lifting", &[ONCE]), &json!({"nodeSelector": {"matchLabels": {"ready": "yes"}}}));
    cluster.apply_all([lifting, pool("plain", &[ONCE])]).await?;
    cluster.apply_all(["lifting", "plain"].map(|name| pooled_node(name, name, &[STARTUP]))).await?;
    metrics.wait_for_metric(GAUGE, 2).await?;
    cluster.wait_for_taints("lifting", &[PENDING]).await?;
    cluster.patch(&node_path("lifting"), &labelled("ready", "yes")).await?;
    metrics.wait_for_metric(GAUGE, 1).await?;
    cluster.edit_taints("plain", Vec::clear).await?;
    metrics.wait_for_metric(GAUGE, 0).await
}
