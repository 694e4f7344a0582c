//! One Node changes in each of many workload clusters.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use taintsync_testbed::{
    ApiClient, MultiClusterProxy,
    cluster_api::kubeconfig_secret,
    objects::{MergePatch, declared, machine},
};

use super::{
    all_nodes::IDLE_PERIOD,
    benchmark_cluster::{BenchmarkCluster, ClusterSpec, node_name},
    measure::{
        Samples, format_mebibytes, print_row, read_cpu_time, read_peak_memory, run_concurrently, wait_until_cpu_idle,
    },
};
use crate::program::Program;

/// Each Node is its own cluster, with the same name. The baseline edits each Machine and then patches its Node.
pub(super) async fn run(program: &Program, spec: ClusterSpec, repeats: usize) -> Result<()> {
    let (cluster, count) = (BenchmarkCluster::new(program, spec).await?, spec.nodes);
    let multi_cluster_proxy = MultiClusterProxy::start(&cluster.control_plane).await?;
    let start =
        async || program.start_controller(&cluster.control_plane, &cluster.config, &["--workload-clusters"]).await;
    let empty = read_peak_memory(&start().await?)?;
    let mut clusters = Vec::new();
    for name in (0..count).map(node_name) {
        cluster.api.create(&kubeconfig_secret(&name, &multi_cluster_proxy.kubeconfig(&name))).await?;
        clusters.push(ApiClient::new(&multi_cluster_proxy.kubeconfig(&name)).await?);
    }
    // This creates the Machines, and opens the baseline's connections.
    change_all_clusters(&cluster, Some(&clusters)).await?;

    let ([mut baseline, mut changes, mut cpu_time], mut peak) = (<[Samples; 3]>::default(), 0);
    for _ in 0..repeats {
        baseline.0.push(change_all_clusters(&cluster, Some(&clusters)).await?);
        let controller = start().await?;
        change_all_clusters(&cluster, None).await?;
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        let before = read_cpu_time(&controller)?;
        changes.0.push(change_all_clusters(&cluster, None).await?);
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        cpu_time.0.push(read_cpu_time(&controller)?.saturating_sub(before));
        peak = peak.max(read_peak_memory(&controller)?);
    }
    baseline.print("baseline: two direct patches for each");
    changes.print_with_ratio(&format!("one Node in each of {count} clusters"), &baseline);
    cpu_time.print("CPU, status and Events included");
    print_row("memory for each cluster", &format_mebibytes(peak.saturating_sub(empty) / u32::try_from(count)?));
    Ok(())
}

/// Edits every Machine. If `direct_clients` is given, it also patches each Node.
async fn change_all_clusters(cluster: &BenchmarkCluster<'_>, direct_clients: Option<&[ApiClient]>) -> Result<Duration> {
    let (pair, started) = (cluster.unique_pair("own"), Instant::now());
    run_concurrently(cluster.spec.nodes, 8, async |index| {
        let name = node_name(index);
        let machine_spec = json!({"clusterName": name, "taints": declared(&[&format!("{pair}:NoSchedule")])});
        cluster.api.apply(&machine(&name, &[]).with(json!({"spec": machine_spec}))).await?;
        match direct_clients {
            Some(clusters) => cluster.patch_node_with_client(&clusters[index], &name, &pair).await,
            None => Ok(()),
        }
    })
    .await?;
    Ok(cluster.wait_for_count(&pair, cluster.spec.nodes).await? - started)
}
