//! MachineDeployment, MachineSet and MachinePool.

use crate::harness::{
    cluster_api::{owned_by, revision},
    *,
};

/// A MachineSet of the deployment `workers`, as the server returned it.
async fn add_set(cluster: &TestCluster, name: &str, number: &str) -> Result<Value> {
    cluster.apply(&group("MachineSet", name, &[]).with(labelled("pool", "workers")).with(revision(number))).await
}

async fn add_member(cluster: &TestCluster, set: &Value, name: &str) -> Result<()> {
    cluster.apply_all([machine(name, &[]).with(owned_by(set)), node(name, &[STARTUP])]).await
}

#[tokio::test]
async fn a_template_change_and_its_revert_propagate_to_old_and_new_sets_in_place() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    for name in ["old", "new"] {
        add_member(&cluster, &add_set(&cluster, name, "garbled").await?, name).await?;
    }
    cluster.apply_all([machine("loose", &[]).with(labelled("pool", "workers")), node("loose", &[])]).await?;
    for taints in [["a=1:NoSchedule"], ["b:NoExecute"], ["a=1:NoSchedule"]] {
        let deployment = group("MachineDeployment", "workers", &taints);
        cluster.apply(&deployment).await?;
        cluster
            .run_kubectl(&["wait", "--for=condition=TaintsApplied", "machinedeployments.taintsync.dev/workers"], "")
            .await?
            .assert_success();
        let status = cluster.get(&path_of(&deployment)).await?["status"].take();
        assert_eq!((&status["nodes"], &status["upToDateNodes"]), (&json!(3), &json!(3)));
        for name in ["old", "new", "loose"] {
            assert_eq!(cluster.get_taints(name).await?, taints, "{name}");
        }
    }
    let from_group = json!([{"key": "a", "value": "1", "effect": "NoSchedule", "propagation": "Always", "from": "MachineDeployment/workers"}]);
    let member = cluster
        .wait_for_object(&path_of(&machine("old", &[])), |machine| machine["status"]["taints"] == from_group)
        .await?;
    assert_eq!(member["metadata"]["generation"], 1, "we never write a spec");
    Ok(())
}

