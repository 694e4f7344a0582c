//! A disruption ends when its own replacement is available, whatever the workload's other Pods do.

use super::*;

#[tokio::test]
async fn a_disruption_ends_with_its_own_replacement() -> Result<()> {
    run_test_cases![
        the_replica_sets_of_an_updating_deployment_are_one_workload,
        a_replacement_is_available_only_after_min_ready_seconds,
        a_failed_readiness_probe_does_not_permit_another_eviction,
        other_unready_replicas_do_not_prolong_a_disruption,
        the_last_available_pod_is_not_evicted,
        a_replacement_that_pod_security_refuses_blocks_with_the_refusal,
    ]
}

async fn the_replica_sets_of_an_updating_deployment_are_one_workload(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let update_strategy = json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}});
    let web = case.deploy_pinned_workload(deployment("web", 2).with(update_strategy), &["a", "a"]).await?;
    // The update stops at its first, unready Pod, and is paused there.
    case.patch(&path_of(&web.object), &in_template(PodState::Unready.annotation())).await?;
    case.wait_for_unready_pods("web", 1).await?;
    case.patch(&path_of(&web.object), &json!({"spec": {"paused": true}})).await?;
    let is_observed = |web: &Value| web["status"]["observedGeneration"] == web["metadata"]["generation"];
    case.wait_for_object(&path_of(&web.object), is_observed).await?;
    make_pods_ready(&case, "web").await?;
    let pods = wait_for_ready_pods_on(&case, "web", 2, "a").await?;
    assert_ne!(pods[0]["metadata"]["ownerReferences"], pods[1]["metadata"]["ownerReferences"]);

    allow_on_node(&case, "web", "spare").await?;
    run_with_stand_in(STAND_IN_INTERVAL, async || make_pods_ready(&case, "web").await, run_rollout(&case, &["a"]))
        .await?;
    assert_eq!((case.count_evictions("web"), web.get_min_ready_count().await?), (2, 1));
    Ok(())
}

async fn a_replacement_is_available_only_after_min_ready_seconds(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let slow_start = deployment("web", 3).with(json!({"spec": {"minReadySeconds": 3}}));
    let web = case.deploy_workload(slow_start, &["a"; 3]).await?;
    let available_count = |web: &Value| web["status"]["availableReplicas"].as_u64().unwrap_or_default();
    case.wait_for_object(&path_of(&web.object), |web| available_count(web) == 3).await?;
    let history = History::record(&case, &collection_of(&web.object)).await?;
    run_rollout(&case, &["a"]).await?;
    assert_eq!(history.get_versions("web").await?.iter().map(available_count).min(), Some(2));
    Ok(())
}

async fn a_failed_readiness_probe_does_not_permit_another_eviction(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 3), &["a"; 3]).await?;
    case.make_replacements_unready(&web).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_unready_pods("web", 1).await?;
    let remaining = wait_for_ready_pods_on(&case, "web", 2, "a").await?;
    for pod in &remaining {
        case.set_pod_state(pod, PodState::Unready).await?;
        case.assert_running(&remaining).await?;
        case.set_pod_state(pod, PodState::Ready).await?;
    }
    case.assert_running(&remaining).await?;
    case.make_replacements_ready(&web).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn other_unready_replicas_do_not_prolong_a_disruption(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 20), &[&["a"; 2][..], &["spare"; 18]].concat()).await?;
    case.make_replacements_unready(&web).await?;
    let others: Vec<_> = web.pods.iter().filter(|pod| node_of(pod) == case.full_name("spare")).collect();
    let mut rotation = others.iter().cycle();
    // One Pod is always unready, and a replacement becomes Ready only once that is a different one.
    let rotate_unready_pod = async || {
        let pods = case.list_case_pods("web").await?;
        case.set_pod_state(rotation.next().unwrap(), PodState::Unready).await?;
        for pod in pods.iter().filter(|pod| PodState::reported_by(pod) == Some(PodState::Unready)) {
            case.patch(&path_of(pod), &PodState::Ready.annotation()).await?;
        }
        Ok(())
    };
    run_with_stand_in(Duration::from_secs(2), rotate_unready_pod, run_rollout(&case, &["a"])).await?;
    assert_eq!(case.count_evictions("web"), 2);
    Ok(())
}

async fn the_last_available_pod_is_not_evicted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.deploy_workload(deployment("web", 2), &["a", "spare"]).await?;
    let last_available = wait_for_ready_pods_on(&case, "web", 1, "a").await?;
    let other = wait_for_ready_pods_on(&case, "web", 1, "spare").await?.remove(0);
    case.set_pod_state(&other, PodState::Unready).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "RollingOut", &[&case.full_name("a"), "web"]).await?;
    case.assert_running(&last_available).await?;
    case.set_pod_state(&other, PodState::Ready).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn a_replacement_that_pod_security_refuses_blocks_with_the_refusal(case: TestCase) -> Result<()> {
    const ENFORCE_LABEL: &str = "pod-security.kubernetes.io/enforce";
    const REFUSAL: &str = "violates PodSecurity";
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(deployment("web", 2), &["a", "a"]).await?;
    let namespace_path = path_of(&object("v1", "Namespace", &case.name));
    case.patch(&namespace_path, &labelled(ENFORCE_LABEL, "restricted")).await?;
    let probe = pod("probe", "probe", "").with(in_namespace(&case.name));
    wait_until_true("Pod Security is enforced", async || {
        case.dry_run_create(&probe).await.is_err_and(|error| error.to_string().contains(REFUSAL))
    })
    .await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &["web", REFUSAL]).await?;
    assert_eq!(case.count_evictions("web"), 1);
    case.patch(&namespace_path, &labelled(ENFORCE_LABEL, ())).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 1);
    Ok(())
}
