//! What the first release stored still works, and the first release still works on what is stored now.

use taintsync_api::names::{DECLARED_BY, SET_ONCE};

use crate::harness::{cluster_api::strip_server_metadata, scope::*, *};

/// Nodes and declarations as the controller of the first release left them. Do not regenerate it.
const RELEASED: &str = include_str!("../fixtures/first-release.json");

fn released_annotations(node: &Value) -> [Option<&str>; 3] {
    [MANAGED_TAINTS, SET_ONCE, OWNER].map(|name| annotation(node, name))
}

/// Stores the fixture, and returns its Nodes and its declarations.
async fn load(cluster: &TestCluster) -> Result<(Vec<Value>, Vec<Value>)> {
    let objects: Vec<Value> = serde_json::from_str(RELEASED)?;
    for object in &objects {
        cluster.create(&strip_server_metadata(object)).await?;
        cluster.patch(&format!("{}/status", path_of(object)), &json!({"status": object["status"]})).await?;
    }
    Ok(objects.into_iter().partition(|object| object["kind"] == "Node"))
}

#[tokio::test]
async fn an_upgrade_changes_no_taint_and_no_released_annotation_and_ends_with_no_further_writes() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (nodes, declarations) = load(&cluster).await?;
    let history = History::record(&cluster, NODES).await?;
    let controller = cluster.start_controller(&[]).await?;
    for node in nodes.iter().filter(|node| annotation(node, OWNER) == Some("default")) {
        cluster.wait_for_object(&path_of(node), |node| annotation(node, DECLARED_BY).is_some()).await?;
    }
    for declaration in &declarations {
        // An exemption was a `Conflict`, and no longer is.
        let expected = reason(declaration).filter(|reason| *reason != "Conflict").unwrap_or("Applied");
        cluster.wait_for_reason(declaration, expected).await?;
    }
    cluster.wait_until_idle().await?;

    drop(controller);
    let request_offset = cluster.request_count();
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_until_idle().await?;
    assert_eq!(cluster.writes_since(request_offset), [""; 0]);
    for node in &nodes {
        let versions = history.get_versions(name(node)).await?;
        assert!(versions.len() <= 2, "{} was written {} times", name(node), versions.len() - 1);
        for version in &versions {
            assert_eq!(version["spec"], node["spec"], "{}", name(node));
            assert_eq!(released_annotations(version), released_annotations(node), "{}", name(node));
        }
    }
    Ok(())
}

#[tokio::test]
async fn managed_taints_with_no_declared_by_are_removed_as_in_the_first_release() -> Result<()> {
    let cluster = TestCluster::new().await?;
    load(&cluster).await?;
    cluster.delete(&path_of(&pool("gpu", &[]))).await?;
    let _controller = cluster.start_controller(&[]).await?;
    let node = cluster.wait_for_taints("gpu-lifted", &["example.com/by-hand=1:NoSchedule"]).await?;
    assert_eq!(released_annotations(&node), [Some(""), Some("example.com/driver:NoSchedule"), None]);
    Ok(())
}

#[tokio::test]
async fn the_released_annotations_keep_their_form_also_for_an_orphan() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create_fleet_namespace().await?;
    cluster.create(&pooled_node("a", "p", &[STARTUP])).await?;
    let controller = cluster.start_controller(&[TRUST_FLEET_NAMESPACE]).await?;
    let taints = ["z=1:NoSchedule", "a:NoExecute", "once y=2:NoSchedule", "once b:PreferNoSchedule"];
    cluster.apply_and_wait(&in_fleet_namespace(pool("p", &taints)), "Applied").await?;
    let once = Some("b:PreferNoSchedule,y:NoSchedule");
    assert_eq!(
        released_annotations(&cluster.get_node("a").await?),
        [Some("a:NoExecute,z:NoSchedule"), once, Some("fleet")]
    );

    drop(controller);
    cluster.delete_fleet_namespace().await?;
    cluster.create_fleet_namespace().await?;
    let _controller = cluster.start_controller(&[TRUST_FLEET_NAMESPACE]).await?;
    cluster.apply_and_wait(&in_fleet_namespace(machine("a", &["m:NoSchedule"])), "Applied").await?;
    let managed_taints = Some("a:NoExecute,m:NoSchedule,z:NoSchedule");
    assert_eq!(released_annotations(&cluster.get_node("a").await?), [managed_taints, once, Some("fleet")]);
    Ok(())
}

#[tokio::test]
async fn what_an_older_replica_writes_in_between_is_taken_over() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &["b:NoSchedule", "c:NoSchedule"]), "Applied").await?;
    ensure!(annotation(&cluster.get_node("a").await?, DECLARED_BY).is_some(), "the Node has no declared-by");
    drop(controller);

    // The older replica updates the taints and the managed-taints annotation, but not `declared-by`.
    let taints = ["c:NoSchedule", "a:NoSchedule", "d:NoSchedule"];
    cluster.apply_all([pool("p", &taints[..2]), machine("a", &taints[2..])]).await?;
    let written = json!({"spec": {"taints": taints.map(taint)}});
    cluster
        .patch(&node_path("a"), &written.with(annotated(MANAGED_TAINTS, "a:NoSchedule,c:NoSchedule,d:NoSchedule")))
        .await?;

    let history = History::record(&cluster, NODES).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_for_reason(&machine("a", &[]), "Applied").await?;
    assert_eq!(history.get_taint_lists("a").await?, [taints.join(" ")]);
    cluster.delete(&path_of(&machine("a", &[]))).await?;
    cluster.wait_for_taints("a", &taints[..2]).await?;
    cluster.delete(&path_of(&pool("p", &[]))).await?;
    cluster.wait_for_taints("a", &[]).await.map(drop)
}
