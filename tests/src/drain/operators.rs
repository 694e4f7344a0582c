//! Pods that an operator moves itself, with `cordon` and `podRules`. Each operator is a stand-in.

use super::*;

#[tokio::test]
async fn operators_get_the_signal_that_they_wait_for() -> Result<()> {
    run_test_cases![
        each_pod_under_a_closed_pdb_gets_an_eviction_request_at_once,
        an_operator_that_deletes_its_pdb_on_a_cordon_needs_no_intervention,
        the_message_for_a_closed_pdb_suggests_cordon_and_that_finishes_the_drain,
        a_revert_removes_our_cordon,
        an_existing_cordon_is_kept,
        a_pod_rule_evicts_a_virtual_machine_and_other_workloads_stay_paced,
        pod_rules_skip_and_wait_for_pods_and_the_first_match_wins,
    ]
}

fn cordoning_pool(case: &TestCase) -> Value {
    case.pool(&[NO_EXECUTE]).with(rollout(&json!({"cordon": true})))
}

fn is_cordoned(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true
}

async fn wait_until_cordoned(case: &TestCase) -> Result<Value> {
    case.wait_for_object(&node_path(&case.full_name("a")), is_cordoned).await
}

/// As Strimzi's drain cleaner does.
async fn each_pod_under_a_closed_pdb_gets_an_eviction_request_at_once(case: TestCase) -> Result<()> {
    const BROKERS: [&str; 2] = ["kafka-0", "kafka-1"];
    case.create_nodes(&["a"], &["spare"]).await?;
    let broker = create_custom_owner(&case).await?.with(labelled("app", "kafka"));
    let mut pods = Vec::new();
    for pod_name in BROKERS {
        pods.push(case.run_bare_pod(pod_name, "a", broker.clone()).await?);
    }
    case.create_pdb("kafka", BROKERS.len()).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_object(&node_path(&case.full_name("a")), |node| has_taint(node, DRAINING)).await?;
    let started_at = Instant::now();
    for pod_name in BROKERS {
        wait_until_true("its eviction is requested", async || !case.eviction_requests(pod_name).is_empty()).await?;
        let delay = case.eviction_requests(pod_name)[0].received_at.saturating_duration_since(started_at);
        assert!(delay < Duration::from_secs(15), "the request for {pod_name} took {delay:?}");
    }
    for pod in &pods {
        case.delete(&path_of(pod)).await?;
        case.run_bare_pod(name(pod), "spare", broker.clone()).await?;
    }
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("kafka"), 0);
    Ok(())
}

/// As Longhorn does for the instance manager of each Node.
async fn an_operator_that_deletes_its_pdb_on_a_cordon_needs_no_intervention(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.run_bare_pod("instance-manager", "a", create_custom_owner(&case).await?).await?;
    let manager_pdb = case.create_pdb("instance-manager", 1).await?;
    case.apply(&cordoning_pool(&case)).await?;
    assert!(has_taint(&wait_until_cordoned(&case).await?, QUEUED));
    case.delete(&path_of(&manager_pdb)).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("instance-manager"), 1);
    assert!(!case.has_ever_had_taint("a", DRAINING).await?, "the cordon replaces the pending NoSchedule taint");
    assert!(!is_cordoned(&case.get_node(&case.full_name("a")).await?));
    Ok(())
}

/// As the PostgreSQL operators do for a primary.
async fn the_message_for_a_closed_pdb_suggests_cordon_and_that_finishes_the_drain(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let postgres = create_custom_owner(&case).await?.with(labelled("app", "primary"));
    let primary = case.run_bare_pod("postgres-1", "a", postgres.clone()).await?;
    case.create_pdb("primary", 1).await?;
    let parts = [&case.full_name("a"), "primary-pdb", "cordon"];
    let message = case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "RollingOut", &parts).await?;
    assert!(!message.contains("unhealthyPodEvictionPolicy"), "that advice is for an unready Pod: {message}");
    assert!(!case.get_node_versions("a").await?.iter().any(is_cordoned), "`cordon` is off by default");

    case.apply(&cordoning_pool(&case)).await?;
    wait_until_cordoned(&case).await?;
    case.assert_running(std::slice::from_ref(&primary)).await?;
    case.run_bare_pod("postgres-2", "spare", postgres).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("postgres-1"), 1);
    Ok(())
}

