//! A Pod that would not be recreated, or that opts out of eviction, blocks its Node.

use super::*;

const DRAIN_LABEL: &str = "cluster.x-k8s.io/drain";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

#[tokio::test]
async fn no_pod_is_evicted_that_would_not_be_recreated() -> Result<()> {
    run_test_cases![
        blocked_nodes_are_named_and_the_others_are_drained,
        a_pod_with_no_controller_blocks_until_it_is_deleted,
        an_unknown_controller_blocks_until_a_pdb_selects_its_pod,
        a_job_runs_to_completion_even_under_a_pdb,
        a_steady_queue_of_jobs_on_a_full_cluster_does_not_prevent_the_taint,
        a_node_that_waits_for_a_job_yields_to_one_that_can_drain,
        the_label_wait_completed_blocks,
        not_safe_to_evict_blocks,
        do_not_disrupt_blocks_even_a_pod_that_is_safe_to_evict,
        safe_to_evict_overrides_the_owner_and_the_drain_label,
        two_pdbs_block_until_one_is_deleted,
        a_pod_that_opts_out_during_the_drain_releases_its_node,
        a_pod_that_tolerates_the_taint_blocks_nothing,
        daemon_static_finished_and_terminating_pods_neither_block_nor_are_evicted,
    ]
}

/// Declares the taint, and asserts that Node `a` drains, but is `Blocked` by `pod` and does not evict it.
async fn assert_waits_for_completion(case: &TestCase, pod: &Value) -> Result<()> {
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &[&case.full_name("a"), name(pod)]).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    case.assert_running(std::slice::from_ref(pod)).await?;
    ensure!(case.eviction_requests("").is_empty(), "an eviction was requested");
    Ok(())
}

async fn blocked_nodes_are_named_and_the_others_are_drained(case: TestCase) -> Result<()> {
    case.create_nodes(&["a", "b", "c", "d"], &["spare"]).await?;
    let pods = [
        case.run_bare_pod("bare", "a", json!({})).await?,
        case.deploy_workload(job("report"), &["b"]).await?.pods.remove(0),
        case.deploy_pinned_workload(deployment("pinned", 1), &["c"]).await?.pods.remove(0),
    ];
    let unrelated = case.deploy_workload(deployment("api", 1), &["a"]).await?;
    case.deploy_pinned_workload(deployment("web", 1), &["d"]).await?;
    allow_on_node(&case, "web", "spare").await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("d", &[NO_EXECUTE]).await?;
    case.assert_running(&[&pods[..], &unrelated.pods].concat()).await?;
    case.wait_for_message(&case.pool(&[]), "Blocked", &pods.each_ref().map(name)).await?;

    case.delete(&path_of(&pods[0])).await?;
    case.patch(&path_of(&pods[1]), &PodState::Succeeded.annotation()).await?;
    let tolerate =
        json!([{"op": "add", "path": "/spec/tolerations/-", "value": {"key": "deadly", "operator": "Exists"}}]);
    case.patch(&path_of(&pods[2]), &tolerate).await?;
    wait_until_applied(&case, &["a", "b", "c", "d"]).await?;
    case.assert_running(&pods[2..]).await
}

async fn a_pod_with_no_controller_blocks_until_it_is_deleted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let pod = case.run_bare_pod("bare", "a", json!({})).await?;
    case.create_pdb("bare", 0).await?;
    assert_blocked_by(&case, &pod).await?;
    case.delete(&path_of(&pod)).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn an_unknown_controller_blocks_until_a_pdb_selects_its_pod(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    assert_blocked_by(&case, &case.run_bare_pod("database", "a", create_custom_owner(&case).await?).await?).await?;
    case.apply_pdb("database", 0).await?;
    // Nothing replaces this Pod, so the drain must not wait for a replacement.
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("database"), 1);
    Ok(())
}

async fn a_job_runs_to_completion_even_under_a_pdb(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let report = case.deploy_workload(job("report"), &["a"]).await?;
    case.create_pdb("report", 0).await?;
    assert_waits_for_completion(&case, &report.pods[0]).await?;
    case.patch(&path_of(&report.pods[0]), &PodState::Succeeded.annotation()).await?;
    wait_until_applied(&case, &["a"]).await?;
    case.wait_for_object(&path_of(&report.object), |job| job["status"]["succeeded"] == 1).await?;
    assert_eq!(case.eviction_requests("").len(), 0);
    Ok(())
}

async fn a_steady_queue_of_jobs_on_a_full_cluster_does_not_prevent_the_taint(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    // Four Pods fill both Nodes, and two more are always Pending.
    let queue = job("batch").with(json!({"spec": {"parallelism": 6, "completions": 1000}}));
    case.deploy_workload(queue.with(in_template(cpu_request(4))), &["a", "a", "spare", "spare"]).await?;
    let complete_oldest_pod = async || {
        let pods = case.list_case_pods("batch").await?;
        let running = pods.iter().filter(|pod| is_ready(pod));
        if let Some(oldest) = running.min_by_key(|pod| pod["metadata"]["creationTimestamp"].as_str())
            && pods.iter().any(|pod| node_of(pod).is_empty())
        {
            case.patch(&path_of(oldest), &PodState::Succeeded.annotation()).await?;
        }
        Ok(())
    };
    run_with_stand_in(Duration::from_secs(1), complete_oldest_pod, run_rollout(&case, &["a"])).await?;
    assert_eq!(case.eviction_requests("").len(), 0);
    let versions = case.get_node_versions("a").await?;
    assert!(versions.iter().any(|node| has_taint(node, DRAINING)), "Node a was empty by chance");
    Ok(())
}

