use anyhow::{Context, Result};
use serde_json::Value;
pub(crate) use taintsync_testbed::cluster_api::*;

use super::test_cluster::TestCluster;

/// Returns a management cluster with the Cluster `prod`, and that workload cluster.
pub(crate) async fn start_cluster_pair() -> Result<(TestCluster, TestCluster)> {
    let (management, workload) = (TestCluster::new().await?, TestCluster::new().await?);
    install_capi_crds(&management).await?;
    management
        .apply_all([
            capi_cluster(),
            kubeconfig_secret(CLUSTER_NAME, &workload.proxy.route_kubeconfig(workload.control_plane().kubeconfig())),
        ])
        .await?;
    Ok((management, workload))
}

/// Reads Cluster API's recorded results from a JSON Lines file in `TAINTSYNC_REFERENCE`.
pub(crate) fn read_reference_cases(file: &str) -> Result<Vec<Value>> {
    let text = std::fs::read_to_string(reference_directory().context("set TAINTSYNC_REFERENCE")?.join(file))?;
    Ok(text.lines().map(str::parse).collect::<Result<_, _>>()?)
}
