//! The placement and capacity rules against the real scheduler, on generated Pods and Nodes.

mod capacity;
mod placement;

use fastrand::Rng;
use serde::de::DeserializeOwned;
use taintsync_core::model::PodView;

use crate::harness::*;

/// Random choices for generated objects.
struct Generator(Rng);

impl Generator {
    fn one_in(&mut self, count: usize) -> bool {
        self.0.usize(..count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    fn generate_list(&mut self, min: usize, max: usize, mut generate: impl FnMut(&mut Self) -> Value) -> Vec<Value> {
        (0..self.0.usize(min..=max)).map(|_| generate(self)).collect()
    }
}

async fn list_views<T: DeserializeOwned>(api: &ApiClient, url: &str) -> Result<Vec<T>> {
    Ok(serde_json::from_value(api.get(url).await?["items"].take())?)
}

/// Runs the scheduler until each Pod is bound or unschedulable. All objects must exist, so that each result is final.
async fn run_scheduler(cluster: &TestCluster) -> Result<()> {
    let _scheduler = cluster.control_plane().start_scheduler()?;
    wait_until("each Pod is bound or unschedulable", async || {
        let pods: Vec<PodView> = list_views(cluster, "/api/v1/pods?fieldSelector=spec.nodeName%3D").await?;
        let pending_count = pods.iter().filter(|pod| pod.unschedulable.is_none()).count();
        ensure!(pending_count == 0, "{pending_count} Pods have no result");
        Ok(())
    })
    .await
}
