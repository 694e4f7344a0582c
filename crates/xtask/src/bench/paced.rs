//! Paced rollouts of real workloads, whose Pods start in a second and whose PDBs allow one disruption.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use taintsync_testbed::{
    ApiClient, ControlPlane, PodDelays,
    objects::{PODS, deployment, is_ready, node_of, node_path, path_of, pdb, pool, reason},
};

use super::{
    benchmark_cluster::{node_name, realistic_node},
    measure::{print_row, run_concurrently},
};
use crate::program::Program;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const ROLLOUT_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(Clone, Copy)]
struct Load {
    nodes: usize,
    /// How many Pods each workload has.
    replicas: usize,
    workloads: usize,
}

#[derive(Clone, Copy)]
enum DrainMethod {
    Taintsync,
    Drain,
}

struct Outcome {
    elapsed: Duration,
    eviction_requests: u32,
}

impl Load {
    /// A `node_count` of 1,000 gives 5 Nodes with 4 Pods each.
    fn new(node_count: usize) -> Self {
        let nodes = node_count.div_ceil(200).max(2);
        Self { nodes, replicas: nodes * node_count.div_ceil(250).min(4), workloads: 1 }
    }
}

impl Outcome {
    fn print(&self, description: &str, load: Load) -> Result<()> {
        let (each, pods) =
            (self.elapsed / u32::try_from(load.replicas)?, u32::try_from(load.replicas * load.workloads)?);
        let requests = f64::from(self.eviction_requests) / f64::from(pods);
        print_row(
            description,
            &format!("{:.2?}, {each:.2?} a Pod, {requests:.1} eviction requests each", self.elapsed),
        );
        Ok(())
    }
}

pub(super) async fn compare_with_kubectl_drain(program: &Program, node_count: usize) -> Result<()> {
    let load = Load::new(node_count);
    let ours = measure_drain(program, load, DrainMethod::Taintsync).await?;
    ours.print(&format!("{} Pods on {} Nodes", load.replicas, load.nodes), load)?;
    let drain = measure_drain(program, load, DrainMethod::Drain).await?;
    drain.print("kubectl drain, Node by Node", load)?;
    print_row("as fast as kubectl drain", &format!("{:.2}x", drain.elapsed.div_duration_f64(ours.elapsed)));
    Ok(())
}

/// The workloads are identical, so a single one is the baseline.
pub(super) async fn measure_concurrent_workloads(program: &Program, node_count: usize) -> Result<()> {
    let (one, twenty) = (Load::new(node_count), Load { workloads: 20, ..Load::new(node_count) });
    let alone = measure_drain(program, one, DrainMethod::Taintsync).await?;
    alone.print(&format!("one workload of {} Pods", one.replicas), one)?;
    let together = measure_drain(program, twenty, DrainMethod::Taintsync).await?;
    together.print("20 such workloads", twenty)?;
    print_row("as long as one alone", &format!("{:.2}x", together.elapsed.div_duration_f64(alone.elapsed)));
    Ok(())
}

/// Starts a control plane, and measures until every Pod is Ready on a spare Node.
async fn measure_drain(program: &Program, load: Load, method: DrainMethod) -> Result<Outcome> {
    let control_plane = program.start_control_plane().await?;
    let (api, _workloads) = (
        control_plane.admin_client().await?,
        control_plane.start_workload_controllers(PodDelays::from_millis(1000, 0)).await?,
    );
    let _controller = program.start_controller(&control_plane, &control_plane.kubeconfig(), &[]).await?;
    run_concurrently(load.nodes, 8, async |index| api.create(&realistic_node(&node_name(index), "p", &[])).await)
        .await?;
    run_concurrently(load.workloads, 8, async |index| {
        let app = format!("app-{index}");
        api.create(&deployment(&app, load.replicas)).await?;
        let pdb_object = api.create(&pdb(&app, load.replicas - 1)).await?;
        api.wait_for_object(&path_of(&pdb_object), |pdb| pdb["status"]["disruptionsAllowed"] == 1).await
    })
    .await?;
    run_concurrently(load.nodes, 8, async |index| {
        api.create(&realistic_node(&format!("spare-{index}"), "none", &[])).await
    })
    .await?;

    let started = Instant::now();
    match method {
        DrainMethod::Taintsync => {
            let pool = api.apply(&pool("p", &["deadly:NoExecute"])).await?;
            poll_until(async || Ok(reason(&api.get(&path_of(&pool)).await?) == Some("Applied"))).await?;
        }
        DrainMethod::Drain => run_kubectl_drain(&control_plane, &api, load.nodes).await?,
    }
    poll_until(async || {
        let moved = api.list(PODS).await?.into_iter().filter(|pod| is_ready(pod) && node_of(pod).starts_with("spare"));
        Ok(moved.count() == load.replicas * load.workloads)
    })
    .await?;
    Ok(Outcome { elapsed: started.elapsed(), eviction_requests: count_eviction_requests(&api).await? })
}

async fn poll_until(is_done: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_done().await? {
        ensure!(started.elapsed() < ROLLOUT_TIMEOUT, "the rollout timed out");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// All Nodes are cordoned first, so that no Pod is evicted twice.
async fn run_kubectl_drain(control_plane: &ControlPlane, api: &ApiClient, nodes: usize) -> Result<()> {
    let cordon = json!({"spec": {"unschedulable": true}});
    run_concurrently(nodes, 8, async |index| api.patch(&node_path(&node_name(index)), &cordon).await).await?;
    for node in (0..nodes).map(node_name) {
        let mut kubectl = control_plane.kubectl().command()?;
        kubectl
            .env("KUBECONFIG", control_plane.write_kubeconfig(&control_plane.kubeconfig())?)
            .env("KUBECACHEDIR", control_plane.directory.path());
        kubectl.args(["drain", &node, "--timeout=30m"]);
        let output = tokio::process::Command::from(kubectl).output().await?;
        ensure!(output.status.success(), "kubectl drain: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(())
}

/// Reads the number of eviction requests, successful or not, from the API server's metrics.
async fn count_eviction_requests(api: &ApiClient) -> Result<u32> {
    let metrics = api.get_text("/metrics").await?;
    let is_ours =
        |line: &&str| line.starts_with("apiserver_request_total{") && line.contains(r#"subresource="eviction""#);
    metrics.lines().filter(is_ours).map(|line| Ok(line.rsplit_once(' ').context("no value")?.1.parse::<u32>()?)).sum()
}
