//! A taint whose declaration was deleted with its namespace or CRD stays until it is declared or removed explicitly.

use taintsync_api::names::{DECLARED_BY, cluster_api::PAUSED};

use crate::harness::{cluster_api::*, scope::*, *};

const GPU: &str = "gpu:NoSchedule";

async fn wait_until_controller_idle(cluster: &TestCluster) -> Result<()> {
    wait_until_idle(cluster, cluster, in_fleet_namespace).await
}

/// Applies `declarations` in the namespace `fleet`, and then recreates the namespace, empty and with a new UID.
async fn create_orphans(cluster: &TestCluster, declarations: &[Value], flags: &[&str]) -> Result<Process> {
    cluster.create_fleet_namespace().await?;
    cluster.apply_all(declarations.iter().cloned().map(in_fleet_namespace)).await?;
    let controller = cluster.start_controller(&[TRUST_FLEET_NAMESPACE]).await?;
    for declaration in declarations {
        cluster.wait_for_reason(&in_fleet_namespace(declaration.clone()), "Applied").await?;
    }
    drop(controller);
    cluster.delete_fleet_namespace().await?;
    cluster.create_fleet_namespace().await?;
    let controller = cluster.start_controller(&[&[TRUST_FLEET_NAMESPACE], flags].concat()).await?;
    wait_until_controller_idle(cluster).await?;
    Ok(controller)
}

async fn wait_for_orphan_count(metrics: &DiagnosticsClient, nodes: usize) -> Result<()> {
    metrics.wait_for_metric("nodes_with_orphaned_taints", nodes).await
}

#[tokio::test]
async fn no_taint_is_removed_while_declarations_are_recreated_after_a_reinstall() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let declarations = [
        group("MachineDeployment", "workers", &["deployment:NoSchedule"]),
        pool("p", &["pool:NoSchedule"]),
        machine("a", &[GPU]).with(labelled("pool", "workers")),
    ];
    let (history, metrics) = (History::record(&cluster, NODES).await?, DiagnosticsClient::new()?);
    let _controller = create_orphans(&cluster, &declarations, &[&metrics.metrics_flag()]).await?;
    let all = [GPU, "deployment:NoSchedule", "pool:NoSchedule"];
    assert_eq!(cluster.get_taints("a").await?, all);

    // The MachineDeployment is recreated before its Machine, so it temporarily does not select the Node.
    for declaration in declarations {
        wait_for_orphan_count(&metrics, 1).await?;
        cluster.apply_and_wait(&in_fleet_namespace(declaration), "Applied").await?;
        wait_until_controller_idle(&cluster).await?;
    }
    wait_for_orphan_count(&metrics, 0).await?;
    assert_eq!(history.get_taint_lists("a").await?, ["", &all.join(" ")]);
    Ok(())
}

