//! How a Machine is matched to its Node.

use crate::harness::*;

fn machine_with_provider_id(name: &str, provider_id: &str) -> Value {
    machine(name, &["gpu:NoSchedule"]).with(json!({"spec": {"nodeName": null, "providerID": provider_id}}))
}

fn node_with_provider_id(name: &str, provider_id: &str) -> Value {
    node(name, &[]).with(json!({"spec": {"providerID": provider_id}}))
}

#[tokio::test]
async fn a_provider_id_that_nearly_matches_is_named_and_nothing_is_written() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster
        .apply_all([
            node_with_provider_id("other", "aws:///eu-1c/i-0abc"),
            node_with_provider_id("real", "aws:///eu-1a/i-0abc"),
            node_with_provider_id("lone", "gce://p/vm"),
        ])
        .await?;
    let _controller = cluster.start_controller(&[]).await?;
    for (expected, near) in [("aws://eu-1a/i-0abc", "real"), ("aws:///eu-1a/I-0ABC", "real"), ("gce://q/vm", "lone")] {
        let message = cluster.apply_and_wait(&machine_with_provider_id("m", expected), "WaitingForNode").await?;
        assert_contains(&message, &format!("Node {near} has"));
    }
    cluster.wait_until_idle().await?;
    assert!(cluster.writes_since(0).iter().all(|write| write.ends_with("/status")));
    Ok(())
}

#[tokio::test]
async fn an_empty_provider_id_matches_nothing_and_a_late_one_is_picked_up() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all([node("bare", &[]), node("late", &[])]).await?;
    let unnamed = machine("unnamed", &["gpu:NoSchedule"]).with(json!({"spec": {"nodeName": null}}));
    cluster.apply_and_wait_for_message(&unnamed, "WaitingForNode", &["names no Node"]).await?;
    let blank =
        pool("blank", &["gpu:NoSchedule"]).with(json!({"spec": {"nodeSelector": null, "providerIDList": [""]}}));
    assert_eq!(cluster.apply_and_wait(&blank, "Applied").await?, "it selects no Nodes");
    let late = machine_with_provider_id("m", "metal://late");
    cluster.apply_and_wait(&late, "WaitingForNode").await?;

    cluster.patch(&node_path("late"), &json!({"spec": {"providerID": "metal://late"}})).await?;
    cluster.wait_for_reason(&late, "Applied").await?;
    assert_eq!(cluster.get_taints("late").await?, ["gpu:NoSchedule"]);
    assert_eq!(annotation(&cluster.get_node("bare").await?, MANAGED_TAINTS), None);

    cluster.delete(&node_path("late")).await?;
    cluster.wait_for_reason(&late, "WaitingForNode").await?;
    assert_eq!(cluster.get(&path_of(&late)).await?["status"]["nodeRef"], Value::Null);
    Ok(())
}

#[tokio::test]
async fn with_a_name_and_a_provider_id_both_must_match() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all([node_with_provider_id("a", "metal://1"), node_with_provider_id("b", "metal://2")]).await?;
    let with = |provider_id| machine("a", &["gpu:NoSchedule"]).with(json!({"spec": {"providerID": provider_id}}));
    cluster.apply_and_wait_for_message(&with("metal://2"), "WaitingForNode", &["both must match"]).await?;
    cluster.apply_and_wait(&with("metal://1"), "Applied").await?;
    assert_eq!(cluster.get_taints("b").await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn duplicate_provider_ids_or_machines_are_ambiguous_until_one_is_deleted() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (ambiguous, duplicate) = (
        machine_with_provider_id("m", "metal://1"),
        machine("duplicate", &["x:NoSchedule"]).with(json!({"spec": {"nodeName": "c"}})),
    );
    cluster
        .apply_all([node_with_provider_id("a", "metal://1"), node_with_provider_id("b", "metal://1"), node("c", &[])])
        .await?;
    cluster.apply_all([ambiguous.clone(), duplicate.clone(), machine("c", &["y:NoSchedule"])]).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_for_message(&ambiguous, "AmbiguousNode", &["Nodes a and b"]).await?;
    cluster.wait_for_message(&duplicate, "AmbiguousNode", &["both name Node c"]).await?;
    assert!(cluster.writes_since(0).iter().all(|write| write.ends_with("/status")));

    cluster.delete(&node_path("b")).await?;
    cluster.delete(&path_of(&duplicate)).await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
    cluster.wait_for_taints("c", &["y:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn a_declaration_outside_the_trusted_namespace_or_for_an_unserved_cluster_is_not_applied() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&["--trusted-namespace=kube-system"]).await?;
    cluster.create(&node("a", &[])).await?;
    let message = cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule"]), "NamespaceNotTrusted").await?;
    assert_contains(&message, "--trusted-namespace=default");
    let remote = machine("a", &["gpu:NoSchedule"]).with(json!({"spec": {"clusterName": "prod"}}));
    cluster.apply_and_wait_for_message(&remote, "ClusterUnreachable", &["--workload-clusters"]).await?;
    assert_eq!(cluster.get_taints("a").await?, [""; 0]);
    Ok(())
}
