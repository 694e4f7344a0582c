//! The store is restored from a snapshot, including its resourceVersions, while the controller runs.

use crate::harness::*;

async fn advance_resource_version(cluster: &TestCluster, count: usize) -> Result<()> {
    let ticker = object("v1", "ConfigMap", "ticker");
    for tick in 0..count {
        cluster.apply(&ticker.clone().with(labelled("tick", tick.to_string()))).await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_restored_state_is_followed_whether_or_not_its_versions_have_caught_up() -> Result<()> {
    let mut cluster = TestCluster::disposable().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    cluster.apply_and_wait(&pool("p", &["kept:NoSchedule"]), "Applied").await?;
    let snapshot = cluster.take_snapshot().await?;

    // On a busy cluster, resourceVersions may exceed the last one that the controller saw before it reconnects.
    for versions_after_restore in [0, 250] {
        advance_resource_version(&cluster, 150).await?;
        cluster.apply_all([pool("p", &["lost:NoSchedule"]), machine("a", &["lost-too:NoSchedule"])]).await?;
        cluster
            .wait_for_object(&node_path("a"), |node| {
                has_taint(node, "lost:NoSchedule") && has_taint(node, "lost-too:NoSchedule")
            })
            .await?;
        cluster.wait_for_reason(&pool("p", &[]), "Applied").await?;

        cluster.proxy.inject_faults(|_| Some(Fault::DropRequest));
        cluster.restore_snapshot(&snapshot).await?;
        advance_resource_version(&cluster, versions_after_restore).await?;
        let (history, request_offset) = (History::record(&cluster, NODES).await?, cluster.request_count());
        cluster.proxy.clear_faults();

        cluster.create(&pooled_node("new", "p", &[STARTUP])).await?;
        cluster.wait_for_taints("new", &["kept:NoSchedule"]).await?;
        cluster.apply_and_wait(&pool("p", &["kept:NoSchedule", "next:NoSchedule"]), "Applied").await?;
        assert_eq!(history.get_taint_lists("a").await?, ["kept:NoSchedule", "kept:NoSchedule next:NoSchedule"]);
        assert!(history.get_taint_lists("new").await?.iter().all(|taints| !taints.contains("lost")));
        let requests = cluster.request_count() - request_offset;
        assert!(requests < 200, "{requests} requests for two Nodes");
    }
    Ok(())
}