#[tokio::test]
async fn a_namespace_that_is_deleted_at_runtime_leaves_orphans_that_survive_restarts() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create_fleet_namespace().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let mut controller = cluster.start_controller(&[TRUST_FLEET_NAMESPACE]).await?;
    cluster.apply_and_wait(&in_fleet_namespace(pool("p", &[GPU])), "Applied").await?;
    cluster.delete_fleet_namespace().await?;
    cluster.create_fleet_namespace().await?;

    for _ in 0..3 {
        // This also shows that a newer declaration can remove its own taints from the same Node.
        cluster.apply_and_wait(&in_fleet_namespace(machine("a", &["new:NoSchedule"])), "Applied").await?;
        cluster.delete(&path_of(&in_fleet_namespace(machine("a", &[])))).await?;
        cluster.wait_for_taints("a", &[GPU]).await?;
        wait_until_controller_idle(&cluster).await?;
        assert_eq!(annotation(&cluster.wait_for_taints("a", &[GPU]).await?, MANAGED_TAINTS), Some(GPU));
        controller.kill();
        controller = cluster.start_controller(&[TRUST_FLEET_NAMESPACE]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_reinstalled_crd_orphans_every_taint_that_was_propagated_through_its_kind() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    cluster.apply_all([node("a", &[]), pooled_node("pooled", "p", &[])]).await?;
    let member = machine("a", &[GPU]).with(labelled("pool", "workers"));
    cluster
        .apply_all([group("MachineDeployment", "workers", &["team:NoSchedule"]), member.clone(), pool("p", &[GPU])])
        .await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.wait_for_reason(&member, "Applied").await?;
    cluster.wait_for_reason(&pool("p", &[]), "Applied").await?;
    let history = History::record(&cluster, NODES).await?;

    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/machines.taintsync.dev";
    cluster.delete(crd).await?;
    wait_until_true("the CRD is gone", async || cluster.get(crd).await.is_err()).await?;
    drop(controller);
    let cluster = cluster.install_crds().await?;
    let _controller = cluster.start_controller(&[]).await?;
    // The pool's CRD is unchanged, so its taint is not an orphan.
    cluster.delete(&path_of(&pool("p", &[]))).await?;
    cluster.wait_for_taints("pooled", &[]).await?;
    cluster.wait_until_idle().await?;
    cluster.apply_and_wait(&member, "Applied").await?;
    assert_eq!(history.get_taint_lists("a").await?, ["gpu:NoSchedule team:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_machine_set_that_is_added_while_the_node_is_frozen_is_recorded_in_its_provenance() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let (member, paused_pool) = (machine("a", &[]).with(labelled("pool", "workers")), pool("p", &[]));
    cluster.apply_all([pooled_node("a", "p", &[]), member, group("MachineDeployment", "workers", &[GPU])]).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.wait_for_taints("a", &[GPU]).await?;
    cluster.apply_and_wait(&paused_pool.clone().with(annotated(PAUSED, "")), "Paused").await?;
    cluster.apply(&group("MachineSet", "set", &[]).with(labelled("pool", "workers"))).await?;
    cluster.apply(&machine("a", &[]).with(labelled("pool", "set"))).await?;
    cluster
        .wait_for_object(&node_path("a"), |node| {
            annotation(node, DECLARED_BY).is_some_and(|by| by.contains("MachineSet/"))
        })
        .await?;
    drop(controller);

    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/machinesets.taintsync.dev";
    cluster.delete(crd).await?;
    wait_until_true("the CRD is gone", async || cluster.get(crd).await.is_err()).await?;
    let cluster = cluster.install_crds().await?;
    cluster.delete(&path_of(&paused_pool)).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_until_idle().await?;
    assert_eq!(cluster.get_taints("a").await?, [GPU]);
    Ok(())
}

#[tokio::test]
async fn taints_stay_when_another_management_cluster_takes_over_before_it_has_the_declarations() -> Result<()> {
    let ((old, workload), new) = (start_cluster_pair().await?, TestCluster::new().await?);
    workload.create(&pooled_node("a", "p", &[])).await?;
    let controller = old.start_controller(&["--workload-clusters"]).await?;
    old.apply_and_wait(&for_workload_cluster(pool("p", &[GPU, "dropped:NoSchedule"])), "Applied").await?;
    drop(controller);

    new.apply(&kubeconfig_secret(CLUSTER_NAME, &workload.control_plane().kubeconfig())).await?;
    let _controller = new.start_controller(&["--workload-clusters"]).await?;
    wait_until_idle(&new, &workload, for_workload_cluster).await?;
    assert_eq!(workload.get_taints("a").await?, [GPU, "dropped:NoSchedule"]);
    new.apply(&for_workload_cluster(pool("p", &[GPU]))).await?;
    workload.wait_for_taints("a", &[GPU]).await.map(drop)
}

#[tokio::test]
async fn a_redeclared_orphan_is_removed_with_its_new_declaration() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let _controller = create_orphans(&cluster, &[pool("p", &[GPU])], &[]).await?;
    assert_eq!(cluster.get_taints("a").await?, [GPU]);
    let successor = in_fleet_namespace(machine("a", &[GPU]));
    cluster.apply_and_wait(&successor, "Applied").await?;
    cluster.delete(&path_of(&successor)).await?;
    cluster.wait_for_taints("a", &[]).await.map(drop)
}

#[tokio::test]
async fn an_orphan_is_removed_once_all_its_declarations_are_recreated_without_it() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let _controller = create_orphans(&cluster, &[pool("p", &[GPU]), machine("a", &[GPU])], &[]).await?;
    let selecting = |label: &str| json!({"spec": {"nodeSelector": {"matchLabels": {"pool": label}}}});
    for (declaration, why) in [
        (pool("other", &[]).with(selecting("p")), "a pool of another name says nothing of it"),
        (group("MachineSet", "p", &[]), "nor does another kind of the same name"),
        (machine("a", &[]), "the pool has declared it too"),
        (pool("p", &[GPU]).with(selecting("elsewhere")), "the pool still lists it"),
    ] {
        cluster.apply_and_wait(&in_fleet_namespace(declaration), "Applied").await?;
        wait_until_controller_idle(&cluster).await?;
        assert_eq!(cluster.get_taints("a").await?, [GPU], "{why}");
    }
    cluster.apply(&in_fleet_namespace(pool("p", &["gpu:PreferNoSchedule"]).with(selecting("elsewhere")))).await?;
    assert_eq!(annotation(&cluster.wait_for_taints("a", &[]).await?, MANAGED_TAINTS), Some(""));
    Ok(())
}

#[tokio::test]
async fn an_orphan_is_removed_permanently_by_kubectl_or_by_absent_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply_all(["by-hand", "absent"].map(|name| pooled_node(name, "p", &[]))).await?;
    let metrics = DiagnosticsClient::new()?;
    let _controller = create_orphans(&cluster, &[pool("p", &[GPU])], &[&metrics.metrics_flag()]).await?;
    assert_eq!([cluster.get_taints("by-hand").await?, cluster.get_taints("absent").await?], [[GPU], [GPU]]);
    wait_for_orphan_count(&metrics, 2).await?;

    cluster.run_kubectl(&["taint", "node", "by-hand", "gpu-"], "").await?.assert_success();
    wait_for_orphan_count(&metrics, 1).await?;
    let exemption = in_fleet_namespace(exempting_machine("absent", "gpu"));
    cluster.apply_and_wait(&exemption, "Applied").await?;
    cluster.delete(&path_of(&exemption)).await?;
    wait_until_controller_idle(&cluster).await?;
    for name in ["by-hand", "absent"] {
        let node =
            cluster.wait_for_object(&node_path(name), |node| annotation(node, MANAGED_TAINTS) == Some("")).await?;
        assert_eq!(taints_of(&node), [""; 0], "{name}");
    }
    wait_for_orphan_count(&metrics, 0).await
}

