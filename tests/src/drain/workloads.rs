//! The order in which a drain evicts Pods, and what it waits for.

use super::*;

#[tokio::test]
async fn workloads_stay_available() -> Result<()> {
    run_test_cases![
        a_workload_with_no_pdb_has_one_disruption_at_a_time,
        the_limit_of_one_disruption_applies_across_nodes_and_groups,
        different_workloads_are_evicted_concurrently,
        the_taint_and_the_next_node_wait_until_the_replacement_is_ready,
        scaling_a_workload_to_zero_ends_its_disruption,
        an_unready_pod_is_evicted_after_five_minutes_and_opens_no_disruption,
        a_replication_controllers_replacement_is_awaited,
        a_stateful_set_pod_is_not_evicted_while_its_predecessor_is_unready,
        a_stateful_set_pod_is_not_evicted_while_an_update_is_stuck,
        a_daemon_set_pod_is_deleted_after_its_clients,
        a_critical_pod_is_evicted_after_its_clients_are_deleted,
        the_taint_waits_until_the_evicted_pods_volume_is_unmounted,
        a_pod_is_evicted_after_its_toleration_seconds,
        a_pod_stuck_terminating_is_awaited_only_until_its_deadline,
    ]
}

async fn a_workload_with_no_pdb_has_one_disruption_at_a_time(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b"], &["spare"]).await?;
    let web = case.deploy_workload(deployment("web", 4), &["a", "a", "a", "b"]).await?;
    let db = case.deploy_workload(stateful_set("db", 3), &["a", "a", "b"]).await?;
    run_rollout(&case, &["a", "b"]).await?;
    for (app, replicas) in [(web, 4), (db, 3)] {
        let now = case.list_case_pods(name(&app.object)).await?;
        let moved = now.iter().filter(|pod| is_ready(pod) && node_of(pod) == case.full_name("spare")).count();
        assert_eq!((app.get_min_ready_count().await?, moved), (replicas - 1, replicas), "{}", name(&app.object));
    }
    assert_eq!(case.get_max_draining_count().await?, 1);
    for node in ["a", "b"] {
        for version in case.get_node_versions(node).await?.iter().filter(|version| has_taint(version, DRAINING)) {
            assert!(!has_taint(version, NO_EXECUTE), "one write adds the taint and removes the pending ones");
            assert!(has_taint(version, QUEUED), "a draining Node has both pending taints");
            assert!(annotation(version, DRAIN_STATE).is_some(), "the drain is recorded from its start");
        }
    }
    Ok(())
}

async fn the_limit_of_one_disruption_applies_across_nodes_and_groups(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b"], &["c", "spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 3), &["a", "b", "c"]).await?;
    case.make_replacements_unready(&web).await?;
    let other = case.label_extra_pool("other", &["c"], &["other:NoExecute"]).await?;
    case.apply_all([case.pool(&[NO_EXECUTE]).with(max_evicting_nodes(2)), other.clone()]).await?;
    wait_until_true("a Pod is evicted", async || case.count_evictions("web") > 0).await?;
    case.wait_until_idle().await?;
    assert_eq!(case.count_evictions("web"), 1);
    case.make_replacements_ready(&web).await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    case.wait_for_message(&other, "Applied", &[]).await?;
    assert_eq!(web.get_min_ready_count().await?, 2);
    Ok(())
}

async fn different_workloads_are_evicted_concurrently(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    for app in ["web", "api"] {
        case.make_replacements_unready(&case.deploy_workload(replica_set(app, 2), &["a", "a"]).await?).await?;
    }
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_until_true("a Pod of each is evicted", async || {
        case.count_evictions("web") > 0 && case.count_evictions("api") > 0
    })
    .await?;
    case.wait_until_idle().await?;
    assert_eq!((case.count_evictions("web"), case.count_evictions("api")), (1, 1));
    Ok(())
}

