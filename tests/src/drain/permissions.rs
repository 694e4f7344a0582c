//! A rollout that lacks a permission evicts nothing, and names the permission.

use super::*;

const USER: &str = "limited";
const REQUIRED_RESOURCES: [&str; 9] = [
    "pods",
    "pods/eviction",
    "poddisruptionbudgets",
    "persistentvolumeclaims",
    "persistentvolumes",
    "deployments",
    "replicasets",
    "statefulsets",
    "replicationcontrollers",
];

/// Grants `USER` every permission that the controller needs, except on the resource `missing`.
async fn grant_all_except(cluster: &TestCluster, missing: &str) -> Result<()> {
    let others = ["nodes", "events", "namespaces", "daemonsets"];
    let resources: Vec<_> = REQUIRED_RESOURCES.iter().chain(&others).filter(|resource| **resource != missing).collect();
    let groups = ["taintsync.dev", "apiextensions.k8s.io", "admissionregistration.k8s.io", "events.k8s.io"];
    let rules = json!([
        {"apiGroups": ["", "apps", "policy"], "resources": resources, "verbs": ["*"]},
        {"apiGroups": groups, "resources": ["*"], "verbs": ["*"]},
    ]);
    let rbac = |kind| object("rbac.authorization.k8s.io/v1", kind, USER);
    let binding =
        json!({"roleRef": {"kind": "ClusterRole", "name": USER}, "subjects": [{"kind": "User", "name": USER}]});
    cluster
        .apply_all([rbac("ClusterRole").with(json!({"rules": rules})), rbac("ClusterRoleBinding").with(binding)])
        .await
}

#[tokio::test]
async fn a_missing_permission_blocks_and_is_named_until_it_is_granted() -> Result<()> {
    let shared = SharedCluster::start().await?;
    let mut config = shared.cluster.proxy.route_kubeconfig(shared.cluster.control_plane().kubeconfig());
    config["users"][0]["user"]["as"] = USER.into();
    let kubeconfig = shared.cluster.control_plane().write_kubeconfig(&config)?;
    for missing in REQUIRED_RESOURCES {
        let case = shared.create_test_case().await?;
        grant_all_except(&case, missing).await?;
        case.create_nodes(&["a"], &["spare"]).await?;
        let web = case
            .deploy_workload(
                deployment("web", 1).with(in_template(create_bound_volume(&case, &any_node_affinity()).await?)),
                &["a"],
            )
            .await?;
        case.create_pdb("web", 0).await?;
        let mut controller = case.spawn_controller(&kubeconfig, &[])?;
        controller.wait_for_log("ready").await?;

        case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &[missing]).await?;
        case.assert_running(&web.pods).await?;
        assert!(!case.has_ever_had_taint("a", NO_EXECUTE).await?, "without {missing}");
        grant_all_except(&case, "").await?;
        wait_until_applied(&case, &["a"]).await.with_context(|| format!("with {missing} granted"))?;
    }
    Ok(())
}
