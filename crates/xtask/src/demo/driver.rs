//! The demo step in which a new GPU Node becomes schedulable once its driver is Ready.

use anyhow::{Result, ensure};
use serde_json::json;
use taintsync_testbed::objects::{
    MergePatch, PodState, daemon_set, in_template, is_ready, node_of, node_path, path_of, pod, pool, pooled_node,
    taints_of, tolerating_keys,
};

use super::context::{DemoContext, GPU, print_heading, print_indented};

const GPU_KEY: &str = "example.com/gpu";
const PENDING_KEY: &str = "example.com/driver-pending";

impl DemoContext {
    pub(super) async fn show_driver_lift(&self) -> Result<()> {
        print_heading("6. A new GPU Node opens when its driver is Ready");
        let when = json!({"daemonSetReady": {"namespace": "default", "name": "driver"}});
        // Not `gpu`: that is the name of the README's pool, which users apply to this cluster.
        let pool = pool("training", &[GPU, &format!("once {PENDING_KEY}:NoSchedule")])
            .with(in_template(json!({"spec": {"lift": [{"key": PENDING_KEY, "when": when}]}})));
        print_indented(&serde_saphyr::to_string(&pool)?);
        self.api.apply(&pool).await?;
        let on_the_pool = json!({"spec": {"nodeSelector": {"pool": "training"}}});
        let installing = tolerating_keys(&[GPU_KEY, PENDING_KEY]).with(PodState::Unready.annotation());
        self.api.create(&daemon_set("driver").with(in_template(installing.with(on_the_pool.clone())))).await?;
        let waiting =
            self.api.create(&pod("inference", "ml", "").with(tolerating_keys(&[GPU_KEY])).with(on_the_pool)).await?;

        let kubelet = self.control_plane.kubelet_client("gpu-2").await?;
        kubelet.create(&pooled_node("gpu-2", "training", &["taintsync.dev/uninitialized:NoSchedule"])).await?;
        let driver = self.api.wait_for_pods("driver", 1, |pod| PodState::reported_by(pod).is_some()).await?;
        println!("Node gpu-2 joins with: {}", taints_of(&self.api.get(&node_path("gpu-2")).await?).join(", "));
        ensure!(
            node_of(&self.api.get(&path_of(&waiting)).await?).is_empty(),
            "a Pod was scheduled before the driver was Ready"
        );
        println!("Its driver is still installing, so the Pod inference waits.");
        self.run_taintsync(&["explain", "gpu-2"])?;

        self.api.set_pod_state(&driver[0], PodState::Ready).await?;
        let open = self.api.wait_for_object(&node_path("gpu-2"), |node| taints_of(node) == [GPU]).await?;
        println!("\nThe driver turns Ready, and gpu-2 has: {}", taints_of(&open).join(", "));
        println!("inference is Ready on {}", node_of(&self.api.wait_for_object(&path_of(&waiting), is_ready).await?));
        Ok(())
    }
}
