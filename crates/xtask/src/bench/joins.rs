//! Joining Nodes: the time until their taints are set, and until their startup taint is removed.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde_json::Value;

use super::{
    all_nodes::IDLE_PERIOD,
    benchmark_cluster::{BenchmarkCluster, STARTUP, STARTUP_REMOVED, realistic_node},
    measure::{Samples, print_row, run_concurrently, wait_until_cpu_idle},
};

/// Longer than the API server's interval between etcd progress requests, which a consistent list waits for.
const JOIN_PAUSE: Duration = Duration::from_millis(300);
const JOIN_INTERVAL: Duration = Duration::from_millis(200);

/// Creates `count` Machines, and returns their Nodes, which are not created yet, with their names.
async fn prepare_joins(cluster: &BenchmarkCluster<'_>, count: usize) -> Result<Vec<(String, Value)>> {
    let names: Vec<_> = (0..count).map(|_| cluster.unique_pair("new").replace('=', "-")).collect();
    run_concurrently(count, 8, async |index| cluster.api.create(&cluster.machine(&names[index])).await).await?;
    Ok(names.into_iter().map(|name| (name.clone(), realistic_node(&name, "group-0", &[STARTUP]))).collect())
}

/// Measures sequential joins, with and without a pause between them.
pub(super) async fn measure_sequential(cluster: &BenchmarkCluster<'_>, repeats: usize) -> Result<()> {
    let group_taint = cluster.unique_pair("group");
    cluster.declare_taint(&group_taint).await?;
    for (description, pause) in [("a join", JOIN_PAUSE), ("back to back", Duration::ZERO)] {
        let (baseline_nodes, joining) =
            (prepare_joins(cluster, repeats * 8).await?, prepare_joins(cluster, repeats * 8).await?);
        let [mut baseline, mut tainted, mut initialized] = <[Samples; 3]>::default();
        for (name, node) in &baseline_nodes {
            tokio::time::sleep(pause).await;
            let started = Instant::now();
            cluster.api.create(node).await?;
            cluster.patch_node(name, &group_taint).await?;
            baseline.0.push(cluster.wait_for_node(name, &group_taint, started).await? - started);
        }
        let controller = cluster.start_controller().await?;
        cluster.wait_for_count(&group_taint, cluster.spec.nodes + baseline_nodes.len()).await?;
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        let mut starts = Vec::new();
        for (name, node) in &joining {
            tokio::time::sleep(pause).await;
            let started = Instant::now();
            cluster.api.create(node).await?;
            tainted.0.push(cluster.wait_for_node(name, &group_taint, started).await? - started);
            starts.push((name, started));
        }
        for (name, started) in starts {
            initialized.0.push(cluster.wait_for_node(name, STARTUP_REMOVED, started).await? - started);
        }
        baseline.print(&format!("{description}: two direct patches"));
        tainted.print_with_ratio(&format!("{description}, until its taints are on"), &baseline);
        initialized.print_with_ratio("  until its startup taint is off", &baseline);
    }
    Ok(())
}

/// Measures joins at a constant rate of five per second.
pub(super) async fn measure_constant_rate(cluster: &BenchmarkCluster<'_>, joins: usize) -> Result<()> {
    let (group_taint, joining) = (cluster.unique_pair("group"), prepare_joins(cluster, joins).await?);
    cluster.declare_taint(&group_taint).await?;
    let controller = cluster.start_controller().await?;
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    let (first, samples) = (tokio::time::Instant::now(), RefCell::<[Samples; 2]>::default());
    run_concurrently(joins, joins, async |index| {
        tokio::time::sleep_until(first + JOIN_INTERVAL * u32::try_from(index)?).await;
        let ((name, node), started) = (&joining[index], Instant::now());
        cluster.api.create(node).await?;
        for (column, change) in [&group_taint, STARTUP_REMOVED].into_iter().enumerate() {
            let elapsed = cluster.wait_for_node(name, change, started).await? - started;
            samples.borrow_mut()[column].0.push(elapsed);
        }
        Ok(())
    })
    .await?;
    print_row(
        "5 joins a second",
        &format!("{joins} joins, with {} Machines", cluster.spec.nodes + cluster.spec.other_machines),
    );
    for (description, samples) in
        ["until its taints are on", "until its startup taint is off"].iter().zip(samples.take())
    {
        print_row(description, &format!("{:.2?}, p99 {:.2?}", samples.percentile(50), samples.percentile(99)));
    }
    Ok(())
}
