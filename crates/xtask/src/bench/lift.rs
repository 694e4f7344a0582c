//! One-time taints that wait for a driver. The benchmark simulates the DaemonSet controller and the kubelets, to avoid
//! other load.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};
use taintsync_testbed::{
    cluster_api::owned_by,
    objects::{MergePatch, PODS, daemon_set, in_template, pod, pool, tolerating_keys},
};

use super::{
    all_nodes::IDLE_PERIOD,
    benchmark_cluster::{BenchmarkCluster, STARTUP, realistic_node, removal_key},
    measure::{Samples, print_row, run_concurrently, wait_until_cpu_idle},
};

const PAUSE: Duration = Duration::from_millis(30);
const PENDING: &str = "driver-pending=mark";

/// Creates the DaemonSet and a pool that waits for it, and returns the DaemonSet.
async fn create_driver_pool(cluster: &BenchmarkCluster<'_>) -> Result<Value> {
    let when = json!({"daemonSetReady": {"namespace": "default", "name": "driver"}});
    let lift = in_template(json!({"spec": {"lift": [{"key": "driver-pending", "when": when}]}}));
    cluster.api.apply(&pool("gpu", &[&format!("once {PENDING}:NoSchedule")]).with(lift)).await?;
    cluster.api.apply(&daemon_set("driver").with(in_template(tolerating_keys(&["driver-pending"])))).await
}

fn gpu_node(index: usize) -> String {
    format!("gpu-{index}")
}

/// Creates the Nodes in `indexes`, each with a driver Pod that has the Node's name and is not Ready.
async fn join_nodes(cluster: &BenchmarkCluster<'_>, driver: &Value, indexes: std::ops::Range<usize>) -> Result<()> {
    run_concurrently(indexes.len(), 8, async |offset| {
        let name = gpu_node(indexes.start + offset);
        cluster.api.create(&realistic_node(&name, "gpu", &[STARTUP])).await?;
        cluster.api.create(&pod(&name, "driver", &name).with(owned_by(driver))).await
    })
    .await?;
    cluster.wait_for_count(PENDING, indexes.end).await.map(drop)
}

async fn set_pod_ready(cluster: &BenchmarkCluster<'_>, name: &str) -> Result<Value> {
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": Time(Timestamp::now())});
    cluster
        .api
        .patch(&format!("{PODS}/{name}/status"), &json!({"status": {"phase": "Running", "conditions": [ready]}}))
        .await
}

/// Measures from a Pod becoming Ready until its Node's taint is removed, compared with one direct patch.
pub(super) async fn measure_latency(cluster: &BenchmarkCluster<'_>, repeats: usize) -> Result<()> {
    let (driver, count) = (create_driver_pool(cluster).await?, repeats * 8);
    let [mut baseline, mut lifted, mut with_write] = <[Samples; 3]>::default();
    cluster.api.create(&realistic_node("bare", "none", &[])).await?;
    for _ in 0..count {
        tokio::time::sleep(PAUSE).await;
        let (pair, started) = (cluster.unique_pair("own"), Instant::now());
        cluster.patch_node("bare", &pair).await?;
        baseline.0.push(cluster.wait_for_node("bare", &pair, started).await? - started);
    }
    baseline.print("one direct patch");
    let controller = cluster.start_controller().await?;
    join_nodes(cluster, &driver, 0..count).await?;
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    for name in (0..count).map(gpu_node) {
        wait_until_cpu_idle(&controller, PAUSE).await?;
        let started = Instant::now();
        set_pod_ready(cluster, &name).await?;
        let (ready, seen) = (Instant::now(), cluster.wait_for_node(&name, &removal_key(PENDING), started).await?);
        lifted.0.push(seen.saturating_duration_since(ready));
        with_write.0.push(seen - started);
    }
    lifted.print_with_ratio("lifted, after the Pod is Ready", &baseline);
    with_write.print_with_ratio("  with the kubelet's write", &baseline);
    Ok(())
}

/// Counts the controller's watches, minus those that it has with no declarations.
pub(super) async fn count_watches(cluster: &BenchmarkCluster<'_>, count: usize) -> Result<()> {
    let (proxy, controller) = cluster.start_proxied_controller().await?;
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    let idle_count = proxy.open_watch_count();
    let report = async |description: &str| {
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        print_row(
            &format!("more watches, {description}"),
            &proxy.open_watch_count().saturating_sub(idle_count).to_string(),
        );
        anyhow::Ok(())
    };
    let driver = create_driver_pool(cluster).await?;
    report("no Node waits").await?;
    join_nodes(cluster, &driver, 0..1).await?;
    report("one waits").await?;
    join_nodes(cluster, &driver, 1..count).await?;
    report(&format!("{count} wait")).await?;
    let started = Instant::now();
    run_concurrently(count, 8, async |index| set_pod_ready(cluster, &gpu_node(index)).await).await?;
    let (ready, lifted) = (started.elapsed(), cluster.wait_for_count(&removal_key(PENDING), count).await? - started);
    print_row("all are lifted", &format!("{lifted:.2?}, of which {ready:.2?} to become Ready"));
    report("all are lifted").await
}
