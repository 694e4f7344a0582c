//! One change to every Node, compared with the baseline: direct patches with no controller.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{
    benchmark_cluster::{BenchmarkCluster, ClusterSpec, DeclarationMode, node_name},
    measure::{
        Samples, format_mebibytes, print_row, read_cpu_time, read_peak_memory, run_concurrently, wait_until_cpu_idle,
    },
};
use crate::program::Program;

/// Longer than the controller's longest timer.
pub(super) const IDLE_PERIOD: Duration = Duration::from_millis(1100);

/// The samples from each repetition of the change.
#[derive(Default)]
struct ChangeSamples {
    first_node: Samples,
    last_node: Samples,
    server_cpu: Samples,
}

impl ChangeSamples {
    /// Times a change that `make` starts, and returns its `key=value`.
    async fn time(&mut self, cluster: &BenchmarkCluster<'_>, make: impl AsyncFn(&str) -> Result<()>) -> Result<String> {
        let (pair, server) = (cluster.unique_pair("group"), cluster.control_plane.api_server());
        let (cpu_time, started) = (read_cpu_time(server)?, Instant::now());
        make(&pair).await?;
        self.last_node.0.push(cluster.wait_for_count(&pair, cluster.spec.nodes).await? - started);
        self.server_cpu.0.push(read_cpu_time(server)?.saturating_sub(cpu_time));
        self.first_node.0.push(cluster.wait_for_count(&pair, 1).await? - started);
        Ok(pair)
    }
}

pub(super) async fn run(program: &Program, spec: ClusterSpec, repeats: usize) -> Result<()> {
    let cluster = BenchmarkCluster::new(program, spec).await?;
    let [mut baseline, mut ours] = <[ChangeSamples; 2]>::default();
    let [mut whole, mut waited, mut cpu_time] = <[Samples; 3]>::default();
    let mut peak = 0;
    let declare = async |pair: &str| cluster.declare_taint(pair).await;
    // The first write also adds the annotations to each Node, so that the baseline patches Nodes of the same size.
    let controller = cluster.start_controller().await?;
    ChangeSamples::default().time(&cluster, declare).await?;
    wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
    drop(controller);
    // Interleaved, so that drift in the host's speed affects both equally.
    for repeat in 1..=repeats {
        let started = Instant::now();
        declare(&baseline.time(&cluster, async |pair| patch_all_nodes(&cluster, pair).await).await?).await?;
        whole.0.push(started.elapsed());
        let controller = cluster.start_controller().await?;
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;

        let before = read_cpu_time(&controller)?;
        ours.time(&cluster, declare).await?;
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        cpu_time.0.push(read_cpu_time(&controller)?.saturating_sub(before));
        peak = peak.max(read_peak_memory(&controller)?);
        // A separate change, since kubectl adds load on the API server that the baseline does not have.
        if repeat == repeats && spec.declared != DeclarationMode::Beside {
            waited.0.push(change_and_wait(&cluster).await?);
        }
    }
    baseline.last_node.print("baseline");
    ours.last_node.print_with_ratio("until the last Node has it", &baseline.last_node);
    if spec.declared == DeclarationMode::Beside || spec.groups > 1 {
        whole.print("baseline, with the user's own writes");
        ours.last_node.print_with_ratio("  the last Node, against that", &whole);
    }
    if spec.declared != DeclarationMode::Beside {
        waited.print_with_ratio("until kubectl wait returns", &baseline.last_node);
    }
    ours.first_node.print("until the first Node has it");
    ours.server_cpu.print_with_ratio("the API server's CPU, against the baseline's", &baseline.server_cpu);
    cpu_time.print("CPU, status and Events included");
    print_row("peak memory", &format_mebibytes(peak));
    Ok(())
}

async fn patch_all_nodes(cluster: &BenchmarkCluster<'_>, pair: &str) -> Result<()> {
    let concurrency = if cluster.spec.has_latency { 32 } else { 8 };
    run_concurrently(cluster.spec.nodes, concurrency, async |index| cluster.patch_node(&node_name(index), pair).await)
        .await
}

async fn change_and_wait(cluster: &BenchmarkCluster<'_>) -> Result<Duration> {
    let (group, mut kubectl) = (cluster.group(cluster.spec.groups - 1), cluster.control_plane.kubectl().command()?);
    kubectl
        .env("KUBECONFIG", cluster.control_plane.write_kubeconfig(&cluster.control_plane.kubeconfig())?)
        .env("KUBECACHEDIR", cluster.control_plane.directory.path());
    kubectl
        .args(["wait", "--for=condition=TaintsApplied", "--timeout=5m", "-f"])
        .arg(cluster.control_plane.write_kubeconfig(&group)?);
    let started = Instant::now();
    cluster.declare_taint(&cluster.unique_pair("group")).await?;
    let output = tokio::process::Command::from(kubectl).output().await?;
    ensure!(output.status.success(), "kubectl wait: {}", String::from_utf8_lossy(&output.stderr));
    Ok(started.elapsed())
}
