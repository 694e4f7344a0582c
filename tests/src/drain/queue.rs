//! Which Node drains next, and when it frees its slot among `maxEvictingNodes`.

use super::*;

const PAUSED: &str = "cluster.x-k8s.io/paused";

#[tokio::test]
async fn a_node_that_cannot_drain_does_not_stall_the_queue() -> Result<()> {
    run_test_cases![
        a_node_that_is_not_ready_starts_no_drain_and_is_tainted_once_it_is_empty,
        a_node_that_stops_being_ready_is_released,
        a_released_node_keeps_its_slot_while_a_disruption_is_open,
        deleting_a_draining_node_frees_its_slot,
        a_node_that_is_being_deleted_starts_no_drain,
        a_node_whose_machine_is_paused_starts_no_drain,
        pausing_the_group_stops_its_evictions,
        a_node_whose_writes_are_refused_frees_its_slot,
        two_groups_with_the_same_taint_are_applied_together,
        a_drain_ends_if_its_last_pod_is_deleted_while_another_write_is_in_flight,
    ]
}

/// Creates Node `a`, and Node `b`, which runs `api` and is not in the pool yet.
async fn create_two_nodes(case: &TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["b", "spare"]).await?;
    case.deploy_pinned_workload(deployment("api", 1), &["b"]).await?;
    allow_on_node(case, "api", "spare").await
}

/// Calls [`create_two_nodes`], and runs `web` on Node `a`.
async fn deploy_on_two_nodes(case: &TestCase) -> Result<Workload> {
    create_two_nodes(case).await?;
    case.deploy_workload(deployment("web", 1), &["a"]).await
}

