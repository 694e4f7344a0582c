//! The cost of a change does not grow with the cluster. Each test compares a small cluster with a much larger one.

use std::ops::Range;

use crate::harness::{
    cluster_api::{kubeconfig_secret, provider_id},
    *,
};

fn bytes_read_after(cluster: &TestCluster, request_offset: usize) -> usize {
    cluster.requests_since(request_offset, "GET", "/").iter().map(|request| request.response_bytes).sum()
}

#[tokio::test]
async fn a_node_that_joins_a_pool_reads_no_more_with_ten_times_the_machines() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    let cost_of_a_join = async |machines: Range<usize>| {
        let name = &format!("beside-{}", machines.end);
        cluster.create_many(machines.map(|index| machine(&format!("m{index}"), &["own:NoSchedule"]))).await?;
        cluster.wait_for_all_reasons("machines", "WaitingForNode").await?;
        let request_offset = cluster.request_count();
        cluster.create(&pooled_node(name, "p", &[STARTUP])).await?;
        cluster.wait_for_taints(name, &["gpu:NoSchedule"]).await?;
        anyhow::Ok(bytes_read_after(&cluster, request_offset))
    };
    let (few, many) = (cost_of_a_join(0..15).await?, cost_of_a_join(15..150).await?);
    assert!(2 * many <= 3 * few, "{few} bytes beside 15 Machines, and {many} beside 150");
    Ok(())
}

#[tokio::test]
async fn a_change_in_each_of_ten_times_the_clusters_reads_at_most_fifteen_times_as_much() -> Result<()> {
    let (management, workload) = (TestCluster::new().await?, TestCluster::new().await?);
    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    // One API server simulates all the workload clusters. Each has one Node, which the others ignore.
    let add_clusters = async |clusters: Range<usize>| {
        for name in clusters.map(|index| format!("c{index}")) {
            let in_cluster = |object: Value| object.with(json!({"spec": {"clusterName": name}}));
            workload.create(&node(&name, &[])).await?;
            management.apply(&kubeconfig_secret(&name, &workload.control_plane().kubeconfig())).await?;
            management.apply_all([machine(&name, &[]), pool(&name, &["gpu:NoSchedule"])].map(in_cluster)).await?;
        }
        management.wait_for_all_reasons("machines", "Applied").await?;
        management.wait_for_all_reasons("machinepools", "Applied").await
    };
    let cost_of_a_removal_in_each = async |clusters: usize| {
        let mut bytes = 0;
        for name in (0..clusters).map(|index| format!("c{index}")) {
            workload.patch(&node_path(&name), &labelled("pool", &*name)).await?;
            workload.wait_for_taints(&name, &["gpu:NoSchedule"]).await?;
            let request_offset = management.request_count();
            workload.patch(&node_path(&name), &labelled("pool", Value::Null)).await?;
            workload.wait_for_taints(&name, &[]).await?;
            bytes += bytes_read_after(&management, request_offset);
        }
        anyhow::Ok(bytes)
    };
    add_clusters(0..2).await?;
    let few = cost_of_a_removal_in_each(2).await?;
    add_clusters(2..20).await?;
    let many = cost_of_a_removal_in_each(20).await?;
    assert!(many <= 15 * few, "{few} bytes for 2 clusters, and {many} for 20");
    Ok(())
}

/// The CPU time of a process, in clock ticks. Unlike wall time, it does not depend on the host's load.
fn read_cpu_ticks(process: &Process) -> Result<u64> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.id()))?;
    let user_and_system = stat.rsplit_once(") ").context("no name")?.1.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| Ok(ticks.parse::<u64>()?)).sum()
}

#[tokio::test]
async fn a_node_without_a_provider_id_takes_no_more_cpu_among_many_nodes() -> Result<()> {
    const CLOUD: &str = "node.cloudprovider.kubernetes.io/uninitialized:NoSchedule";
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    let waiting = |index| pooled_node(&format!("waiting-{index}"), "p", &[CLOUD, STARTUP]);
    let expect_nodes = async |name, count: usize| {
        cluster.wait_for_object(&path_of(&pool(name, &[])), |pool| pool["status"]["nodes"] == count).await.map(drop)
    };
    // The last providerID has no Node yet, so any Node that waits could turn out to be its own.
    let list_nodes = async |count: usize| {
        let ids: Vec<_> = (0..=count).map(|index| provider_id(&format!("known-{index}"))).collect();
        let with_id = |index| node(&format!("known-{index}"), &[]).with(json!({"spec": {"providerID": ids[index]}}));
        let listing = pool("listing", &[]).with(json!({"spec": {"nodeSelector": null, "providerIDList": ids}}));
        cluster.apply_and_wait(&listing, "Applied").await?;
        cluster.create_many((0..count).map(with_id)).await?;
        expect_nodes("listing", count).await
    };
    let measure_cpu_ticks = async |arrivals: Range<usize>| {
        let before = read_cpu_ticks(&controller)?;
        cluster.apply_all(arrivals.clone().map(waiting)).await?;
        expect_nodes("p", arrivals.end).await?;
        anyhow::Ok(read_cpu_ticks(&controller)? - before)
    };
    cluster.apply(&pool("p", &["gpu:NoSchedule"])).await?;
    list_nodes(0).await?;
    let alone = measure_cpu_ticks(0..40).await?;

    cluster.create_many((40..300).map(waiting)).await?;
    list_nodes(300).await?;
    expect_nodes("p", 300).await?;
    let crowded = measure_cpu_ticks(300..340).await?;
    assert!(crowded <= 3 * alone + 10, "40 Nodes took {alone} ticks alone, and {crowded} among 600");
    assert!(has_taint(&cluster.get_node("waiting-339").await?, STARTUP));
    Ok(())
}
