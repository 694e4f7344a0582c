//! A rollout in a workload cluster, declared on Cluster API's Machines.

use super::*;
use crate::harness::cluster_api::{
    CLUSTER_NAME, capi_cluster, capi_machine, install_capi_crds, kubeconfig_secret, provider_id,
};

#[tokio::test]
async fn a_taint_from_a_machines_annotation_is_paced_and_another_annotation_sets_the_strategy() -> Result<()> {
    let (management, shared) = (TestCluster::new().await?, SharedCluster::start().await?);
    let case = shared.create_test_case().await?;
    install_capi_crds(&management).await?;
    management
        .apply_all([
            capi_cluster(),
            kubeconfig_secret(CLUSTER_NAME, &case.proxy.route_kubeconfig(case.control_plane().kubeconfig())),
        ])
        .await?;
    let node = case.full_name("a");
    let machine_reference =
        annotated("cluster.x-k8s.io/machine", &*node).with(json!({"spec": {"providerID": provider_id(&node)}}));
    case.create(&case.unpooled_node("a", &[]).with(machine_reference)).await?;
    let pod = case.run_bare_pod("bare", "a", json!({})).await?;
    let _controller = management.start_controller(&["--cluster-api=beside"]).await?;

    let machine = capi_machine(&node, &[]).with(annotated("taintsync.dev/taints", NO_EXECUTE));
    management.apply(&machine).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    assert_contains(&management.wait_for_event(&node, "Blocked").await?, "bare");
    assert!(is_ready(&case.get(&path_of(&pod)).await?));
    management.apply(&machine.with(annotated("taintsync.dev/rollout", "BudgetsOnly"))).await?;
    case.wait_for_node_taints("a", &[NO_EXECUTE]).await?;
    assert_eq!(case.count_evictions("bare"), 1);
    Ok(())
}
