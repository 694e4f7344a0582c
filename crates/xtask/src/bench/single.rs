//! Changes to one Node, compared with two direct patches; and the controller's cost while idle.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use taintsync_testbed::{
    Process,
    objects::{declared, node_path, path_of},
};

use super::{
    all_nodes::IDLE_PERIOD,
    benchmark_cluster::{BenchmarkCluster, STARTUP, node_name, realistic_node},
    measure::{Samples, print_row, read_cpu_time, run_concurrently, wait_until_cpu_idle},
};

/// The pause between samples, with or without a controller, so that each starts on an idle API server.
const PAUSE: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Edit,
    Drift,
    Join,
}

/// Measures each operation with direct patches, then starts a controller and waits until all Nodes are in sync.
async fn measure_baselines(
    cluster: &BenchmarkCluster<'_>,
    operations: &[(Operation, &str)],
    group_taint: &str,
    repeats: usize,
) -> Result<(Vec<Samples>, Process)> {
    let mut baselines = Vec::new();
    for (operation, description) in operations {
        let baseline = measure_repeatedly(cluster, *operation, group_taint, None, repeats * 8).await?;
        baseline.print(&format!("{description}: two direct patches"));
        baselines.push(baseline);
    }
    cluster.declare_taint(group_taint).await?;
    let controller = cluster.start_controller().await?;
    cluster.wait_for_count(group_taint, cluster.spec.nodes).await?;
    Ok((baselines, controller))
}

pub(super) async fn measure_during_rollout(cluster: &BenchmarkCluster<'_>, repeats: usize) -> Result<()> {
    let operations = [(Operation::Edit, "one edit"), (Operation::Join, "a Node joins")];
    let (baselines, controller) =
        measure_baselines(cluster, &operations, &cluster.unique_pair("group"), repeats).await?;
    for ((operation, description), baseline) in operations.iter().zip(&baselines) {
        let [mut samples, mut ours] = <[Samples; 2]>::default();
        for _ in 0..repeats {
            wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
            let group_taint = cluster.unique_pair("group");
            cluster.declare_taint(&group_taint).await?;
            cluster.wait_for_count(&group_taint, cluster.spec.nodes / 10 + 1).await?;
            let earlier = samples.0.len();
            while samples.0.len() == earlier || cluster.observed_count(&group_taint) < cluster.spec.nodes * 9 / 10 {
                let (first, both) = measure_once(cluster, *operation, samples.0.len(), &group_taint, false).await?;
                ours.0.push(both.saturating_sub(first));
                samples.0.push(both);
                tokio::time::sleep(PAUSE).await;
            }
        }
        samples.print_with_ratio(&format!("{description}, in mid-rollout"), baseline);
        ours.print_with_ratio("  without the user's own write", baseline);
    }
    Ok(())
}

pub(super) async fn run(cluster: &BenchmarkCluster<'_>, repeats: usize) -> Result<()> {
    let (operations, group_taint) =
        ([(Operation::Edit, "one edit"), (Operation::Drift, "drift repair")], cluster.unique_pair("group"));
    let (baselines, controller) = measure_baselines(cluster, &operations, &group_taint, repeats).await?;
    for ((operation, description), baseline) in operations.iter().zip(&baselines) {
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        measure_repeatedly(cluster, *operation, &group_taint, Some(&controller), repeats * 8)
            .await?
            .print_with_ratio(description, baseline);
    }
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    let before = read_cpu_time(&controller)?;
    send_heartbeats(cluster).await?;
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    print_row(
        "CPU per kubelet status update",
        &format!("{:.2?}", read_cpu_time(&controller)?.saturating_sub(before) / u32::try_from(cluster.spec.nodes)?),
    );
    drop(controller);
    measure_idle_requests(cluster).await
}

async fn measure_repeatedly(
    cluster: &BenchmarkCluster<'_>,
    operation: Operation,
    group_taint: &str,
    controller: Option<&Process>,
    times: usize,
) -> Result<Samples> {
    let mut samples = Samples::default();
    for index in 0..times {
        match controller {
            Some(controller) => wait_until_cpu_idle(controller, PAUSE).await?,
            None => tokio::time::sleep(PAUSE).await,
        }
        samples.0.push(measure_once(cluster, operation, index, group_taint, controller.is_none()).await?.1);
    }
    Ok(samples)
}

/// Makes the user's write, which the controller's write or a direct patch follows. Returns the duration of the first,
/// and of both.
async fn measure_once(
    cluster: &BenchmarkCluster<'_>,
    operation: Operation,
    index: usize,
    group_taint: &str,
    is_direct: bool,
) -> Result<(Duration, Duration)> {
    let own = cluster.unique_pair("own");
    let node = if operation == Operation::Join { own.replace('=', "-") } else { node_name(index % cluster.spec.nodes) };
    if operation == Operation::Join {
        cluster.api.create(&cluster.machine(&node)).await?;
        tokio::time::sleep(PAUSE).await;
    }
    let expected = if operation == Operation::Edit { &own } else { group_taint };
    let (joining, started) = (realistic_node(&node, "group-0", &[STARTUP]), Instant::now());
    let first = match operation {
        Operation::Edit => {
            let patch = json!({"spec": {"taints": declared(&[&format!("{own}:NoSchedule")])}});
            cluster.api.patch(&path_of(&cluster.machine(&node)), &patch).await.map(drop)
        }
        Operation::Drift => cluster.patch_node(&node, "nothing=none").await,
        Operation::Join => cluster.api.create(&joining).await.map(drop),
    };
    let first = first.map(|()| started.elapsed())?;
    if is_direct {
        cluster.patch_node(&node, expected).await?;
    }
    Ok((first, cluster.wait_for_node(&node, expected, started).await? - started))
}

async fn send_heartbeats(cluster: &BenchmarkCluster<'_>) -> Result<()> {
    let patch = json!({"status": {"nodeInfo": {"bootID": cluster.unique_pair("boot")}}});
    run_concurrently(cluster.spec.nodes, 1, async |index| {
        cluster.api.patch(&format!("{}/status", node_path(&node_name(index))), &patch).await
    })
    .await
}

async fn measure_idle_requests(cluster: &BenchmarkCluster<'_>) -> Result<()> {
    let (proxy, controller) = cluster.start_proxied_controller().await?;
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    let started = proxy.requests().len();
    send_heartbeats(cluster).await?;
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    let requests = proxy.requests();
    print_row("writes after a restart", &requests.iter().filter(|request| request.is_write()).count().to_string());
    print_row(
        "requests for kubelet updates",
        &requests[started..].iter().filter(|request| request.verb != "WATCH").count().to_string(),
    );
    Ok(())
}