async fn the_taint_and_the_next_node_wait_until_the_replacement_is_ready(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    let web = case.deploy_pinned_workload(replica_set("web", 1), &["a"]).await?;
    allow_on_node(&case, "web", "spare").await?;
    let api = case.deploy_workload(deployment("api", 1), &["b"]).await?;
    case.make_replacements_unready(&web).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_until_deleted_from(&case, "web", "a").await?;
    let replacement = case.wait_for_unready_pods("web", 1).await?.remove(0);
    case.wait_for_message(&case.pool(&[]), "RollingOut", &[&case.full_name("a")]).await?;

    case.add_to_pool("b").await?;
    case.wait_for_node_taints("b", &[QUEUED]).await?;
    case.assert_running(&api.pods).await?;
    assert_still_draining(&case, "a").await?;
    case.make_replacements_ready(&web).await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    let ready_at = case.find_pod_event_version(&replacement, |event| is_ready(&event["object"])).await?;
    assert!(ready_at < case.find_taint_version("a", NO_EXECUTE).await?);
    assert!(ready_at < case.find_taint_version("b", DRAINING).await?);
    Ok(())
}

async fn scaling_a_workload_to_zero_ends_its_disruption(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 1), &["a"]).await?;
    case.make_replacements_unready(&web).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_until_deleted_from(&case, "web", "a").await?;
    assert_still_draining(&case, "a").await?;
    case.wait_for_message(&case.pool(&[]), "RollingOut", &[]).await?;
    case.patch(&path_of(&web.object), &json!({"spec": {"replicas": 0}})).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn an_unready_pod_is_evicted_after_five_minutes_and_opens_no_disruption(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let unready = deployment("broken", 2).with(in_template(PodState::Unready.annotation()));
    let broken = case.deploy_workload(unready, &["a", "a"]).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "RollingOut", &["broken-"]).await?;
    case.assert_running(&broken.pods).await?;
    for pod in &broken.pods {
        backdate_unready_pod(&case, pod, 300).await?;
    }
    // The replacements never become Ready.
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("broken"), 2);
    Ok(())
}

/// The testbed runs no controller for this kind, so no replacement is created.
async fn a_replication_controllers_replacement_is_awaited(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let kind = json!({"apiVersion": "v1", "kind": "ReplicationController", "spec": {"selector": null}});
    let owner = case.apply_in_namespace(replica_set("old", 1).with(kind)).await?;
    case.run_bare_pod("old", "a", cluster_api::owned_by(&owner)).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_until_deleted_from(&case, "old", "a").await?;
    assert_still_draining(&case, "a").await?;
    assert_eq!(case.count_evictions("old"), 1);
    case.wait_for_message(&case.pool(&[]), "RollingOut", &[]).await?;
    case.patch(&path_of(&owner), &json!({"spec": {"replicas": 0}})).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn a_stateful_set_pod_is_not_evicted_while_its_predecessor_is_unready(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let db = case.deploy_workload(stateful_set("db", 3), &["spare", "spare", "a"]).await?;
    case.set_pod_state(&db.pods[0], PodState::Unready).await?;
    case.create_pdb("db", 1).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "RollingOut", &["db-0", "db-2"]).await?;
    backdate_unready_pod(&case, &db.pods[0], 30).await?;
    case.wait_for_message(&case.pool(&[]), "Blocked", &["db-0", "db-2"]).await?;
    assert_eq!(case.eviction_requests("db").len(), 0);
    case.set_pod_state(&db.pods[0], PodState::Ready).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn a_stateful_set_pod_is_not_evicted_while_an_update_is_stuck(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let db = case.deploy_pinned_workload(stateful_set("db", 2), &["a", "spare"]).await?;
    // The updated Pod must be scheduled to the other Node.
    case.patch_node("a", &json!({"spec": {"unschedulable": true}})).await?;
    case.make_replacements_unready(&db).await?;
    case.wait_for_unready_pods("db", 1).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "RollingOut", &["db-1", "db-0", "revision"]).await?;
    case.assert_running(&db.pods[..1]).await?;
    assert_eq!(case.eviction_requests("db").len(), 0);
    Ok(())
}

