//! Demonstrates taint propagation on a real control plane.

mod context;
mod driver;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::TryStreamExt;
use serde_json::{Value, json};
use taintsync_testbed::{
    KubernetesVersion, PodDelays, Store,
    objects::{
        MergePatch, NODES, PODS, app_of, deployment, is_ready, is_terminating, machine, name, node, node_of, node_path,
        path_of, pdb, pod, pool, pooled_node, taint, taints_of,
    },
};

use self::context::{DemoContext, GPU, print_heading, print_indented};
use crate::program::Program;

const BATCH: &str = "team=batch:NoExecute";
const DELAYS: PodDelays = PodDelays::from_millis(1000, 500);

#[derive(Args)]
pub(crate) struct Demo {
    /// Stay up afterwards, and print a kubeconfig to try kubectl with
    #[arg(long)]
    keep: bool,
    /// Show this binary, such as the one that `cargo xtask image` builds
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

impl Demo {
    pub(crate) async fn run(&self) -> Result<()> {
        let program = Program::new(self.binary.as_deref(), KubernetesVersion::PREBUILT, Store::Etcd34)?;
        println!("Starting a Kubernetes control plane, fake kubelets and taintsync.");
        let control_plane = program.start_control_plane().await?;
        let _processes = (
            control_plane.start_workload_controllers(DELAYS).await?,
            program.start_controller(&control_plane, &control_plane.kubeconfig(), &[]).await?,
        );
        let context = DemoContext {
            api: control_plane.admin_client().await?,
            kubeconfig: control_plane.write_kubeconfig(&control_plane.kubeconfig())?,
            program,
            control_plane,
        };
        context.show_machine().await?;
        context.show_scheduling().await?;
        context.show_drift_repair().await?;
        context.show_paced_rollout().await?;
        context.show_driver_lift().await?;
        if !self.keep {
            println!("\nTo try it yourself with kubectl: cargo xtask demo --keep");
            return Ok(());
        }
        let directory = |program: PathBuf| program.parent().map_or_default(|directory| directory.display().to_string());
        println!("\nStill running, until Ctrl-C. In another terminal:\n");
        println!("  export KUBECONFIG={}", context.kubeconfig.display());
        println!(
            "  export PATH={}:{}:$PATH",
            directory(context.control_plane.kubectl().path()?),
            directory(context.program.path().into())
        );
        println!("  kubectl get taintsync\n  taintsync explain gpu-1");
        println!("\nTo watch a rollout move a Deployment of your own:\n");
        println!("  kubectl delete machinepool batch && kubectl cordon spare");
        println!("  kubectl create deployment shop --image=none --replicas=6");
        println!("  kubectl rollout status deployment shop && kubectl uncordon spare");
        println!("  kubectl apply -f {}", context.control_plane.directory.path().join("pool.yaml").display());
        println!("  kubectl get pods --output=wide --watch");
        Ok(tokio::signal::ctrl_c().await?)
    }
}

impl DemoContext {
    async fn show_machine(&self) -> Result<()> {
        print_heading("1. A kubelet cannot change its own taints");
        let kubelet = self.control_plane.kubelet_client("gpu-1").await?;
        kubelet.create(&node("gpu-1", &[])).await?;
        let attempt = kubelet.patch(&node_path("gpu-1"), &json!({"spec": {"taints": [taint(GPU)]}})).await;
        let rejection = attempt.err().context("the kubelet was not rejected")?.root_cause().to_string();
        println!("Node gpu-1 has registered. Its kubelet tries to add a taint:");
        print_indented(&rejection.replacen("forbidden: ", "forbidden:\n", 1));

        print_heading("2. A Machine can");
        let machine = machine("gpu-1", &[GPU]);
        print_indented(&serde_saphyr::to_string(&machine)?);
        self.api.apply(&machine).await?;
        self.api.wait_for_reason(&machine, "Applied").await?;
        println!("Node gpu-1 now has: {}", taints_of(&self.api.get(&node_path("gpu-1")).await?).join(", "));
        Ok(())
    }

    async fn show_scheduling(&self) -> Result<()> {
        print_heading("3. The scheduler keeps one Pod off, and lets a tolerating one on");
        let (plain, toleration) = (pod("blog", "blog", ""), json!({"key": "example.com/gpu", "operator": "Exists"}));
        let tolerant = pod("trainer", "ml", "").with(json!({"spec": {"tolerations": [toleration]}}));
        self.api.create(&tolerant).await?;
        let bound = self.api.wait_for_object(&path_of(&tolerant), |pod| pod["spec"]["nodeName"].is_string()).await?;
        self.api.create(&plain).await?;
        let get_message =
            |pod: &Value| Some(pod["status"]["conditions"][0]["message"].as_str()?.split(". ").next()?.to_owned());
        let rejected = self.api.wait_for_object(&path_of(&plain), |pod| get_message(pod).is_some()).await?;
        println!("blog     {}", get_message(&rejected).unwrap_or_default());
        println!("trainer  is bound to {}", bound["spec"]["nodeName"].as_str().unwrap_or_default());
        self.api.delete(&path_of(&plain)).await.map(drop)
    }