async fn a_revert_removes_our_cordon(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    deploy_with_closed_pdb(&case, &["a", "a"]).await?;
    case.apply(&cordoning_pool(&case)).await?;
    wait_until_cordoned(&case).await?;
    case.delete(&path_of(&case.pool(&[]))).await?;
    case.wait_for_node_taints("a", &[]).await?;
    let node = case.get_node(&case.full_name("a")).await?;
    assert_eq!((is_cordoned(&node), annotation(&node, DRAIN_STATE)), (false, None));
    Ok(())
}

async fn an_existing_cordon_is_kept(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.deploy_workload(deployment("web", 1), &["a"]).await?;
    case.patch_node("a", &json!({"spec": {"unschedulable": true}})).await?;
    case.apply(&cordoning_pool(&case)).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("web"), 1);
    assert!(case.get_node_versions("a").await?.iter().skip_while(|node| !is_cordoned(node)).all(is_cordoned));
    Ok(())
}

/// As `KubeVirt` does: its webhook denies the eviction with 429, and the virtual machine migrates.
async fn a_pod_rule_evicts_a_virtual_machine_and_other_workloads_stay_paced(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    // The garbage collector cannot look up an owner of an unknown kind, and so keeps the Pod.
    let instance = object("kubevirt.io/v1", "VirtualMachineInstance", "vm").with(json!({"metadata": {"uid": "vm"}}));
    let source = case.run_bare_pod("virt-launcher-source", "a", cluster_api::owned_by(&instance)).await?;
    let web = case.deploy_workload(deployment("web", 3), &["a"; 3]).await?;
    case.proxy.inject_faults(|request| request.matches("POST", "/pods/virt-launcher-").then_some(Fault::Denied(429)));
    assert_contains(&assert_blocked_by(&case, &source).await?, "podRules");

    let rule = json!({"ownerKind": "VirtualMachineInstance.kubevirt.io", "action": "Evict"});
    case.apply(&case.pool(&[NO_EXECUTE]).with(rollout(&json!({"podRules": [rule]})))).await?;
    wait_until_true("its eviction is requested", async || !case.eviction_requests(name(&source)).is_empty()).await?;
    wait_for_ready_pods_on(&case, "web", 3, "spare").await?;
    assert_still_draining(&case, "a").await?;
    case.run_bare_pod("virt-launcher-target", "spare", cluster_api::owned_by(&instance)).await?;
    case.patch(&path_of(&source), &PodState::Succeeded.annotation()).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(web.get_min_ready_count().await?, 2);
    Ok(())
}

async fn pod_rules_skip_and_wait_for_pods_and_the_first_match_wins(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    // As Rook's crash collector is, it is pinned to its Node.
    let skipped = case.deploy_pinned_workload(deployment("collector", 1), &["a"]).await?.pods.remove(0);
    let awaited = case.run_bare_pod("backup", "a", json!({})).await?;
    let rules = json!([
        {"labelSelector": {"matchLabels": {"app": "backup"}}, "action": "WaitCompleted"},
        {"namespace": case.name, "action": "Skip"},
    ]);
    let pool = case.pool(&[NO_EXECUTE]).with(rollout(&json!({"podRules": rules})));
    case.apply_and_wait_for_message(&pool, "Blocked", &["backup"]).await?;
    case.assert_running(&[skipped, awaited.clone()]).await?;
    case.patch(&path_of(&awaited), &PodState::Succeeded.annotation()).await?;
    wait_until_applied(&case, &["a"]).await?;
    wait_until_deleted_from(&case, "collector", "a").await?;
    assert_eq!(case.eviction_requests("").len(), 0);
    Ok(())
}
