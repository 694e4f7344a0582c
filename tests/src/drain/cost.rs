//! A drain's load on the API server does not grow with the cluster.

use super::*;

fn count_bytes_read(cluster: &TestCluster) -> usize {
    cluster.proxy.requests().iter().map(|request| request.response_bytes).sum()
}

/// Drains three Nodes that each run one Pod of a workload with `replica_count` Pods of 20 kB. Returns the bytes that
/// the controller reads from the first eviction on.
async fn measure_three_drains(case: &TestCase, replica_count: usize) -> Result<usize> {
    let nodes = ["a", "b", "c"];
    // The taint sends the additional replicas to the Node `spare`.
    case.apply_all(nodes.map(|node| case.pool_node(node, &["full:NoSchedule"]))).await?;
    case.create_nodes(&[], &["spare"]).await?;
    let padding = in_template(annotated("padding", "x".repeat(20_000)));
    let web = case.deploy_workload(deployment("web", nodes.len()).with(padding), &nodes).await?;
    case.patch(&path_of(&web.object), &json!({"spec": {"replicas": replica_count}})).await?;
    case.wait_for_object(&path_of(&web.object), |web| web["status"]["availableReplicas"] == replica_count).await?;
    case.wait_until_idle().await?;
    let eviction = case.proxy.block_requests(|request| request.matches("POST", "/eviction"));
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    eviction.wait_for_request().await?;
    let before = count_bytes_read(case);
    drop(eviction);
    wait_until_applied(case, &nodes).await?;
    Ok(count_bytes_read(case) - before)
}

#[tokio::test]
async fn the_bytes_that_a_drain_reads_do_not_grow_with_the_workload() -> Result<()> {
    let shared = SharedCluster::start().await?;
    let _controller = shared.cluster.start_controller(&[]).await?;
    let small = measure_three_drains(&shared.create_test_case().await?, 3).await?;
    // One list of these Pods is over 1.2 MB.
    let large = measure_three_drains(&shared.create_test_case().await?, 60).await?;
    assert!(large < small + 1_000_000, "{small} bytes for 3 replicas, and {large} for 60");
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn queued_nodes_share_their_watches_and_none_is_open_while_idle() -> Result<()> {
    let shared = SharedCluster::start().await?;
    let case = shared.create_test_case().await?;
    let (_controller, clock_offset) = case.start_controller_with_clock("CLOCK_MONOTONIC").await?;
    let names: Vec<_> = (0..24).map(|index| format!("n{index}")).collect();
    let nodes: Vec<_> = names.iter().map(String::as_str).collect();
    case.create_nodes(&nodes[..1], &[&nodes[1..], &["spare"]].concat()).await?;
    // Every second Node will be blocked, and the others will wait for a closed PDB.
    deploy_with_closed_pdb(&case, &nodes).await?;
    for node in nodes.iter().skip(1).step_by(2) {
        case.run_bare_pod(node, node, json!({})).await?;
    }
    case.apply_and_wait_for_message(&case.pool(&["other:NoSchedule"]), "Applied", &[]).await?;
    case.wait_until_idle().await?;
    assert!(!case.proxy.requests().iter().any(|request| request.matches("WATCH", "/pods")));
    let idle_count = case.proxy.open_watch_count();

    case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "RollingOut", &["web-pdb"]).await?;
    let add_nodes_and_count_watches = async |added_nodes: &[&str]| {
        for node in added_nodes {
            case.add_to_pool(node).await?;
            case.wait_for_node_taints(node, &[QUEUED]).await?;
        }
        case.wait_for_message(&case.pool(&[]), "Blocked", &[]).await?;
        case.wait_until_idle().await?;
        anyhow::Ok(case.proxy.open_watch_count())
    };
    let initial_count = add_nodes_and_count_watches(&nodes[1..8]).await?;
    add_nodes_and_count_watches(&nodes[8..]).await?;
    wait_until_true("24 Nodes need no added_nodes watches than 8", async || {
        case.proxy.open_watch_count() <= initial_count
    })
    .await?;

    case.apply_and_wait_for_message(&case.pool(&[]), "Applied", &[]).await?;
    case.wait_until_idle().await?;
    // The cache of Pods is kept for two minutes after a rollout.
    clock_offset.set_seconds(121)?;
    // The step also expires every watch, so those that are still needed must reconnect first.
    case.wait_until_idle().await?;
    wait_until_true("the rollout's watches are closed", async || case.proxy.open_watch_count() <= idle_count).await
}
