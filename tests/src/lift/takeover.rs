//! A controller lifts a taint that it did not set, or that is in another cluster.

use super::*;
use crate::harness::cluster_api::{CLUSTER_NAME, capi_cluster, install_capi_crds, kubeconfig_secret};

#[tokio::test]
async fn a_driver_that_turned_ready_while_the_controller_was_down_counts() -> Result<()> {
    let shared = SharedCluster::start().await?;
    let case = shared.create_test_case().await?;
    let controller = case.start_controller(&[]).await?;
    let pod = join_node(&case).await?;
    drop(controller);
    case.set_pod_state(&pod, PodState::Ready).await?;
    let controller = case.start_controller(&[]).await?;
    case.wait_for_node_taints("a", &[]).await?;

    drop(controller);
    case.set_pod_state(&pod, PodState::Unready).await?;
    let _controller = case.start_controller(&[]).await?;
    case.wait_until_idle().await?;
    assert_eq!(case.get_taints(&case.full_name("a")).await?, [""; 0], "a restart does not restore the taint");
    Ok(())
}

#[tokio::test]
async fn the_driver_is_looked_for_in_the_nodes_own_cluster() -> Result<()> {
    let (management, shared) = (TestCluster::new().await?, SharedCluster::start().await?);
    install_capi_crds(&management).await?;
    let config = shared.cluster.proxy.route_kubeconfig(shared.cluster.control_plane().kubeconfig());
    management.apply_all([capi_cluster(), kubeconfig_secret(CLUSTER_NAME, &config)]).await?;
    for mode in ["--workload-clusters", "--cluster-api=beside"] {
        let (case, _controller) = (shared.create_test_case().await?, management.start_controller(&[mode]).await?);
        case.deploy_daemon_set(driver("installer")).await?;
        let pool = pool_waiting_for(&case, "installer").with(json!({"spec": {"clusterName": CLUSTER_NAME}}));
        management.apply(&pool).await?;
        case.create(&case.pool_node("a", &[STARTUP])).await?;
        case.wait_for_node_taints("a", &[PENDING]).await?;
        let pod = case.wait_for_unready_pods("installer", 1).await?.remove(0);
        case.set_pod_state(&pod, PodState::Ready).await?;
        case.wait_for_node_taints("a", &[]).await.context(mode)?;
    }
    assert!(!management.proxy.requests().iter().any(|request| request.path.contains("/pods")));
    Ok(())
}