async fn a_node_that_waits_for_a_job_yields_to_one_that_can_drain(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    let report = case.deploy_workload(job("report"), &["a"]).await?;
    case.deploy_workload(deployment("web", 1), &["b"]).await?;
    assert_waits_for_completion(&case, &report.pods[0]).await?;
    case.add_to_pool("b").await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    assert_eq!(case.get_max_draining_count().await?, 1);
    case.assert_running(&report.pods).await
}

/// Asserts that a Deployment's Pod blocks once it is patched with `opt_out`, and is evicted after `revert`.
async fn assert_opt_out_blocks(case: TestCase, opt_out: Value, revert: Value) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let pod = case.deploy_workload(deployment("web", 1), &["a"]).await?.pods.remove(0);
    case.patch(&path_of(&pod), &opt_out).await?;
    assert_blocked_by(&case, &pod).await?;
    case.patch(&path_of(&pod), &revert).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("web"), 1);
    Ok(())
}

async fn the_label_wait_completed_blocks(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let pod = case.deploy_workload(deployment("web", 1), &["a"]).await?.pods.remove(0);
    // Cluster API matches the value in any case, with or without the hyphen.
    case.patch(&path_of(&pod), &labelled(DRAIN_LABEL, "WaitCompleted")).await?;
    assert_waits_for_completion(&case, &pod).await?;
    case.patch(&path_of(&pod), &labelled(DRAIN_LABEL, ())).await?;
    wait_until_applied(&case, &["a"]).await?;
    assert_eq!(case.count_evictions("web"), 1);
    Ok(())
}

async fn not_safe_to_evict_blocks(case: TestCase) -> Result<()> {
    assert_opt_out_blocks(case, annotated(SAFE_TO_EVICT, "false"), annotated(SAFE_TO_EVICT, ())).await
}

async fn do_not_disrupt_blocks_even_a_pod_that_is_safe_to_evict(case: TestCase) -> Result<()> {
    let opt_out = annotated(DO_NOT_DISRUPT, "true").with(annotated(SAFE_TO_EVICT, "true"));
    assert_opt_out_blocks(case, opt_out, annotated(DO_NOT_DISRUPT, ())).await
}

async fn safe_to_evict_overrides_the_owner_and_the_drain_label(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let safe = || annotated(SAFE_TO_EVICT, "true");
    case.run_bare_pod("bare", "a", safe()).await?;
    case.run_bare_pod("database", "a", create_custom_owner(&case).await?.with(safe())).await?;
    case.deploy_workload(job("report").with(in_template(safe())), &["a"]).await?;
    case.deploy_workload(
        deployment("web", 1).with(in_template(safe().with(labelled(DRAIN_LABEL, "wait-completed")))),
        &["a"],
    )
    .await?;
    run_rollout(&case, &["a"]).await?;
    assert_eq!(["bare", "database", "report", "web"].map(|app| case.count_evictions(app)), [1; 4]);
    Ok(())
}

async fn two_pdbs_block_until_one_is_deleted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(deployment("web", 1), &["a"]).await?;
    case.create_pdb("web", 0).await?;
    let second = case.apply_in_namespace(pdb("web", 0).with(named("second-pdb"))).await?;
    case.apply_and_wait_for_message(
        &case.pool(&[NO_EXECUTE]),
        "Blocked",
        &[name(&web.pods[0]), "web-pdb", "second-pdb"],
    )
    .await?;
    case.assert_running(&web.pods).await?;
    case.delete(&path_of(&second)).await?;
    wait_until_applied(&case, &["a"]).await
}

async fn a_pod_that_opts_out_during_the_drain_releases_its_node(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(replica_set("web", 2), &["a", "a"]).await?;
    case.make_replacements_unready(&web).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_unready_pods("web", 1).await?;
    let remaining = case.wait_for_case_pods("web", 1, is_ready).await?;
    case.patch(&path_of(&remaining[0]), &annotated(SAFE_TO_EVICT, "false")).await?;
    case.make_replacements_ready(&web).await?;
    case.wait_for_case_pods("web", 2, is_ready).await?;
    case.wait_for_message(&case.pool(&[]), "Blocked", &[&case.full_name("a"), name(&remaining[0])]).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    case.assert_running(&remaining).await
}

async fn a_pod_that_tolerates_the_taint_blocks_nothing(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    let pod =
        case.run_bare_pod("bare", "a", tolerating_keys(&["deadly"]).with(annotated(SAFE_TO_EVICT, "false"))).await?;
    run_rollout(&case, &["a"]).await?;
    assert!(!case.has_ever_had_taint("a", DRAINING).await?);
    case.assert_running(&[pod]).await
}

async fn daemon_static_finished_and_terminating_pods_neither_block_nor_are_evicted(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    case.deploy_daemon_set(daemon_set("agent").with(in_template(annotated(SAFE_TO_EVICT, "false")))).await?;
    case.wait_for_case_pods("agent", 1, is_ready).await?;
    case.run_bare_pod("static", "a", annotated("kubernetes.io/config.mirror", "x")).await?;
    case.run_bare_pod("succeeded", "a", PodState::Succeeded.annotation()).await?;
    case.run_bare_pod("failed", "a", PodState::Failed.annotation()).await?;
    let terminating =
        case.run_bare_pod("terminating", "a", json!({"spec": {"terminationGracePeriodSeconds": 2}})).await?;
    case.leave_terminating(&terminating).await?;
    run_rollout(&case, &["a"]).await?;
    assert_eq!(case.eviction_requests("").len(), 0);
    Ok(())
}
