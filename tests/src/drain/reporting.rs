//! What `plan`, Events and metrics report about a rollout.

use std::collections::BTreeSet;

use super::*;

#[tokio::test]
async fn each_planned_pod_is_evicted_with_an_event_and_counted_in_the_metrics() -> Result<()> {
    let (shared, metrics) = (SharedCluster::start().await?, DiagnosticsClient::new()?);
    let case = shared.create_test_case().await?;
    case.create_nodes(&["a", "b"], &["spare"]).await?;
    let (mut tolerating_pods, mut evicted_pods) = (Vec::new(), Vec::new());
    for (app, is_tolerated, pod_toleration) in [
        ("exists", true, json!({"key": "deadly", "operator": "Exists"})),
        ("any-key", true, json!({"operator": "Exists", "effect": "NoExecute"})),
        ("equal", true, json!({"key": "deadly", "value": ""})),
        ("other-value", false, json!({"key": "deadly", "value": "no"})),
        ("other-effect", false, json!({"key": "deadly", "operator": "Exists", "effect": "NoSchedule"})),
        ("timed", false, json!({"key": "deadly", "effect": "NoExecute", "tolerationSeconds": 1})),
    ] {
        let pods = case
            .deploy_pinned_workload(deployment(app, 1).with(in_template(toleration(&pod_toleration))), &["a"])
            .await?
            .pods;
        allow_on_node(&case, app, "spare").await?;
        if is_tolerated { &mut tolerating_pods } else { &mut evicted_pods }.extend(pods);
    }
    let pool = case.pool(&[NO_EXECUTE]);
    let plan: Value =
        case.run_taintsync(&["plan", "-f", "-", "-o", "json"], &pool.to_string()).await?.stdout.parse()?;
    let nodes = plan["clusters"][0]["nodes"].as_array().unwrap().iter();
    let planned = nodes.filter_map(|node| node["pods"].as_array()).flatten().map(|pod| pod["name"].as_str().unwrap());
    assert_eq!(planned.collect::<BTreeSet<_>>(), evicted_pods.iter().map(name).collect());

    let bare = case.run_bare_pod("bare", "b", json!({})).await?;
    let _controller = case.start_controller(&[&metrics.metrics_flag()]).await?;
    case.apply_and_wait_for_message(&pool, "Blocked", &["bare"]).await?;
    metrics.wait_for_metric("nodes_blocked", 1).await?;
    case.wait_for_node_taints("a", &[NO_EXECUTE]).await?;
    case.delete(&path_of(&bare)).await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    metrics.wait_for_metric("nodes_blocked", 0).await?;
    metrics.wait_for_metric(r#"evictions_total{result="evicted"}"#, evicted_pods.len()).await?;

    case.assert_running(&tolerating_pods).await?;
    for pod in &evicted_pods {
        assert_eq!(case.count_evictions(name(pod)), 1, "{}", name(pod));
        let uid = pod["metadata"]["uid"].as_str().unwrap();
        let events = format!("/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid={uid}", case.name);
        wait_until(&format!("an Event reports why {} was evicted", name(pod)), async || {
            let messages: Vec<_> = case.list(&events).await?.iter().map(|event| event["message"].to_string()).collect();
            let names_cause = |message: &String| message.contains(name(&pool)) && message.contains("deadly");
            ensure!(messages.iter().any(names_cause), "it has {messages:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
