//! Two replicas, one Lease.

use crate::harness::*;

const FLAGS: [&str; 4] = [
    "--leader-elect",
    "--leader-elect-lease-duration=9s",
    "--leader-elect-renew-deadline=5s",
    "--leader-elect-retry-period=200ms",
];

struct ReplicaPair {
    cluster: TestCluster,
    leader: Process,
    standby: Process,
    standby_proxy: Proxy,
}

impl ReplicaPair {
    async fn start(flags: &[&str]) -> Result<Self> {
        let cluster = TestCluster::new().await?;
        cluster.apply_all((0..8).map(|index| pooled_node(&format!("n{index}"), "p", &[]))).await?;
        let mut leader = cluster.start_controller(flags).await?;
        leader.wait_for_log("leading").await?;
        let standby_proxy = Proxy::start(cluster.control_plane()).await?;
        let mut standby = cluster.spawn_controller(
            &cluster
                .control_plane()
                .write_kubeconfig(&standby_proxy.route_kubeconfig(cluster.control_plane().kubeconfig()))?,
            flags,
        )?;
        standby.wait_for_log("ready").await?;
        cluster.apply_and_wait(&pool("p", &["old:NoSchedule"]), "Applied").await?;
        Ok(Self { cluster, leader, standby, standby_proxy })
    }

    /// Starts a change, which the leader can apply to only half of the Nodes.
    async fn begin_change(&self) -> Result<()> {
        self.cluster.proxy.inject_faults(|request| {
            (request.matches("PATCH", "/nodes/") && *request.path > *"/api/v1/nodes/n3").then_some(Fault::Status(500))
        });
        self.cluster.apply(&pool("p", &["new:NoSchedule"])).await?;
        self.cluster.wait_for_taints("n3", &["new:NoSchedule"]).await?;
        assert_eq!(self.cluster.get_taints("n7").await?, ["old:NoSchedule"]);
        Ok(())
    }

    async fn assert_standby_finishes_without_concurrent_writes(&self) -> Result<()> {
        self.cluster.wait_for_reason(&pool("p", &[]), "Applied").await?;
        assert!(self.cluster.list(NODES).await?.iter().all(|node| taints_of(node) == ["new:NoSchedule"]));
        self.cluster.wait_until_idle().await?;
        let writes = |proxy: &Proxy| {
            proxy
                .requests()
                .into_iter()
                .filter(|request| request.is_write() && !request.path.contains("/leases"))
                .map(|request| request.received_at)
        };
        assert!(writes(&self.cluster.proxy).max().unwrap() < writes(&self.standby_proxy).min().unwrap());
        let lists_all =
            |request: &&RecordedRequest| request.verb == "GET" && request.path == NODES && request.query == "limit=200";
        let lists = self.standby_proxy.requests().iter().filter(lists_all).count();
        assert_eq!(lists, 1, "its cache was warm");
        Ok(())
    }
}

#[tokio::test]
async fn the_standby_finishes_a_change_when_the_leader_is_killed() -> Result<()> {
    let mut pair = ReplicaPair::start(&FLAGS).await?;
    pair.begin_change().await?;
    pair.leader.kill();
    pair.assert_standby_finishes_without_concurrent_writes().await
}

#[tokio::test]
async fn a_partitioned_leader_stops_before_the_standby_starts_and_becomes_a_standby() -> Result<()> {
    let mut pair = ReplicaPair::start(&FLAGS).await?;
    pair.begin_change().await?;
    let partition = pair.cluster.proxy.block_requests(|_| true);
    pair.standby.wait_for_log("leading").await?;
    assert_contains(&pair.leader.log(), "lost the Lease");
    pair.cluster.proxy.clear_faults();
    drop(partition);
    pair.assert_standby_finishes_without_concurrent_writes().await?;

    pair.standby.kill();
    pair.cluster.apply_and_wait(&pool("p", &["again:NoSchedule"]), "Applied").await.map(drop)
}

#[tokio::test]
async fn a_leader_that_can_write_but_not_renew_stops_too() -> Result<()> {
    let mut pair = ReplicaPair::start(&FLAGS).await?;
    pair.begin_change().await?;
    let _no_renewal = pair.cluster.proxy.block_requests(|request| request.path.contains("/leases"));
    pair.standby.wait_for_log("leading").await?;
    pair.assert_standby_finishes_without_concurrent_writes().await
}

#[tokio::test]
async fn a_lease_release_that_conflicts_with_the_last_renewal_is_retried() -> Result<()> {
    let mut pair = ReplicaPair::start(&[
        "--leader-elect",
        "--leader-elect-lease-duration=1h",
        "--leader-elect-retry-period=200ms",
    ])
    .await?;
    let is_lease_write = |request: &RecordedRequest| request.matches("PUT", "/leases/");
    let renewal = pair.cluster.proxy.block_requests(is_lease_write);
    renewal.wait_for_request().await?;
    let release = pair.cluster.proxy.block_requests(is_lease_write);
    pair.leader.send_signal("TERM")?;
    release.wait_for_request().await?;
    // This changes the Lease after the leader has read it, as a renewal that was already in the server would.
    pair.cluster.patch("/apis/coordination.k8s.io/v1/namespaces/default/leases/taintsync", &labelled("a", "b")).await?;
    drop((renewal, release));
    pair.standby.wait_for_log("leading").await
}

#[tokio::test]
async fn on_sigterm_the_leader_finishes_its_write_and_releases_the_lease() -> Result<()> {
    // Only releasing the Lease lets the standby take over within the test's timeout.
    let mut pair = ReplicaPair::start(&[
        "--leader-elect",
        "--leader-elect-lease-duration=1h",
        "--leader-elect-retry-period=200ms",
    ])
    .await?;
    let write = pair.cluster.proxy.block_requests(|request| request.matches("PATCH", "/nodes/n0"));
    pair.cluster.apply(&pool("p", &["new:NoSchedule"])).await?;
    write.wait_for_request().await?;
    pair.leader.send_signal("TERM")?;
    pair.leader.wait_for_log("stopping").await?;
    drop(write);
    assert!(pair.leader.wait_for_exit().await?.success());
    pair.assert_standby_finishes_without_concurrent_writes().await?;
    assert!(!pair.standby_proxy.requests().iter().any(|request| request.matches("PATCH", "/nodes/n0")));
    Ok(())
}
