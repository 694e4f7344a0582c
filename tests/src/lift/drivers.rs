//! Which Pod of a DaemonSet lifts a taint.

use super::*;

#[tokio::test]
async fn only_the_drivers_own_ready_pod_lifts_the_taint() -> Result<()> {
    run_test_cases![
        a_joining_node_is_never_schedulable_before_the_driver_is_ready,
        a_pod_on_another_node_lifts_nothing,
        a_terminating_pod_lifts_nothing,
        another_daemon_sets_pod_lifts_nothing,
        a_pod_from_before_the_node_registered_lifts_nothing_until_it_is_replaced,
        an_older_pod_counts_once_it_turns_ready,
        a_driver_that_fails_later_does_not_restore_the_taint,
        a_manually_set_taint_stays_during_a_driver_upgrade,
    ]
}

async fn a_joining_node_is_never_schedulable_before_the_driver_is_ready(case: TestCase) -> Result<()> {
    case.apply_in_namespace(
        deployment("trainer", 1).with(in_template(json!({"spec": {"nodeSelector": {"test-case": case.name}}}))),
    )
    .await?;
    let driver = join_node(&case).await?;
    assert_not_lifted(&case).await?;
    case.set_pod_state(&driver, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await?;
    let trainer = case.wait_for_case_pods("trainer", 1, is_ready).await?.remove(0);

    let ready_at = case.find_pod_event_version(&driver, |event| is_ready(&event["object"])).await?;
    for node in case.get_node_versions("a").await?.iter().filter(|node| resource_version(node) < ready_at) {
        assert!(has_taint(node, STARTUP) || has_taint(node, PENDING), "it was schedulable with {:?}", taints_of(node));
    }
    assert!(ready_at < case.find_pod_event_version(&trainer, |event| !node_of(&event["object"]).is_empty()).await?);
    Ok(())
}

async fn a_pod_on_another_node_lifts_nothing(case: TestCase) -> Result<()> {
    join_node(&case).await?;
    case.create(&case.pool_node("b", &[STARTUP])).await?;
    let pods = case.wait_for_unready_pods("installer", 2).await?;
    case.set_pod_state(pods.iter().find(|pod| node_of(pod) == case.full_name("b")).unwrap(), PodState::Ready).await?;
    case.wait_for_node_taints("b", &[]).await?;
    assert_not_lifted(&case).await
}

async fn a_terminating_pod_lifts_nothing(case: TestCase) -> Result<()> {
    let old = join_node(&case).await?;
    case.set_pod_state(&old, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await?;
    case.wait_until_idle().await?;
    case.leave_terminating(&old).await?;
    add_taint_manually(&case).await?;
    case.wait_for_message(&case.pool(&[]), "Applied", &["installer"]).await?;
    assert_not_lifted(&case).await?;

    case.patch(&path_of(&old), &stuck_terminating(false)).await?;
    case.set_pod_state(&case.wait_for_unready_pods("installer", 1).await?[0], PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn another_daemon_sets_pod_lifts_nothing(case: TestCase) -> Result<()> {
    let own = join_node(&case).await?;
    // One has the driver's labels, and the other has its name too, in another namespace.
    let ready = PodState::Ready.annotation().with(json!({"spec": {"nodeSelector": {"test-case": case.name}}}));
    let alike = driver("installer").with(in_template(ready));
    case.create(&object("v1", "Namespace", &case.full_name("other"))).await?;
    let namesake = case.create(&alike.clone().with(in_namespace(&case.full_name("other")))).await?;
    let lookalike = case.apply_in_namespace(alike.with(json!({"metadata": {"name": "installer-v2"}}))).await?;
    for set in [namesake, lookalike] {
        case.wait_for_object(&path_of(&set), |set| set["status"]["numberReady"] == 1).await?;
    }
    assert_not_lifted(&case).await?;
    case.set_pod_state(&own, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await
}

/// Deletes Node `a` and registers it again, later than anything that has happened to its Pods.
async fn register_again(case: &TestCase) -> Result<()> {
    // The server keeps times in whole seconds.
    let second = chrono::Utc::now().timestamp();
    wait_until_true("the next second has begun", async || chrono::Utc::now().timestamp() > second).await?;
    case.delete(&node_path(&case.full_name("a"))).await?;
    case.create(&case.pool_node("a", &[STARTUP])).await?;
    case.wait_for_node_taints("a", &[PENDING]).await
}

async fn a_pod_from_before_the_node_registered_lifts_nothing_until_it_is_replaced(case: TestCase) -> Result<()> {
    let old = case.set_pod_state(&join_node(&case).await?, PodState::Ready).await?;
    register_again(&case).await?;
    case.wait_for_message(&case.pool(&[]), "Applied", &[name(&old), "delete"]).await?;
    assert_not_lifted(&case).await?;
    case.delete(&path_of(&old)).await?;
    case.set_pod_state(&case.wait_for_unready_pods("installer", 1).await?[0], PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn an_older_pod_counts_once_it_turns_ready(case: TestCase) -> Result<()> {
    let old = join_node(&case).await?;
    register_again(&case).await?;
    case.set_pod_state(&old, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await
}

/// The driver turns Ready, which lifts the taint, and then fails.
async fn lift_and_fail(case: &TestCase) -> Result<Value> {
    let pod = case.set_pod_state(&join_node(case).await?, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await?;
    case.wait_until_idle().await?;
    case.set_pod_state(&pod, PodState::Unready).await
}

async fn a_driver_that_fails_later_does_not_restore_the_taint(case: TestCase) -> Result<()> {
    lift_and_fail(&case).await?;
    // This edit makes the controller reconcile the Node again.
    let edit = in_template(json!({"spec": {"taints": declared(&[ONCE, "other:NoSchedule"])}}));
    case.apply_and_wait_for_message(&pool_waiting_for(&case, "installer").with(edit), "Applied", &[]).await?;
    case.wait_until_idle().await?;
    assert_eq!(case.get_taints(&case.full_name("a")).await?, ["other:NoSchedule"]);
    Ok(())
}

async fn a_manually_set_taint_stays_during_a_driver_upgrade(case: TestCase) -> Result<()> {
    let pod = lift_and_fail(&case).await?;
    add_taint_manually(&case).await?;
    case.wait_for_message(&case.pool(&[]), "Applied", &["installer"]).await?;
    assert_not_lifted(&case).await?;
    case.set_pod_state(&pod, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await
}

#[tokio::test]
async fn a_taint_set_manually_is_not_lifted_for_a_pod_that_a_lagging_watch_shows_as_ready() -> Result<()> {
    let shared = SharedCluster::start().await?;
    let case = shared.create_test_case().await?;
    let _controller = case.start_controller(&[]).await?;
    let pod = join_node(&case).await?;
    // While this Node waits, the controller keeps its list of the DaemonSet's Pods.
    case.create(&case.pool_node("b", &[STARTUP])).await?;
    case.wait_for_node_taints("b", &[PENDING]).await?;
    case.set_pod_state(&pod, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await?;
    case.wait_until_idle().await?;

    let _watch = case.proxy.block_requests(|request| request.matches("WATCH", "/pods"));
    case.set_pod_state(&pod, PodState::Unready).await?;
    add_taint_manually(&case).await?;
    case.wait_until_idle().await?;
    assert_not_lifted(&case).await
}
