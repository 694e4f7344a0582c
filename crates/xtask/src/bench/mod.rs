//! The benchmark. `docs/performance.md` has its method and its figures.

mod all_nodes;
mod benchmark_cluster;
mod clusters;
mod commands;
mod first_eviction;
mod joins;
mod library;
mod lift;
mod measure;
mod others;
mod paced;
mod single;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use taintsync_testbed::{KubernetesVersion, Store, cargo_command};

use self::benchmark_cluster::{BenchmarkCluster, ClusterSpec, DeclarationMode};
use crate::program::Program;

#[derive(Args)]
pub(crate) struct Bench {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// The number of Nodes; the other sizes are derived from it
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// How often to repeat each change to all Nodes; small operations run eight times as often
    #[arg(long, default_value_t = 3)]
    repeats: usize,
    /// Use debug builds, which only shows that the benchmark still works
    #[arg(long)]
    debug: bool,
    /// Measure this binary, such as the one that `cargo xtask image` builds
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// A MachinePool's change, until the last Node has it
    Pool,
    /// The same for a MachineDeployment
    Deployment,
    /// The same with 20 ms of round-trip latency
    Distant,
    /// The same with --cluster-api=instead
    Instead,
    /// The same with --cluster-api=beside
    Beside,
    /// A change to ten times the Nodes, in many pools
    Large,
    /// A change to a fiftieth of the Nodes, with ten times the Machines in the cluster
    SmallGroup,
    /// A change to one of 64 taints
    ManyTaints,
    /// A change of key, which rewrites each Node's annotations too
    DeclaredBy,
    /// One edit, one drift repair, a kubelet's update and a restart
    Single,
    /// A join, also back to back
    Join,
    /// Five joins a second, with ten times the Machines in the cluster
    JoinLoad,
    /// An edit and a join during a change to all Nodes
    MidRollout,
    /// The memory for one more workload cluster
    Clusters,
    /// One Node changes in each of many workload clusters
    ClustersChange,
    /// The controller's overhead for draining one Node
    Pacing,
    /// A rollout of real workloads, compared with kubectl drain
    Paced,
    /// The same with 20 workloads on each Node
    PacedMany,
    /// From a NoExecute change to its first eviction, with five times the Nodes and 30 Pods on each
    FirstEviction,
    /// From a driver turning Ready until its taint is lifted
    Lift,
    /// The watches for Nodes that wait for a driver
    LiftWatches,
    /// Admission and conversion
    Webhooks,
    /// validate, plan, explain and status
    Commands,
    /// An embedder syncs one Node from its cache
    Library,
    /// One decision
    Core,
}

impl Bench {
    pub(crate) async fn run(&self) -> Result<()> {
        // This process measures the baseline, and a debug build would make the controller's ratio look better.
        if cfg!(debug_assertions) && !self.debug {
            let mut release = cargo_command();
            // `--binary` may be relative.
            release.current_dir(std::env::current_dir()?);
            let status =
                release.args(["run", "--release", "--bin=xtask", "--"]).args(std::env::args().skip(1)).status()?;
            ensure!(status.success(), "the benchmark failed");
            return Ok(());
        }
        ensure!(self.nodes >= 5 && self.repeats >= 1, "use at least 5 Nodes and 1 repeat");
        let program = Program::new(self.binary.as_deref(), KubernetesVersion::LATEST, Store::Etcd37)?;
        let (nodes, repeats) = (self.nodes, self.repeats);
        let spec = ClusterSpec {
            nodes,
            other_machines: 0,
            groups: 1,
            taints: 1,
            declared: DeclarationMode::Pools,
            has_latency: false,
            changes_key: false,
        };
        let machines = ClusterSpec { declared: DeclarationMode::Deployment, ..spec };
        for &part in if self.parts.is_empty() { Part::value_variants() } else { &self.parts } {
            println!("\n{part:?}");
            let change_all_nodes = async |spec| all_nodes::run(&program, spec, repeats).await;
            let start_cluster = async |spec| BenchmarkCluster::new(&program, spec).await;
            match part {
                Part::Pool => change_all_nodes(spec).await?,
                Part::Deployment => change_all_nodes(machines).await?,
                Part::Distant => change_all_nodes(ClusterSpec { has_latency: true, ..machines }).await?,
                Part::Instead => change_all_nodes(ClusterSpec { declared: DeclarationMode::Instead, ..spec }).await?,
                Part::Beside => change_all_nodes(ClusterSpec { declared: DeclarationMode::Beside, ..spec }).await?,
                Part::Large => change_all_nodes(ClusterSpec { nodes: nodes * 10, groups: nodes / 5, ..spec }).await?,
                Part::SmallGroup => {
                    change_all_nodes(ClusterSpec { nodes: nodes.div_ceil(50), other_machines: nodes * 10, ..machines })
                        .await?;
                }
                Part::ManyTaints => change_all_nodes(ClusterSpec { taints: 64, ..spec }).await?,
                Part::DeclaredBy => change_all_nodes(ClusterSpec { changes_key: true, ..machines }).await?,
                Part::Single => single::run(&start_cluster(machines).await?, repeats).await?,
                Part::Join => joins::measure_sequential(&start_cluster(machines).await?, repeats).await?,
                Part::JoinLoad => {
                    let large = ClusterSpec { other_machines: nodes * 9, ..machines };
                    joins::measure_constant_rate(&start_cluster(large).await?, repeats * nodes.div_ceil(20)).await?;
                }
                Part::MidRollout => single::measure_during_rollout(&start_cluster(machines).await?, repeats).await?,
                Part::ClustersChange => {
                    clusters::run(&program, ClusterSpec { nodes: nodes / 2, ..spec }, repeats).await?;
                }
                Part::Paced => paced::compare_with_kubectl_drain(&program, nodes).await?,
                Part::PacedMany => paced::measure_concurrent_workloads(&program, nodes).await?,
                Part::FirstEviction => first_eviction::run(&program, nodes, repeats).await?,
                Part::Lift => lift::measure_latency(&start_cluster(spec).await?, repeats).await?,
                Part::LiftWatches => lift::count_watches(&start_cluster(spec).await?, nodes / 2).await?,
                Part::Clusters => others::measure_cluster_memory(&program, nodes.div_ceil(20)).await?,
                Part::Pacing => others::measure_drain_overhead(&program, nodes.div_ceil(10).max(2)).await?,
                Part::Webhooks => others::measure_webhooks(&program, nodes * 10, repeats).await?,
                Part::Commands => commands::run(&program, nodes, repeats).await?,
                Part::Library => {
                    library::measure_sync(
                        &start_cluster(ClusterSpec { nodes: nodes.div_ceil(10), ..spec }).await?,
                        repeats,
                    )
                    .await?;
                }
                Part::Core => others::measure_decision(nodes)?,
            }
        }
        Ok(())
    }
}
