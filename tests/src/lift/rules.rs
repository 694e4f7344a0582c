//! When a `lift` entry is satisfied, and which taints it may remove.

use super::*;

#[tokio::test]
async fn a_taint_is_lifted_when_all_its_conditions_are_true() -> Result<()> {
    run_test_cases![
        every_condition_of_an_entry_must_be_true,
        every_declarations_entry_must_be_satisfied,
        each_kind_can_lift,
        an_effect_narrows_an_entry_and_a_kubelets_taint_is_lifted_too,
        an_always_taint_of_another_declaration_stays,
        a_paused_declaration_lifts_nothing,
        a_taint_that_talos_manages_stays,
    ]
}

fn when_labelled() -> Value {
    json!({"nodeSelector": {"matchLabels": {"driver": "installed"}}})
}

async fn label_node(case: &TestCase, node: &str) -> Result<()> {
    case.patch_node(node, &labelled("driver", "installed")).await
}

async fn every_condition_of_an_entry_must_be_true(case: TestCase) -> Result<()> {
    let pod = join_node(&case).await?;
    let parts =
        json!({"nodeCondition": "BurnInPassed", "daemonSetReady": {"namespace": case.name, "name": "installer"}});
    case.apply_and_wait_for_message(&lifting_when(case.pool(&[ONCE]), &parts.with(when_labelled())), "Applied", &[])
        .await?;

    case.set_condition("a", "BurnInPassed", "False").await?;
    label_node(&case, "a").await?;
    case.set_pod_state(&pod, PodState::Ready).await?;
    case.wait_for_message(&case.pool(&[]), "Applied", &["BurnInPassed"]).await?;
    assert_not_lifted(&case).await?;

    case.patch_node("a", &labelled("driver", ())).await?;
    case.set_condition("a", "BurnInPassed", "True").await?;
    assert_not_lifted(&case).await?;

    case.set_pod_state(&pod, PodState::Unready).await?;
    label_node(&case, "a").await?;
    case.wait_for_message(&case.pool(&[]), "Applied", &["installer"]).await?;
    assert_not_lifted(&case).await?;

    case.set_pod_state(&pod, PodState::Ready).await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn every_declarations_entry_must_be_satisfied(case: TestCase) -> Result<()> {
    let pod = join_node(&case).await?;
    let own = lifting_when(machine(&case.full_name("a"), &[]), &json!({"nodeCondition": "BurnInPassed"}));
    case.apply_and_wait_for_message(&own, "Applied", &[]).await?;
    case.set_pod_state(&pod, PodState::Ready).await?;
    case.wait_for_message(&own, "Applied", &["BurnInPassed"]).await?;
    assert_not_lifted(&case).await?;
    case.set_condition("a", "BurnInPassed", "True").await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn each_kind_can_lift(case: TestCase) -> Result<()> {
    for kind in ["Machine", "MachineSet", "MachineDeployment", "MachinePool"] {
        let node = kind.to_lowercase();
        let (full, selected) = (case.full_name(&node), labelled("pool", case.full_name(&node)));
        let declaration = if kind == "Machine" { machine(&full, &[ONCE]) } else { group(kind, &full, &[ONCE]) };
        case.apply(&lifting_when(declaration, &when_labelled())).await?;
        if matches!(kind, "MachineSet" | "MachineDeployment") {
            case.apply(&machine(&full, &[]).with(selected.clone())).await?;
        }
        case.create(&case.unpooled_node(&node, &[STARTUP]).with(selected)).await?;
        case.wait_for_node_taints(&node, &[PENDING]).await?;
        label_node(&case, &node).await?;
        case.wait_for_node_taints(&node, &[]).await?;
    }
    Ok(())
}

async fn an_effect_narrows_an_entry_and_a_kubelets_taint_is_lifted_too(case: TestCase) -> Result<()> {
    let entries = json!([
        {"key": "narrow", "effect": "NoSchedule", "when": when_labelled()},
        {"key": "wide", "when": when_labelled()},
    ]);
    let taints = ["narrow:NoSchedule", "narrow:PreferNoSchedule", "wide:NoSchedule", "wide=x:NoExecute"];
    case.create(&case.pool_node("a", &taints)).await?;
    case.apply_and_wait_for_message(&with_lift(case.pool(&[]), &entries), "Applied", &[]).await?;
    assert_eq!(case.get_taints(&case.full_name("a")).await?, taints);
    label_node(&case, "a").await?;
    case.wait_for_node_taints("a", &["narrow:PreferNoSchedule"]).await
}

async fn an_always_taint_of_another_declaration_stays(case: TestCase) -> Result<()> {
    case.create_nodes(&["a"], &[]).await?;
    label_node(&case, "a").await?;
    case.apply_and_wait_for_message(&case.pool(&[PENDING]), "Applied", &[]).await?;
    case.apply_and_wait_for_message(
        &lifting_when(machine(&case.full_name("a"), &[]), &when_labelled()),
        "Conflict",
        &[KEY],
    )
    .await?;
    assert_not_lifted(&case).await
}

async fn a_paused_declaration_lifts_nothing(case: TestCase) -> Result<()> {
    let pod = join_node(&case).await?;
    let pool = pool_waiting_for(&case, "installer");
    case.apply_and_wait_for_message(&pool.clone().with(annotated("cluster.x-k8s.io/paused", "")), "Paused", &[])
        .await?;
    case.set_pod_state(&pod, PodState::Ready).await?;
    assert_not_lifted(&case).await?;
    case.apply(&pool).await?;
    case.wait_for_node_taints("a", &[]).await
}

async fn a_taint_that_talos_manages_stays(case: TestCase) -> Result<()> {
    let record = annotated(taintsync_api::names::TALOS_OWNED_TAINTS, json!([KEY]).to_string());
    case.create(&case.pool_node("a", &[PENDING]).with(record).with(labelled(CONTROL_PLANE_ROLE, ""))).await?;
    label_node(&case, "a").await?;
    case.apply_and_wait_for_message(&lifting_when(case.pool(&[]), &when_labelled()), "OwnedByOther", &[KEY]).await?;
    assert_not_lifted(&case).await
}
