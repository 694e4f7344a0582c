//! A drain that the previous release started continues with no wait skipped.

use chrono::{SecondsFormat, Utc};

use super::*;

/// Taints and annotations that the previous release wrote, with placeholders for names and times. Do not regenerate it.
const RELEASED_NODES: &str = include_str!("../../fixtures/drains-v1.json");

/// Runs `replica_count` Pods of the Deployment `web` on Node `a`, and `api` on Node `b`. Replacements for `web` stay
/// unready.
async fn deploy_workloads(case: &TestCase, replica_count: usize) -> Result<(Vec<Value>, Workload)> {
    case.create_nodes(&["a", "b"], &["spare"]).await?;
    let unready = deployment("web", replica_count).with(in_template(PodState::Unready.annotation()));
    case.deploy_pinned_workload(unready, &vec!["a"; replica_count]).await?;
    allow_on_node(case, "web", "spare").await?;
    make_pods_ready(case, "web").await?;
    let web_pods = case.wait_for_case_pods("web", replica_count, is_ready).await?;
    Ok((web_pods, case.deploy_workload(deployment("api", 1), &["b"]).await?))
}

/// Gives Node `a` the taints and annotations of the fixture `state`, and deletes `evicted_pod`.
async fn restore_drain(case: &TestCase, state: &str, evicted_pod: &Value) -> Result<()> {
    let replica_set = evicted_pod["metadata"]["ownerReferences"][0]["name"].as_str().unwrap();
    let now = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
    let text =
        RELEASED_NODES.replace("CASE", &case.name).replace("REPLICA_SET", replica_set).replace("START_TIME", &now);
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.patch_node("a", &text.parse::<Value>()?[state]).await?;
    case.delete(&path_of(evicted_pod)).await?;
    case.wait_for_unready_pods("web", 1).await.map(drop)
}

/// Asserts that no Pod is evicted and Node `b` stays queued until the replacement is Ready.
async fn assert_replacement_is_awaited(case: &TestCase, other_pods: &[Value]) -> Result<()> {
    case.wait_for_message(&case.pool(&[]), "RollingOut", &[&case.full_name("a"), "web"]).await?;
    case.wait_for_node_taints("b", &[QUEUED]).await?;
    case.assert_running(other_pods).await?;
    assert_eq!((case.eviction_requests("").len(), case.has_ever_had_taint("b", DRAINING).await?), (0, false));
    let start_replacements = async || make_pods_ready(case, "web").await;
    run_with_stand_in(STAND_IN_INTERVAL, start_replacements, wait_until_applied(case, &["a", "b"])).await
}

#[tokio::test]
async fn a_drain_of_the_previous_release_continues_with_no_wait_skipped() -> Result<()> {
    let shared = SharedCluster::start().await?;
    let (draining, tainted) = (shared.create_test_case().await?, shared.create_test_case().await?);
    // Three replicas, since the last available Pod would not be evicted in any case.
    let (web_pods, draining_api) = deploy_workloads(&draining, 3).await?;
    restore_drain(&draining, "draining", &web_pods[0]).await?;
    let (last_pod, tainted_api) = deploy_workloads(&tainted, 1).await?;
    restore_drain(&tainted, "waitingForReplacement", &last_pod[0]).await?;

    let _controller = shared.cluster.start_controller(&[]).await?;
    assert_replacement_is_awaited(&draining, &[&web_pods[1..], &draining_api.pods].concat()).await?;
    assert_replacement_is_awaited(&tainted, &tainted_api.pods).await?;
    let was_released = |node: &Value| has_taint(node, QUEUED) && !has_taint(node, DRAINING);
    assert!(!draining.get_node_versions("a").await?.iter().any(was_released));
    let versions = tainted.get_node_versions("a").await?;
    assert!(versions.iter().skip_while(|node| !has_taint(node, NO_EXECUTE)).all(|node| has_taint(node, NO_EXECUTE)));
    Ok(())
}
