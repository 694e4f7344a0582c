//! One Node at a time, from a reconciler.

use std::error::Error;

use k8s_openapi::api::core::v1::Node;
use taintsync_api::{MachineTaint, Propagation, text, v1beta2::Reason};
use taintsync_controllers::{
    CallError, NodeSync, Report, Rules, SyncError, ignoring_heartbeats, node_by_provider_id, sync_node,
};

use super::client;
use crate::harness::*;

fn list(text: &str) -> Vec<MachineTaint> {
    text::parse(text, Propagation::Always).unwrap()
}

fn typed(node: Value) -> Node {
    serde_json::from_value(node).unwrap()
}

fn verbs_after(cluster: &TestCluster, request_offset: usize) -> Vec<String> {
    cluster.proxy.requests().into_iter().skip(request_offset).map(|request| request.verb).collect()
}

#[tokio::test]
async fn a_cached_node_is_synced_with_no_get_and_then_released() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (nodes, rules) = (NodeSync::new(client(&cluster).await?), Rules::default());
    let first = typed(cluster.create(&node("a", &["theirs:NoSchedule"])).await?);
    let request_offset = cluster.request_count();
    assert!(nodes.sync(&first, &list("gpu:NoSchedule"), &rules).await?.is_changed);
    let again = nodes.sync(&typed(cluster.get_node("a").await?), &list("gpu:NoSchedule"), &rules).await;
    assert_eq!(verbs_after(&cluster, request_offset), ["PATCH"]);
    assert_eq!(Report::of(&again, Some(3)).condition().status, "True");

    // The cached Node is stale, and lacks the taint that must be removed.
    nodes.sync(&first, &list("ssd:NoSchedule"), &rules).await?;
    assert_eq!(cluster.get_taints("a").await?, ["theirs:NoSchedule", "ssd:NoSchedule"]);

    let other = Rules { owner: Some("other".into()), ..Rules::default() };
    assert_eq!(Report::of(&nodes.release("a", &other).await, None).reason(), Reason::OwnedByOther);
    assert!(nodes.release("a", &rules).await?.is_applied());
    let released = cluster.get_node("a").await?;
    assert_eq!((taints_of(&released), annotation(&released, OWNER)), (vec!["theirs:NoSchedule".into()], None));
    assert!(nodes.release("gone", &rules).await?.is_applied());
    Ok(())
}

#[tokio::test]
async fn a_competing_writer_causes_a_backoff_and_other_taints_are_still_set() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (nodes, rules) = (NodeSync::new(client(&cluster).await?), Rules::default());
    cluster.create(&node("a", &[])).await?;
    // Each backoff doubles, so a slow host only needs more attempts to observe one.
    let result = wait_until("it backs off for long enough", async || {
        let undone = typed(cluster.edit_taints("a", Vec::clear).await?);
        let request_offset = cluster.request_count();
        let result = nodes.sync(&undone, &list("gpu:NoSchedule"), &rules).await;
        ensure!(matches!(&result, Err(SyncError::BackingOff { retry_after, .. }) if retry_after.as_secs() >= 3));
        assert_eq!(cluster.request_count(), request_offset);
        Ok(result)
    })
    .await?;
    assert_contains(Report::of(&result, None).message(), "keeps undoing our writes to Node a");

    let both = nodes.sync(&typed(cluster.get_node("a").await?), &list("gpu:NoSchedule, ssd:NoSchedule"), &rules).await;
    assert_eq!(Report::of(&both, None).reason(), Reason::Contested);
    assert_eq!(cluster.get_taints("a").await?, ["ssd:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_client_with_retries_repeats_no_write_and_errors_keep_their_cause() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let client = client(&cluster).await?;
    cluster.create(&node("a", &[])).await?;
    let sync = async || sync_node(&client, "a", &list("gpu:NoSchedule"), &Rules::default()).await.unwrap_err();

    cluster.proxy.inject_faults(|request| request.is_write().then_some(Fault::Status(429)));
    std::assert_matches!(sync().await, SyncError::Call(CallError::Throttled { .. }));
    assert_eq!(verbs_after(&cluster, 0), ["GET", "PATCH"]);

    cluster.proxy.inject_faults(|_| Some(Fault::DropRequest));
    assert!(sync().await.source().is_some_and(<dyn Error>::is::<kube::Error>));

    cluster.proxy.inject_faults(|_| Some(Fault::Status(403)));
    let rejected = kube::Api::<Node>::all(client.clone()).get("a").await.unwrap_err();
    assert_eq!(CallError::from(rejected).code(), Some(403));
    Ok(())
}

#[test]
fn a_node_is_found_by_its_provider_id_unless_two_have_it() {
    let nodes = [("a", "x://1"), ("b", "x://2"), ("c", "x://2"), ("d", "")];
    let nodes = nodes.map(|(name, id)| typed(node(name, &[]).with(json!({"spec": {"providerID": id}}))));
    assert_eq!(node_by_provider_id(&nodes, "x://1").unwrap(), Some(&nodes[0]));
    assert_eq!(node_by_provider_id(&nodes, "").unwrap(), None);
    assert_contains(&node_by_provider_id(&nodes, "x://2").unwrap_err().to_string(), "Nodes b and c both have");
}

#[test]
fn the_predicate_ignores_only_heartbeats() {
    let hash = |patch| ignoring_heartbeats(&typed(node("a", &["a=1:NoSchedule"]).with(patch))).unwrap();
    let beat = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": "2026-01-01T00:00:00Z"});
    assert_eq!(hash(json!({"metadata": {"resourceVersion": "2"}, "status": {"conditions": [beat]}})), hash(json!({})));
    for change in [
        json!({"spec": {"taints": [taint("a=2:NoSchedule")]}}),
        json!({"spec": {"providerID": "x://1"}}),
        json!({"metadata": {"uid": "another"}}),
        annotated("example.com/owner", "other"),
    ] {
        assert_ne!(hash(change.clone()), hash(json!({})), "{change}");
    }
}