#[tokio::test]
async fn an_owned_machine_is_selected_only_through_its_owner() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let owner = cluster.apply(&group("MachineSet", "owner", &["owned:NoSchedule"])).await?;
    cluster
        .apply_all(["MachineSet", "MachineDeployment"].map(|kind| group(kind, "selects", &["selected:NoSchedule"])))
        .await?;
    cluster.create(&node("a", &[])).await?;
    cluster
        .apply_and_wait(&machine("a", &[]).with(owned_by(&owner)).with(labelled("pool", "selects")), "Applied")
        .await?;
    assert_eq!(cluster.get_taints("a").await?, ["owned:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_node_that_leaves_a_pool_loses_only_the_pools_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    let names = ["live", "offline", "deselected"];
    cluster.apply_all(names.map(|name| pooled_node(name, "p", &["theirs:NoSchedule"]))).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    cluster.patch(&node_path("live"), &labelled("pool", "other")).await?;
    cluster.wait_for_taints("live", &["theirs:NoSchedule"]).await?;
    drop(controller);
    cluster.patch(&node_path("offline"), &labelled("pool", Value::Null)).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_for_taints("offline", &["theirs:NoSchedule"]).await?;

    // The pool is not `Applied` until the Nodes that it no longer selects are updated.
    let write = cluster.proxy.block_requests(|request| request.matches("PATCH", "/nodes/deselected"));
    let narrowed =
        pool("p", &["gpu:NoSchedule"]).with(json!({"spec": {"nodeSelector": {"matchLabels": {"pool": "none"}}}}));
    cluster.apply_and_wait(&narrowed, "RollingOut").await?;
    drop(write);
    cluster.wait_for_reason(&narrowed, "Applied").await?;
    assert_eq!(cluster.get_taints("deselected").await?, ["theirs:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_pool_can_list_provider_ids_or_use_expressions() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_all([cluster_api::capi_node("listed", &[]), pooled_node("labelled", "any", &[])]).await?;
    let pool_with_target = |name, spec| {
        pool(name, &[&format!("{name}:NoSchedule")])
            .with(json!({"spec": {"nodeSelector": null}}))
            .with(json!({"spec": spec}))
    };
    cluster
        .apply_and_wait(
            &pool_with_target("listed", json!({"providerIDList": ["metal://listed", "metal://absent"]})),
            "Applied",
        )
        .await?;
    cluster
        .apply_and_wait(
            &pool_with_target(
                "labelled",
                json!({"nodeSelector": {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}}),
            ),
            "Applied",
        )
        .await?;
    for name in ["listed", "labelled"] {
        assert_eq!(cluster.get_taints(name).await?, [format!("{name}:NoSchedule")]);
    }
    Ok(())
}

#[tokio::test]
async fn the_more_specific_or_older_of_two_conflicting_declarations_wins_permanently() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    let conflicting_pool =
        |name: &str, taint| pool("p", &[taint, "same:NoSchedule"]).with(json!({"metadata": {"name": name}}));
    let (older, newer) =
        (conflicting_pool("older", "team=1:NoSchedule"), conflicting_pool("newer", "team=2:NoSchedule"));
    cluster.create(&pooled_node("a", "p", &[])).await?;
    cluster.apply_and_wait(&older, "Applied").await?;
    // `creationTimestamp` has a resolution of one second, and a tie is broken by name, with the opposite result.
    let created_at = cluster.get(&path_of(&older)).await?["metadata"]["creationTimestamp"].take();
    let now = || {
        json!(taintsync_core::support::time::to_kubernetes(chrono::Utc::now() - chrono::TimeDelta::milliseconds(50)))
    };
    wait_until_true("a second has passed", async || now().as_str() > created_at.as_str()).await?;
    cluster
        .apply_and_wait_for_message(&newer, "Conflict", &["MachinePool/older disagrees about team:NoSchedule"])
        .await?;

    cluster.wait_until_idle().await?;

    drop(controller);
    let request_offset = cluster.request_count();
    let _controller = cluster.start_controller(&[]).await?;
    cluster.assert_no_writes_since(request_offset).await?;
    cluster.apply_and_wait(&machine("a", &["team=3:NoSchedule"]), "Applied").await?;
    cluster.wait_for_message(&older, "Conflict", &["Machine/a"]).await?;
    assert_eq!(
        history.get_taint_lists("a").await?,
        ["", "team=1:NoSchedule same:NoSchedule", "team=3:NoSchedule same:NoSchedule"]
    );
    Ok(())
}

#[tokio::test]
async fn a_rolling_replacement_marks_old_nodes_and_ends_with_the_templates_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let deployment = |number, taints| group("MachineDeployment", "workers", taints).with(revision(number));
    cluster.apply(&deployment("1", &["team=a:NoSchedule"])).await?;
    let old = add_set(&cluster, "v1", "1").await?;
    for name in ["old-1", "old-2"] {
        add_member(&cluster, &old, name).await?;
        cluster.wait_for_taints(name, &["team=a:NoSchedule"]).await?;
    }

    let new = add_set(&cluster, "v2", "2").await?;
    cluster.apply_and_wait(&deployment("2", &["team=b:NoSchedule", "once driver:NoSchedule"]), "Applied").await?;
    cluster.wait_for_taints("old-1", &["team=b:NoSchedule", OUTDATED]).await?;
    add_member(&cluster, &new, "new-1").await?;
    cluster.wait_for_taints("new-1", &["team=b:NoSchedule", "driver:NoSchedule"]).await?;
    cluster.delete(&node_path("old-1")).await?;
    cluster.delete(&path_of(&machine("old-1", &[]))).await?;

    cluster.apply_and_wait(&deployment("2", &["team=c:NoSchedule", "once driver:NoSchedule"]), "Applied").await?;
    add_member(&cluster, &new, "new-2").await?;
    for name in ["new-1", "new-2"] {
        cluster.wait_for_taints(name, &["team=c:NoSchedule", "driver:NoSchedule"]).await?;
    }
    assert_eq!(cluster.get_taints("old-2").await?, ["team=c:NoSchedule", OUTDATED]);

    // Rolled back: the old set is current again.
    add_set(&cluster, "v1", "3").await?;
    cluster.apply(&deployment("3", &["team=c:NoSchedule"])).await?;
    cluster.wait_for_taints("old-2", &["team=c:NoSchedule"]).await?;
    cluster.wait_for_taints("new-1", &["team=c:NoSchedule", "driver:NoSchedule", OUTDATED]).await.map(drop)
}

#[tokio::test]
async fn a_single_control_plane_node_becomes_schedulable_once_its_taint_is_declared_absent() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (_controller, _scheduler) = (cluster.start_controller(&[]).await?, cluster.control_plane().start_scheduler()?);
    let (taint_text, app) = (format!("{CONTROL_PLANE_ROLE}:NoSchedule"), pod("app", "app", ""));
    cluster.apply_all([node("solo", &[&taint_text]).with(labelled(CONTROL_PLANE_ROLE, "")), app.clone()]).await?;
    cluster.wait_for_object(&path_of(&app), |pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable").await?;
    cluster.apply(&machine("solo", &[]).with(json!({"spec": {"absentTaints": [{"key": CONTROL_PLANE_ROLE}]}}))).await?;
    cluster.wait_for_object(&path_of(&app), |pod| pod["spec"]["nodeName"] == "solo").await?;
    cluster.edit_taints("solo", |taints| taints.push(taint(&taint_text))).await?;
    cluster.wait_for_taints("solo", &[]).await.map(drop)
}
