//! `NodeSync::sync` from an embedder's cache, compared with one direct patch.

use std::time::Instant;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use taintsync_api::{Propagation, text};
use taintsync_controllers::NodeSync;
use taintsync_core::Rules;
use taintsync_testbed::objects::node_path;

use super::{
    benchmark_cluster::{BenchmarkCluster, node_name},
    measure::Samples,
};

pub(super) async fn measure_sync(cluster: &BenchmarkCluster<'_>, repeats: usize) -> Result<()> {
    let (nodes, rules) = (NodeSync::new(cluster.api.client.clone()), Rules::default());
    let [mut baseline, mut written, mut in_sync] = <[Samples; 3]>::default();
    for index in 0..repeats * 32 {
        let name = node_name(index % cluster.spec.nodes);
        let started = Instant::now();
        cluster.patch_node(&name, &cluster.unique_pair("bare")).await?;
        baseline.0.push(started.elapsed());

        let taints = text::parse(&format!("{}:NoSchedule", cluster.unique_pair("own")), Propagation::Always)?;
        for (samples, is_changed) in [(&mut written, true), (&mut in_sync, false)] {
            let cached: Node = serde_json::from_value(cluster.api.get(&node_path(&name)).await?)?;
            let started = Instant::now();
            let synced = nodes.sync(&cached, &taints, &rules).await?;
            samples.0.push(started.elapsed());
            ensure!(synced.is_changed == is_changed, "Node {name} was not as expected");
        }
    }
    baseline.print("one direct patch");
    written.print_with_ratio("sync, with a change", &baseline);
    in_sync.print("sync, in sync");
    Ok(())
}
