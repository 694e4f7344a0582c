//! A wrong declaration evicts nothing, and reverting it leaves no drain state.

use super::*;

#[tokio::test]
async fn a_wrong_declaration_can_be_reverted() -> Result<()> {
    run_test_cases![
        a_selector_that_matches_every_node_is_reverted,
        a_selector_that_matches_every_node_is_deleted,
        a_typo_in_the_value_that_a_team_tolerates_is_reverted,
        removing_the_taint_during_a_drain_ends_the_rollout,
    ]
}

const POOL_NODES: [&str; 3] = ["a", "b", "idle"];

async fn select_every_node(case: &TestCase) -> Result<Workload> {
    case.create_nodes(&POOL_NODES, &[]).await?;
    let web = case.deploy_workload(deployment("web", 3), &["a", "a", "b"]).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &["web-"]).await?;
    case.assert_running(&web.pods).await?;
    Ok(web)
}

async fn assert_reverted(case: &TestCase, app: &Workload, taints: &[&str]) -> Result<()> {
    for node in POOL_NODES {
        case.wait_for_node_taints(node, taints).await?;
        assert_eq!(annotation(&case.get_node(&case.full_name(node)).await?, DRAIN_STATE), None);
    }
    assert_eq!(case.count_evictions(""), 0);
    case.assert_running(&app.pods).await
}

async fn a_selector_that_matches_every_node_is_reverted(case: TestCase) -> Result<()> {
    let web = select_every_node(&case).await?;
    case.apply(&case.pool(&[NO_EXECUTE]).with(json!({"spec": {"nodeSelector": {"matchLabels": {"gpu": "true"}}}})))
        .await?;
    assert_reverted(&case, &web, &[]).await
}

async fn a_selector_that_matches_every_node_is_deleted(case: TestCase) -> Result<()> {
    let web = select_every_node(&case).await?;
    case.delete(&path_of(&case.pool(&[]))).await?;
    assert_reverted(&case, &web, &[]).await
}

async fn a_typo_in_the_value_that_a_team_tolerates_is_reverted(case: TestCase) -> Result<()> {
    const TOLERATED_TAINT: &str = "team=ml:NoExecute";
    case.create_nodes(&POOL_NODES, &[]).await?;
    case.apply_and_wait_for_message(&case.pool(&[TOLERATED_TAINT]), "Applied", &[]).await?;
    let team = in_template(toleration(&json!({"key": "team", "value": "ml"})));
    let trainer = case.deploy_workload(deployment("trainer", 2).with(team), &["a", "b"]).await?;
    case.apply_and_wait_for_message(&case.pool(&["team=lm:NoExecute"]), "Blocked", &["trainer-"]).await?;
    case.wait_for_node_taints("a", &[TOLERATED_TAINT, QUEUED]).await?;
    case.apply_and_wait_for_message(&case.pool(&[TOLERATED_TAINT]), "Applied", &[]).await?;
    assert_reverted(&case, &trainer, &[TOLERATED_TAINT]).await
}

async fn removing_the_taint_during_a_drain_ends_the_rollout(case: TestCase) -> Result<()> {
    case.create_nodes(&POOL_NODES, &["spare"]).await?;
    let web = deploy_with_closed_pdb(&case, &["a", "b"]).await?;
    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "RollingOut", &["web-pdb"]).await?;
    case.apply_and_wait_for_message(&case.pool(&[]), "Applied", &[]).await?;
    open_pdb(&case, "web").await?;
    assert_reverted(&case, &web, &[]).await
}
