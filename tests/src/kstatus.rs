//! GitOps tools wait for the status, so it must not report success early, nor failure for a transient state.

use taintsync_api::names::cluster_api::PAUSED;

use crate::harness::{scope::*, *};

/// The result of kstatus, which Flux and Helm use to wait for an object.
#[derive(Debug, PartialEq)]
enum KstatusResult {
    InProgress,
    Failed,
    Current,
}

fn kstatus(object: &Value) -> KstatusResult {
    let (status, generation) = (&object["status"], &object["metadata"]["generation"]);
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    let abnormal = conditions.find_map(|condition| match condition["type"].as_str() {
        Some("Reconciling") if condition["status"] == "True" => Some(KstatusResult::InProgress),
        Some("Stalled") if condition["status"] == "True" => Some(KstatusResult::Failed),
        _ => None,
    });
    if status.get("observedGeneration").is_some_and(|observed| observed != generation) {
        return KstatusResult::InProgress;
    }
    abnormal.unwrap_or(KstatusResult::Current)
}

async fn assert_kstatus(
    cluster: &TestCluster,
    declaration: &Value,
    reason: &str,
    expected: KstatusResult,
) -> Result<()> {
    cluster.apply_and_wait(declaration, reason).await?;
    assert_eq!(kstatus(&cluster.get(&path_of(declaration)).await?), expected, "{reason}");
    Ok(())
}

#[tokio::test]
async fn a_declaration_is_in_progress_from_its_creation_until_its_nodes_are_written() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let groups = ["MachineSet", "MachineDeployment", "MachinePool"].map(|kind| group(kind, "p", &["gpu:NoSchedule"]));
    let declarations = [&groups[..], &[machine("a", &["own:NoSchedule"]).with(labelled("pool", "p"))]].concat();
    for declaration in &declarations {
        let labelled = declaration.clone().with(labelled("pool", "p"));
        assert_eq!(kstatus(&cluster.apply(&labelled).await?), KstatusResult::InProgress, "{}", declaration["kind"]);
    }
    cluster.proxy.inject_faults(|request| request.matches("PATCH", NODES).then_some(Fault::Denied(403)));
    let _controller = cluster.start_controller(&[]).await?;
    for (reason, expected) in [("WriteRefused", KstatusResult::InProgress), ("Applied", KstatusResult::Current)] {
        for declaration in &declarations {
            cluster.wait_for_reason(declaration, reason).await?;
            assert_eq!(kstatus(&cluster.get(&path_of(declaration)).await?), expected, "{}", declaration["kind"]);
        }
        cluster.proxy.clear_faults();
    }
    Ok(())
}

#[tokio::test]
async fn only_a_non_transient_state_is_stalled() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create_fleet_namespace().await?;
    let controller = cluster.start_controller(&[]).await?;
    let valid = machine("a", &["gpu:NoSchedule"]);
    assert_kstatus(&cluster, &valid, "WaitingForNode", KstatusResult::InProgress).await?;
    cluster.create(&node("a", &[])).await?;
    assert_kstatus(&cluster, &machine("a", &[CONTROL_PLANE]), "Invalid", KstatusResult::Failed).await?;
    assert_kstatus(&cluster, &valid.clone().with(annotated(PAUSED, "")), "Paused", KstatusResult::InProgress).await?;
    assert_kstatus(&cluster, &valid, "Applied", KstatusResult::Current).await?;
    assert_kstatus(&cluster, &pool("p", &[]), "Applied", KstatusResult::Current).await?;
    assert_kstatus(&cluster, &for_workload_cluster(pool("far", &[])), "ClusterUnreachable", KstatusResult::Failed)
        .await?;
    assert_kstatus(&cluster, &in_fleet_namespace(valid.clone()), "NamespaceNotTrusted", KstatusResult::Failed).await?;
    drop(controller);
    let _controller = cluster.start_controller(&["--feature-gates=MachineTaintPropagation=false"]).await?;
    assert_kstatus(&cluster, &valid, "FeatureDisabled", KstatusResult::Failed).await
}

#[tokio::test]
async fn a_pool_is_not_applied_while_the_controller_has_yet_to_see_its_nodes() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let declaration = pool("p", &["gpu:NoSchedule"]);
    let history = History::record(&cluster, &collection_of(&declaration)).await?;
    cluster.wait_until_idle().await?;

    let lag = cluster.proxy.block_requests(|request| request.matches("WATCH", NODES));
    cluster.apply_all([pooled_node("a", "p", &[]), pooled_node("b", "p", &[]), declaration.clone()]).await?;
    // A status that needs no Nodes shows that the controller has processed the first pool.
    cluster.apply_and_wait(&pool("later", &[]).with(annotated(PAUSED, "")), "Paused").await?;
    drop(lag);
    cluster.wait_for_object(&path_of(&declaration), |pool| pool["status"]["upToDateNodes"] == 2).await?;
    for version in history.get_versions("p").await?.iter().filter(|pool| reason(pool) == Some("Applied")) {
        assert_eq!(version["status"]["upToDateNodes"], 2, "{}", condition(version));
    }
    Ok(())
}

#[tokio::test]
async fn a_group_is_applied_and_names_the_machine_that_exempts_its_node() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster
        .apply_all([
            pooled_node("exempt", "p", &[]),
            pooled_node("plain", "p", &[]),
            exempting_machine("exempt", "gpu"),
        ])
        .await?;
    let _controller = cluster.start_controller(&[]).await?;
    let declaration = pool("p", &["gpu:NoSchedule"]);
    cluster.apply_and_wait_for_message(&declaration, "Applied", &["Machine/exempt"]).await?;
    assert_eq!(kstatus(&cluster.get(&path_of(&declaration)).await?), KstatusResult::Current);
    assert_eq!(cluster.get_taints("exempt").await?, [""; 0]);
    assert_eq!(cluster.get_taints("plain").await?, ["gpu:NoSchedule"]);
    Ok(())
}
