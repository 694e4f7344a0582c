//! A kubelet in a workload cluster cannot make the controller remove a taint by forging its annotations.

use crate::harness::{cluster_api::*, scope::*, *};

const POLICIES: [&str; 2] = [
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/taintsync-node-annotations",
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/taintsync-node-annotations",
];
const ADMIN: &str = "admin:NoSchedule";

/// As [`start_cluster_pair`], but nobody has installed the policy in the workload cluster.
async fn pair_without_policy() -> Result<(TestCluster, TestCluster)> {
    let (management, workload) = (TestCluster::new().await?, TestCluster::without_crds().await?);
    management
        .apply(&kubeconfig_secret(
            CLUSTER_NAME,
            &workload.proxy.route_kubeconfig(workload.control_plane().kubeconfig()),
        ))
        .await?;
    Ok((management, workload))
}

#[tokio::test]
async fn the_policy_is_created_where_it_is_absent_and_never_updated() -> Result<()> {
    let (management, workload) = pair_without_policy().await?;
    let kubelet = workload.control_plane().kubelet_client("a").await?;
    kubelet.create(&node("a", &[ADMIN])).await?;
    let controller = management.start_controller(&["--workload-clusters"]).await?;
    management.apply_and_wait(&for_workload_cluster(machine("a", &["gpu:NoSchedule"])), "Applied").await?;

    let forge = async || kubelet.patch("/api/v1/nodes/a?dryRun=All", &annotated(MANAGED_TAINTS, ADMIN)).await;
    wait_until_true("the policy is enforced", async || forge().await.is_err()).await?;
    assert_contains(
        &unwrap_api_error(forge().await).message,
        "a kubelet may not set, change or remove the annotations",
    );

    drop(controller);
    let own_edit = json!([{"op": "replace", "path": "/spec/validations/0/message", "value": "ask the platform team"}]);
    let edited = workload.patch(POLICIES[0], &own_edit).await?;
    workload.delete(POLICIES[1]).await?;
    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    wait_until("the binding is recreated", async || workload.get(POLICIES[1]).await).await?;
    wait_until_idle(&management, &workload, for_workload_cluster).await?;
    assert_eq!(workload.get(POLICIES[0]).await?["spec"], edited["spec"]);
    Ok(())
}

#[tokio::test]
async fn without_the_policy_a_managed_taint_that_was_never_seen_declared_is_removed_only_by_absent_taints() -> Result<()>
{
    let (management, workload) = pair_without_policy().await?;
    workload
        .proxy
        .inject_faults(|request| request.path.contains("admissionregistration").then_some(Fault::Status(403)));
    workload.apply_all(["ledger", "both"].map(|name| pooled_node(name, "p", &[]))).await?;
    // The forgery is what an earlier controller really wrote.
    let controller = management.start_controller(&["--workload-clusters"]).await?;
    management.apply_and_wait(&for_workload_cluster(pool("p", &[ADMIN, "gpu:NoSchedule"])), "Applied").await?;
    let genuine = json!({"metadata": {"annotations": workload.get_node("both").await?["metadata"]["annotations"]}});
    management.apply_and_wait(&for_workload_cluster(pool("p", &["gpu:NoSchedule"])), "Applied").await?;
    drop(controller);

    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    for (name, forgery) in [("ledger", annotated(MANAGED_TAINTS, "admin:NoSchedule,gpu:NoSchedule")), ("both", genuine)]
    {
        workload.edit_taints(name, |taints| taints.push(taint(ADMIN))).await?;
        workload.control_plane().kubelet_client(name).await?.patch(&node_path(name), &forgery).await?;
        wait_until_idle(&management, &workload, for_workload_cluster).await?;
        assert_eq!(workload.get_taints(name).await?, ["gpu:NoSchedule", ADMIN], "{name}");
    }

    // A taint that this controller saw declared is removed as usual.
    management.apply(&for_workload_cluster(pool("p", &[]))).await?;
    for name in ["ledger", "both"] {
        workload.wait_for_taints(name, &[ADMIN]).await?;
        management.apply(&for_workload_cluster(exempting_machine(name, "admin"))).await?;
        workload.wait_for_taints(name, &[]).await?;
    }
    Ok(())
}