/// Stalls the drain of Node `a` on the closed PDB of `web`, with Node `b` queued behind it.
async fn queue_b_behind_a(case: &TestCase) -> Result<Workload> {
    create_two_nodes(case).await?;
    let web = deploy_with_closed_pdb(case, &["a", "a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    case.add_to_pool("b").await?;
    case.wait_for_node_taints("b", &[QUEUED]).await?;
    Ok(web)
}

async fn a_node_that_is_not_ready_starts_no_drain_and_is_tainted_once_it_is_empty(case: TestCase) -> Result<()> {
    let web = deploy_on_two_nodes(&case).await?;
    case.add_to_pool("b").await?;
    case.set_condition("a", "Ready", "False").await?;
    case.wait_until_idle().await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.assert_running(&web.pods).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    case.delete(&path_of(&web.pods[0])).await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    assert_eq!((case.has_ever_had_taint("a", DRAINING).await?, case.eviction_requests("web").len()), (false, 0));
    Ok(())
}

async fn a_node_that_stops_being_ready_is_released(case: TestCase) -> Result<()> {
    queue_b_behind_a(&case).await?;
    case.set_condition("a", "Ready", "False").await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    case.set_condition("a", "Ready", "True").await?;
    case.wait_for_node_taints("a", &[QUEUED, DRAINING]).await?;
    open_pdb(&case, "web").await?;
    wait_until_applied(&case, &["a", "b"]).await?;
    assert_eq!(case.get_max_draining_count().await?, 1);
    Ok(())
}

async fn a_released_node_keeps_its_slot_while_a_disruption_is_open(case: TestCase) -> Result<()> {
    create_two_nodes(&case).await?;
    // A StatefulSet creates no replacement while the Pod is terminating.
    let db = case.deploy_workload(stateful_set("db", 1).with(in_template(slow_termination())), &["a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_case_pods("db", 1, is_terminating).await?;
    case.add_to_pool("b").await?;
    case.set_condition("a", "Ready", "False").await?;
    case.wait_for_object(&node_path(&case.full_name("a")), |node| !has_taint(node, DRAINING)).await?;
    case.wait_for_node_taints("b", &[QUEUED]).await?;
    case.wait_until_idle().await?;
    assert!(!case.has_ever_had_taint("b", DRAINING).await?, "the disruption of db is open");

    case.delete(&path_of(&db.pods[0])).await?;
    wait_until_applied(&case, &["a", "b"]).await
}

async fn deleting_a_draining_node_frees_its_slot(case: TestCase) -> Result<()> {
    queue_b_behind_a(&case).await?;
    case.delete(&node_path(&case.full_name("a"))).await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    wait_until_applied(&case, &["b"]).await
}

async fn a_node_that_is_being_deleted_starts_no_drain(case: TestCase) -> Result<()> {
    let web = deploy_on_two_nodes(&case).await?;
    case.add_to_pool("b").await?;
    case.patch_node("a", &json!({"metadata": {"finalizers": ["example.com/termination"]}})).await?;
    case.delete(&node_path(&case.full_name("a"))).await?;
    case.wait_until_idle().await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.assert_running(&web.pods).await?;
    assert_eq!((case.has_ever_had_taint("a", DRAINING).await?, case.eviction_requests("web").len()), (false, 0));
    case.patch_node("a", &json!({"metadata": {"finalizers": null}})).await?;
    wait_until_applied(&case, &["b"]).await
}

async fn a_node_whose_machine_is_paused_starts_no_drain(case: TestCase) -> Result<()> {
    let web = deploy_on_two_nodes(&case).await?;
    case.add_to_pool("b").await?;
    case.apply_and_wait_for_message(&machine(&case.full_name("a"), &[]).with(annotated(PAUSED, "")), "Paused", &[])
        .await?;
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.assert_running(&web.pods).await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn pausing_the_group_stops_its_evictions(case: TestCase) -> Result<()> {
    let web = queue_b_behind_a(&case).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]).with(annotated(PAUSED, "")), "Paused", &[]).await?;
    open_pdb(&case, "web").await?;
    case.assert_running(&web.pods).await?;
    assert_eq!(case.count_evictions(""), 0);
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_until_applied(&case, &["a", "b"]).await
}

async fn a_node_whose_writes_are_refused_frees_its_slot(case: TestCase) -> Result<()> {
    let web = deploy_on_two_nodes(&case).await?;
    let path = node_path(&case.full_name("a"));
    case.proxy.inject_faults(move |request| request.matches("PATCH", &path).then_some(Fault::Status(403)));
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "WriteRefused", &[&case.full_name("a")]).await?;
    case.add_to_pool("b").await?;
    case.wait_for_node_taints("b", &[NO_EXECUTE]).await?;
    case.assert_running(&web.pods).await?;
    case.proxy.clear_faults();
    wait_until_applied(&case, &["a", "b"]).await
}

async fn two_groups_with_the_same_taint_are_applied_together(case: TestCase) -> Result<()> {
    queue_b_behind_a(&case).await?;
    let second_pool = case.label_extra_pool("second", &["a", "b"], &[NO_EXECUTE]).await?;
    case.apply_and_wait_for_message(&second_pool, "RollingOut", &[]).await?;
    open_pdb(&case, "web").await?;
    case.wait_for_message(&second_pool, "Applied", &[]).await?;
    for node in ["a", "b"] {
        assert_eq!(case.get_taints(&case.full_name(node)).await?, [NO_EXECUTE]);
    }
    Ok(())
}

async fn a_drain_ends_if_its_last_pod_is_deleted_while_another_write_is_in_flight(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_workload(deployment("web", 1).with(in_template(stuck_terminating(true))), &["a"]).await?;
    case.apply(&case.pool(&[NO_EXECUTE, "other:NoSchedule"])).await?;
    case.wait_for_case_pods("web", 1, is_terminating).await?;
    let path = node_path(&case.full_name("a"));
    let write = case.proxy.block_requests(move |request| request.matches("PATCH", &path));
    case.edit_taints(&case.full_name("a"), |taints| taints.retain(|taint| taint["key"] != "other")).await?;
    write.wait_for_request().await?;
    case.delete(&path_of(&web.pods[0])).await?;
    case.wait_for_case_pods("web", 1, is_ready).await?;
    drop(write);
    case.wait_for_node_taints("a", &[NO_EXECUTE, "other:NoSchedule"]).await?;
    wait_until_applied(&case, &["a"]).await
}

#[tokio::test]
async fn if_a_lost_response_starts_two_drains_one_node_is_released() -> Result<()> {
    // It blocks the watch of all Nodes, so no other test case may run concurrently.
    let shared = SharedCluster::start().await?;
    let case = shared.create_test_case().await?;
    let _controller = case.start_controller(&[]).await?;
    case.create_nodes(&["a", "b"], &["spare"]).await?;
    deploy_with_closed_pdb(&case, &["a", "b"]).await?;
    let blockers = [case.run_bare_pod("on-a", "a", json!({})).await?, case.run_bare_pod("on-b", "b", json!({})).await?];
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &["on-a", "on-b"]).await?;
    for node in ["a", "b"] {
        case.wait_for_node_taints(node, &[QUEUED]).await?;
    }
    case.wait_until_idle().await?;

    // The write that starts the first drain succeeds, but the controller cannot observe that.
    let watch = case.proxy.block_requests(|request| request.matches("WATCH", NODES));
    let (path, mut next) = (node_path(&case.full_name("a")), Fault::DropResponse);
    case.proxy.inject_faults(move |request| {
        request.matches("PATCH", &path).then(|| std::mem::replace(&mut next, Fault::Status(500)))
    });
    for (node, blocker) in ["a", "b"].into_iter().zip(&blockers) {
        case.delete(&path_of(blocker)).await?;
        case.wait_for_node_taints(node, &[QUEUED, DRAINING]).await?;
    }
    case.proxy.clear_faults();
    drop(watch);
    wait_until("one Node is queued again", async || {
        let taints =
            [case.get_taints(&case.full_name("a")).await?, case.get_taints(&case.full_name("b")).await?].concat();
        ensure!(taints.iter().filter(|taint| *taint == DRAINING).count() == 1, "their taints are {taints:?}");
        Ok(())
    })
    .await?;
    open_pdb(&case, "web").await?;
    wait_until_applied(&case, &["a", "b"]).await
}