async fn a_daemon_set_pod_is_deleted_after_its_clients(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.deploy_daemon_set(daemon_set("storage")).await?;
    let daemon =
        case.wait_for_case_pods("storage", 1, |pod| is_ready(pod) && node_of(pod) == case.full_name("a")).await?;
    let web = case.deploy_workload(deployment("web", 1).with(in_template(slow_termination())), &["a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_case_pods("web", 1, is_terminating).await?;
    case.wait_for_case_pods("web", 1, is_ready).await?;
    case.assert_running(&daemon).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;

    // A kubelet reports the end of the containers before it unmounts the volumes.
    case.patch(&format!("{}/status", path_of(&web.pods[0])), &json!({"status": {"phase": "Failed"}})).await?;
    case.wait_until_idle().await?;
    case.patch(&path_of(&web.pods[0]), &stuck_terminating(false)).await?;
    wait_until_applied(&case, &["a"]).await?;
    case.wait_for_case_pods("storage", 0, |pod| node_of(pod) == case.full_name("a")).await?;
    assert!(
        case.find_pod_event_version(&web.pods[0], |event| event["type"] == "DELETED").await?
            < case.find_taint_version("a", NO_EXECUTE).await?
    );
    assert_eq!(case.eviction_requests("storage").len(), 0);
    Ok(())
}

async fn a_critical_pod_is_evicted_after_its_clients_are_deleted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let critical = in_template(json!({"spec": {"priorityClassName": "system-node-critical"}}));
    let storage = case.deploy_workload(deployment("storage", 1).with(critical), &["a"]).await?;
    let web = case.deploy_workload(deployment("web", 1).with(in_template(slow_termination())), &["a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_for_ready_pods_on(&case, "web", 1, "spare").await?;
    case.assert_running(&storage.pods).await?;
    case.patch(&path_of(&web.pods[0]), &stuck_terminating(false)).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("storage"), 1);
    Ok(())
}

async fn the_taint_waits_until_the_evicted_pods_volume_is_unmounted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let mount = create_bound_volume(&case, &any_node_affinity()).await?;
    case.deploy_workload(deployment("web", 1).with(in_template(mount)), &["a"]).await?;
    let report_volumes_in_use = async |handles: &[&str]| {
        let names: Value = handles.iter().map(|handle| format!("kubernetes.io/csi/{CSI_DRIVER}^{handle}")).collect();
        let path = format!("{}/status", node_path(&case.full_name("a")));
        case.patch(&path, &json!({"status": {"volumesInUse": names}})).await
    };
    report_volumes_in_use(&[&case.full_name("disk"), "unrelated"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_for_ready_pods_on(&case, "web", 1, "spare").await?;
    wait_until_deleted_from(&case, "web", "a").await?;
    assert_still_draining(&case, "a").await?;
    report_volumes_in_use(&["unrelated"]).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn a_pod_is_evicted_after_its_toleration_seconds(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.deploy_workload(deployment("web", 1).with(in_template(timed_toleration(4))), &["a"]).await?;
    let before = Instant::now();
    run_rollout(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("web"), 1);
    // The start of a drain may be recorded in whole seconds.
    assert!((case.eviction_requests("web")[0].received_at - before).as_secs() >= 3);
    Ok(())
}

async fn a_pod_stuck_terminating_is_awaited_only_until_its_deadline(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let stuck = stuck_terminating(true).with(json!({"spec": {"terminationGracePeriodSeconds": 1}}));
    case.deploy_workload(deployment("web", 1).with(in_template(stuck)), &["a"]).await?;
    run_rollout(&case, &["a"]).await?;
    case.wait_for_case_pods("web", 1, is_terminating).await.map(drop)
}
