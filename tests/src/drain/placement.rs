//! A Pod blocks its Node while no other Node matches its placement constraints.

use super::*;

#[tokio::test]
async fn a_pod_with_no_destination_is_not_evicted() -> Result<()> {
    run_test_cases![
        its_node_selector_fits_no_other_node,
        its_required_affinity_fits_no_other_node,
        its_volume_fits_no_other_node,
        its_claim_is_being_deleted,
        the_other_node_is_cordoned,
        the_other_node_is_not_ready,
        the_other_node_has_a_taint_now,
        the_other_node_is_queued_for_a_taint,
        its_toleration_for_the_other_node_is_timed,
    ]
}

fn zone_affinity() -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["north"]}]}]})
}

/// The Pod of `web` on Node `a` blocks until `remedy` has run, and then moves to the Node `spare`.
async fn assert_blocked_until(case: &TestCase, web: Workload, remedy: impl Future<Output = Result<()>>) -> Result<()> {
    assert_blocked_by(case, &web.pods[0]).await?;
    remedy.await?;
    wait_until_applied(case, &["a"]).await?;
    wait_for_ready_pods_on(case, "web", 1, "spare").await.map(drop)
}

async fn deploy_web(case: &TestCase, patch: Value) -> Result<Workload> {
    case.create_nodes(&["a"], &["spare"]).await?;
    case.deploy_workload(deployment("web", 1).with(in_template(patch)), &["a"]).await
}

async fn untaint_spare(case: &TestCase) -> Result<()> {
    case.edit_taints(&case.full_name("spare"), Vec::clear).await.map(drop)
}

async fn its_node_selector_fits_no_other_node(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &["spare"]).await?;
    let web = case.deploy_pinned_workload(deployment("web", 1), &["a"]).await?;
    assert_blocked_until(&case, web, allow_on_node(&case, "web", "spare")).await
}

async fn its_required_affinity_fits_no_other_node(case: TestCase) -> Result<()> {
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": zone_affinity()}});
    let web = deploy_web(&case, json!({"spec": {"affinity": affinity}})).await?;
    case.patch_node("a", &labelled("zone", "north")).await?;
    assert_blocked_until(&case, web, case.patch_node("spare", &labelled("zone", "north"))).await
}

async fn its_volume_fits_no_other_node(case: TestCase) -> Result<()> {
    let web = deploy_web(&case, create_bound_volume(&case, &zone_affinity()).await?).await?;
    case.patch_node("a", &labelled("zone", "north")).await?;
    assert_blocked_until(&case, web, case.patch_node("spare", &labelled("zone", "north"))).await
}

async fn its_claim_is_being_deleted(case: TestCase) -> Result<()> {
    let web = deploy_web(&case, create_bound_volume(&case, &zone_affinity()).await?).await?;
    case.patch_node("spare", &labelled("zone", "north")).await?;
    case.delete(&format!("/api/v1/namespaces/{}/persistentvolumeclaims/data", case.name)).await?;
    assert_blocked_by(&case, &web.pods[0]).await?;
    case.wait_for_message(&case.pool(&[]), "Blocked", &["data", "deleted"]).await.map(drop)
}

async fn the_other_node_is_cordoned(case: TestCase) -> Result<()> {
    let web = deploy_web(&case, json!({})).await?;
    case.patch_node("spare", &json!({"spec": {"unschedulable": true}})).await?;
    assert_blocked_until(&case, web, case.patch_node("spare", &json!({"spec": {"unschedulable": false}}))).await
}

async fn the_other_node_is_not_ready(case: TestCase) -> Result<()> {
    // With this toleration, only the Ready condition excludes the Node.
    let web = deploy_web(&case, tolerating_keys(&["node.kubernetes.io/not-ready"])).await?;
    case.set_condition("spare", "Ready", "False").await?;
    assert_blocked_until(&case, web, case.set_condition("spare", "Ready", "True")).await
}

async fn the_other_node_has_a_taint_now(case: TestCase) -> Result<()> {
    let web = deploy_web(&case, json!({})).await?;
    case.edit_taints(&case.full_name("spare"), |taints| taints.push(taint("theirs:NoSchedule"))).await?;
    assert_blocked_until(&case, web, untaint_spare(&case)).await
}

async fn the_other_node_is_queued_for_a_taint(case: TestCase) -> Result<()> {
    let web = deploy_web(&case, json!({})).await?;
    case.run_bare_pod("bare", "spare", json!({})).await?;
    let other = case.label_extra_pool("other", &["spare"], &["other:NoExecute"]).await?;
    case.apply_and_wait_for_message(&other, "Blocked", &["bare"]).await?;
    assert_blocked_until(&case, web, async { case.delete(&path_of(&other)).await.map(drop) }).await
}

async fn its_toleration_for_the_other_node_is_timed(case: TestCase) -> Result<()> {
    let timed = json!({"key": "theirs", "effect": "NoExecute", "tolerationSeconds": 3600});
    let web = deploy_web(&case, toleration(&timed)).await?;
    case.edit_taints(&case.full_name("spare"), |taints| taints.push(taint("theirs:NoExecute"))).await?;
    assert_blocked_until(&case, web, untaint_spare(&case)).await
}