    async fn show_drift_repair(&self) -> Result<()> {
        print_heading("4. A taint that is removed manually is restored; an unmanaged one stays");
        let edited =
            self.api.edit_taints("gpu-1", |taints| *taints = vec![taint("maintenance:PreferNoSchedule")]).await?;
        println!("By hand:     {}", taints_of(&edited).join(", "));
        let repaired = self.api.wait_for_object(&node_path("gpu-1"), |node| taints_of(node).len() == 2).await?;
        println!("A bit later: {}", taints_of(&repaired).join(", "));
        self.run_taintsync(&["explain", "gpu-1"])
    }

    async fn show_paced_rollout(&self) -> Result<()> {
        print_heading("5. NoExecute on a pool goes Node by Node, within disruption budgets");
        for number in 1..=3 {
            self.api.create(&pooled_node(&format!("node-{number}"), "batch", &[])).await?;
        }
        self.api.create(&deployment("web", 3)).await?;
        self.api.create(&pdb("web", 2)).await?;
        self.api.wait_for_object(&path_of(&pdb("web", 2)), |pdb| pdb["status"]["disruptionsAllowed"] == 1).await?;
        self.api.create(&node("spare", &[])).await?;
        let pool = pool("batch", &[BATCH]);
        self.control_plane.directory.write("pool.yaml", serde_saphyr::to_string(&pool)?)?;
        println!("The Deployment web has 3 Pods, and a PDB that keeps 2 of them Ready.");
        println!("pool.yaml gives their Nodes to the batch team.");
        self.run_taintsync(&["plan", "-f", "pool.yaml"])?;

        println!("\n$ kubectl apply -f pool.yaml");
        let mut rollout = RolloutState::default();
        for pod in self.api.list_pods("web").await? {
            rollout.pods.insert(name(&pod).into(), PodPhase::of(&pod));
        }
        let mut changes = futures::stream::select(self.api.watch(NODES).await?, self.api.watch(PODS).await?);
        self.api.apply(&pool).await?;
        let mut min_ready = rollout.count(PodPhase::Ready);
        while !rollout.is_complete() {
            let event: Value = changes.try_next().await?.context("the watch ended")?.parse()?;
            rollout.print_event(&event);
            min_ready = min_ready.min(rollout.count(PodPhase::Ready));
        }
        ensure!(min_ready >= 2, "the PDB was violated: web fell to {min_ready} Ready Pods");
        println!("web never had fewer than {min_ready} Ready Pods.");
        self.api.wait_for_reason(&pool, "Applied").await?;
        self.run_taintsync(&["status"])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PodPhase {
    Starting,
    Ready,
    Stopping,
}

impl PodPhase {
    fn of(pod: &Value) -> Self {
        match (is_terminating(pod), is_ready(pod)) {
            (true, _) => Self::Stopping,
            (false, true) => Self::Ready,
            (false, false) => Self::Starting,
        }
    }
}

/// The last printed state of the rollout: the taints of the pool's Nodes, and the Pods of `web`.
#[derive(Default)]
struct RolloutState {
    nodes: BTreeMap<String, String>,
    pods: BTreeMap<String, PodPhase>,
}

impl RolloutState {
    fn count(&self, expected: PodPhase) -> usize {
        self.pods.values().filter(|phase| **phase == expected).count()
    }

    fn is_complete(&self) -> bool {
        self.nodes.values().filter(|taints| *taints == BATCH).count() == 3 && self.count(PodPhase::Ready) == 3
    }

    /// Prints the change in a watch event.
    fn print_event(&mut self, event: &Value) {
        let object = &event["object"];
        let name = name(object);
        if object["kind"] == "Node" {
            let taints = taints_of(object).join(", ");
            if self.nodes.insert(name.into(), taints.clone()).unwrap_or_default() != taints {
                println!("    {name}  {taints}");
            }
        } else if app_of(object) == "web" {
            let phase = PodPhase::of(object);
            if self.pods.insert(name.into(), phase) != Some(phase) {
                match phase {
                    PodPhase::Starting => {}
                    PodPhase::Ready => println!("            {name} is Ready on {}", node_of(object)),
                    PodPhase::Stopping => println!("            {name} is evicted from {}", node_of(object)),
                }
            }
        }
    }
}