#[tokio::test]
async fn an_overridden_absent_taint_that_is_recreated_first_removes_nothing() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let winner = in_fleet_namespace(machine("a", &[GPU]));
    let loser =
        in_fleet_namespace(pool("p", &[]).with(in_template(json!({"spec": {"absentTaints": [{"key": "gpu"}]}}))));
    let _controller = create_orphans(&cluster, std::slice::from_ref(&winner), &[]).await?;
    cluster.apply_and_wait(&winner, "Applied").await?;
    cluster.apply_and_wait(&loser, "Conflict").await?;
    cluster
        .wait_for_object(&node_path("a"), |node| {
            annotation(node, DECLARED_BY).is_some_and(|by| by.contains("winners="))
        })
        .await?;
    let history = History::record(&cluster, NODES).await?;

    cluster.delete_fleet_namespace().await?;
    cluster.create_fleet_namespace().await?;
    cluster
        .apply_and_wait_for_message(&loser, "Conflict", &["keeps the orphan gpu:NoSchedule: Machine/a was deleted"])
        .await?;
    wait_until_controller_idle(&cluster).await?;
    cluster.apply_and_wait(&winner, "Applied").await?;
    assert_eq!(history.get_taint_lists("a").await?, [GPU]);

    // Deleting the declaration explicitly removes the taint.
    cluster.delete(&path_of(&winner)).await?;
    cluster.wait_for_taints("a", &[]).await?;
    cluster.wait_for_reason(&loser, "Applied").await.map(drop)
}

#[tokio::test]
async fn status_and_explain_show_an_orphan() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("left-behind", "p", &[])).await?;
    let _controller = create_orphans(&cluster, &[pool("p", &[GPU])], &[]).await?;
    assert_eq!(cluster.get_taints("left-behind").await?, [GPU]);
    for command in [&["status", TRUST_FLEET_NAMESPACE][..], &["explain", "left-behind", TRUST_FLEET_NAMESPACE]] {
        let output = cluster.run_taintsync(command, "").await?;
        let text = (output.stdout + &output.stderr).to_lowercase();
        assert_contains(&text, "orphan");
        assert_contains(&text, "left-behind");
    }
    Ok(())
}
