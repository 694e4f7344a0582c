//! A Node is frozen, and loses no taint, while its declarations are paused, invalid or unreadable.

use crate::harness::*;

const PAUSED: &str = "cluster.x-k8s.io/paused";
const MACHINES_CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/machines.taintsync.dev";

#[tokio::test]
async fn nothing_is_removed_until_every_kind_is_listed() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule"]), "Applied").await?;
    cluster.apply_and_wait(&pool("p", &["dropped:NoSchedule"]), "Applied").await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "dropped:NoSchedule"]).await?;
    drop(controller);
    cluster.apply(&pool("p", &["added:NoSchedule", "deadly:NoExecute"])).await?;

    let slow = cluster
        .proxy
        .block_requests(|request| request.matches("GET", "/v1beta2/machines") && !request.path.ends_with("sets"));
    cluster.proxy.inject_faults(|request| request.path.ends_with("/machines").then_some(Fault::Status(403)));
    let mut controller = cluster.spawn_controller(&cluster.write_proxied_kubeconfig()?, &[])?;
    slow.wait_for_request().await?;
    drop(slow);
    controller.wait_for_log("cannot watch machines.taintsync.dev").await?;
    // Other valid declarations still add, but a group adds no NoExecute taint.
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "dropped:NoSchedule", "added:NoSchedule"]).await?;
    cluster.wait_for_message(&pool("p", &[]), "ClusterUnreachable", &["machines.taintsync.dev"]).await?;

    cluster.proxy.clear_faults();
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "added:NoSchedule", "deadly:NoExecute"]).await?;
    assert!(history.get_versions("a").await?.iter().skip(1).all(|node| has_taint(node, "gpu:NoSchedule")));
    Ok(())
}

#[tokio::test]
async fn a_paused_or_invalid_declaration_freezes_only_its_own_nodes() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let paused = machine("paused", &["gpu=2:NoSchedule"]).with(annotated(PAUSED, ""));
    // The schema cannot see the label that this key needs.
    let invalid = machine("invalid", &[CONTROL_PLANE]);
    for name in ["paused", "invalid", "free"] {
        cluster.apply_all([machine(name, &["gpu=1:NoSchedule"]), pooled_node(name, "p", &[])]).await?;
    }
    cluster.apply_and_wait(&pool("p", &["old:NoSchedule"]), "Applied").await?;
    cluster.apply_and_wait_for_message(&paused, "Paused", &[PAUSED]).await?;
    cluster.apply_and_wait_for_message(&invalid, "Invalid", &["spec.taints[0].key"]).await?;

    cluster
        .apply_and_wait_for_message(
            &pool("p", &["new:NoSchedule"]),
            "Invalid",
            &["Node invalid is frozen: Machine/invalid"],
        )
        .await?;
    cluster.wait_for_taints("free", &["gpu=1:NoSchedule", "new:NoSchedule"]).await?;
    for name in ["paused", "invalid"] {
        cluster.wait_for_taints(name, &["gpu=1:NoSchedule", "old:NoSchedule", "new:NoSchedule"]).await?;
    }
    cluster.delete(&node_path("paused")).await?;
    cluster.create(&pooled_node("paused", "p", &[STARTUP])).await?;
    cluster.wait_until_idle().await?;
    assert_eq!(cluster.get_taints("paused").await?, [STARTUP], "a frozen Node is not initialized");

    cluster.apply(&paused.with(annotated(PAUSED, Value::Null))).await?;
    cluster.wait_for_taints("paused", &["gpu=2:NoSchedule", "new:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn a_frozen_node_that_joins_with_no_startup_taint_gets_the_other_declarations_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let paused = machine("a", &["once driver:NoSchedule"]).with(annotated(PAUSED, ""));
    cluster.apply_all([paused.clone(), pool("p", &["gpu:NoSchedule", "deadly:NoExecute"])]).await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
    cluster.apply(&paused.with(annotated(PAUSED, Value::Null))).await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "driver:NoSchedule", "deadly:NoExecute"]).await.map(drop)
}

#[tokio::test]
async fn an_undecodable_declaration_freezes_initialized_nodes_and_blocks_nothing_else() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let crd = MACHINES_CRD.replace("machines.", "machinepools.");
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let patch = json!([
        {"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec", "value": open},
        {"op": "add", "path": "/spec/versions/0/selectableFields", "value": []},
    ]);
    cluster.patch(&crd, &patch).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["old:NoSchedule"]), "Applied").await?;

    let garbage = pool("garbage", &[]).with(json!({"spec": {"nodeSelector": 7}}));
    wait_until("the schema is open", async || cluster.apply(&garbage).await).await?;
    cluster.wait_for_message(&garbage, "Invalid", &["spec.nodeSelector"]).await?;
    cluster.apply_and_wait_for_message(&machine("a", &["new:NoSchedule"]), "Invalid", &["MachinePool/garbage"]).await?;
    cluster.wait_for_taints("a", &["old:NoSchedule", "new:NoSchedule"]).await?;
    cluster.apply_all([machine("b", &["gpu:NoSchedule"]), node("b", &[STARTUP])]).await?;
    cluster.wait_for_taints("b", &["gpu:NoSchedule"]).await?;

    cluster.delete(&path_of(&garbage)).await?;
    cluster.wait_for_taints("a", &["new:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn a_crd_that_is_deleted_and_reinstalled_removes_no_taint() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let mut controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    // Without the Machine, the pool's value would win, and would delete Pods that tolerate only the Machine's.
    cluster
        .apply_all([machine("a", &["gpu:NoSchedule", "team=own:NoExecute"]), pool("p", &["team=all:NoExecute"])])
        .await?;
    cluster.create(&pooled_node("a", "p", &[STARTUP])).await?;
    cluster.wait_for_taints("a", &["gpu:NoSchedule", "team=own:NoExecute"]).await?;

    cluster.delete(MACHINES_CRD).await?;
    controller.wait_for_log("its CRD is missing").await?;
    let cluster = cluster.install_crds().await?;
    let says_orphan = |pool: &Value| pool["status"].to_string().contains("keeps the orphan team=own:NoExecute");
    assert_eq!(reason(&cluster.wait_for_object(&path_of(&pool("p", &[])), says_orphan).await?), Some("Conflict"));
    cluster.apply_all([machine("b", &["new:NoSchedule"]), node("b", &[STARTUP])]).await?;
    cluster.wait_for_taints("b", &["new:NoSchedule"]).await?;
    assert_eq!(history.get_initialized_taint_lists("a").await?, ["gpu:NoSchedule team=own:NoExecute"]);
    Ok(())
}

#[tokio::test]
async fn a_lost_permission_stops_removals_but_not_additions() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let rbac = |kind| object("rbac.authorization.k8s.io/v1", kind, "narrow");
    let role = |kinds: &[&str]| {
        let everything =
            |group, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["*"]});
        let rules =
            [everything("", &["*"]), everything("apiextensions.k8s.io", &["*"]), everything("taintsync.dev", kinds)];
        rbac("ClusterRole").with(json!({"rules": rules}))
    };
    let binding =
        json!({"roleRef": {"kind": "ClusterRole", "name": "narrow"}, "subjects": [{"kind": "User", "name": "narrow"}]});
    cluster.apply_all([role(&["*"]), rbac("ClusterRoleBinding").with(binding), node("a", &[])]).await?;
    let mut config = cluster.control_plane().kubeconfig();
    config["users"][0]["user"]["as"] = "narrow".into();
    let as_narrow = ApiClient::new(&config).await?;
    let may_list_sets = async || as_narrow.get("/apis/taintsync.dev/v1beta2/machinesets").await.is_ok();
    wait_until_true("the role is enforced", async || may_list_sets().await).await?;
    let _controller = cluster.spawn_controller(&cluster.control_plane().write_kubeconfig(&config)?, &[])?;
    cluster.apply_and_wait(&machine("a", &["old:NoSchedule"]), "Applied").await?;

    cluster.apply(&role(&["machines", "machines/status", "machinedeployments", "machinepools"])).await?;
    wait_until_true("the permission is gone", async || !may_list_sets().await).await?;
    cluster
        .apply_and_wait_for_message(&machine("a", &["new:NoSchedule"]), "ClusterUnreachable", &["forbidden"])
        .await?;
    cluster.wait_for_taints("a", &["old:NoSchedule", "new:NoSchedule"]).await?;

    cluster.apply(&role(&["*"])).await?;
    cluster.wait_for_taints("a", &["new:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn with_the_gate_off_only_an_unneeded_startup_taint_is_removed() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let managed = node("managed", &["old:NoSchedule", QUEUED]).with(annotated(MANAGED_TAINTS, "old:NoSchedule"));
    cluster.apply_all([managed, node("plain", &[STARTUP]), node("waits", &[STARTUP])]).await?;
    let _controller = cluster.start_controller(&["--feature-gates=MachineTaintPropagation=false"]).await?;
    for name in ["managed", "waits"] {
        let machine = machine(name, &["gpu:NoSchedule"]);
        cluster.apply_and_wait_for_message(&machine, "FeatureDisabled", &["MachineTaintPropagation=true"]).await?;
        assert_eq!(cluster.get(&path_of(&machine)).await?["status"]["nodeRef"]["name"], name);
    }
    cluster.apply_and_wait(&machine("plain", &[]), "Applied").await?;
    assert_eq!(annotation(&cluster.wait_for_taints("plain", &[]).await?, MANAGED_TAINTS), None);
    cluster.wait_for_taints("managed", &["old:NoSchedule"]).await?;
    assert_eq!(cluster.get_taints("waits").await?, [STARTUP]);
    Ok(())
}
