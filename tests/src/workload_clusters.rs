//! One management cluster, with the Nodes in workload clusters.

use crate::harness::{
    cluster_api::{capi_node, kubeconfig_secret},
    *,
};

fn in_cluster(cluster: &str, taints: &[&str]) -> Value {
    machine(cluster, taints)
        .with(json!({"spec": {"clusterName": cluster, "nodeName": null, "providerID": "metal://twin"}}))
}

fn secret_for(name: &str, workload: &TestCluster) -> Value {
    kubeconfig_secret(name, &workload.proxy.route_kubeconfig(workload.control_plane().kubeconfig()))
}

#[tokio::test]
async fn equal_nodes_get_their_own_clusters_taints_and_an_unreachable_cluster_delays_no_other() -> Result<()> {
    let (management, east, west) = (TestCluster::new().await?, TestCluster::new().await?, TestCluster::new().await?);
    for cluster in [&management, &east, &west] {
        cluster.create(&capi_node("twin", &[])).await?;
    }
    management.apply_all([secret_for("east", &east), secret_for("west", &west)]).await?;
    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    for (name, cluster) in [("east", &east), ("west", &west)] {
        let taint = format!("{name}:NoSchedule");
        management.apply_and_wait(&in_cluster(name, &[&taint]), "Applied").await?;
        assert_eq!(
            annotation(&cluster.wait_for_taints("twin", &[&taint]).await?, OWNER),
            Some(&*format!("default/{name}"))
        );
    }
    assert_eq!(management.get_taints("twin").await?, [""; 0]);

    let hang = east.proxy.block_requests(|_| true);
    management.apply(&in_cluster("east", &["hung:NoSchedule"])).await?;
    hang.wait_for_request().await?;
    management.apply_and_wait(&in_cluster("west", &["first:NoSchedule"]), "Applied").await?;
    east.proxy.inject_faults(|_| Some(Fault::DropRequest));
    east.proxy.disconnect_watches();
    drop(hang);
    let is_reported =
        |machine: &Value| condition(machine).to_string().contains("cannot watch the Nodes of cluster default/east");
    assert_eq!(
        reason(&management.wait_for_object(&path_of(&in_cluster("east", &[])), is_reported).await?),
        Some("ClusterUnreachable")
    );
    management.apply_and_wait(&in_cluster("west", &["second:NoSchedule"]), "Applied").await?;
    assert_eq!(west.get_taints("twin").await?, ["second:NoSchedule"]);

    east.proxy.clear_faults();
    east.wait_for_taints("twin", &["hung:NoSchedule"]).await?;
    management.wait_for_reason(&in_cluster("east", &[]), "Applied").await.map(drop)
}

#[tokio::test]
async fn a_kubeconfig_that_would_run_a_command_or_read_a_file_is_rejected_until_it_is_rotated() -> Result<()> {
    const CREDENTIAL: &str = "s3cr3t-credential";
    let (management, workload) = (TestCluster::new().await?, TestCluster::new().await?);
    workload.create(&capi_node("twin", &[])).await?;
    let controller = management.start_controller(&["--workload-clusters"]).await?;
    let machine = in_cluster("prod", &["gpu:NoSchedule"]);
    management
        .apply_and_wait_for_message(&machine, "ClusterUnreachable", &["there is no Secret prod-kubeconfig"])
        .await?;

    let directory = &management.control_plane().directory;
    let (good, marker) =
        (workload.proxy.route_kubeconfig(workload.control_plane().kubeconfig()), directory.unique_path("ran"));
    // Reading this file would give a working token, so a request to the workload cluster would show it.
    let file = directory.write("token", good["users"][0]["user"]["token"].as_str().unwrap())?;
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/usr/bin/touch", "args": [marker, CREDENTIAL]});
    let as_user = |user: Value| good.clone().with(json!({"users": [{"name": "admin", "user": user}]}));
    let mut authority = good.clone();
    authority["clusters"][0]["cluster"]["certificate-authority"] = json!(file);
    let expect = async |kubeconfig: Value, text: &str| {
        management.apply(&kubeconfig_secret("prod", &kubeconfig)).await?;
        let says_it = |machine: &Value| condition(machine)["message"].as_str().unwrap().contains(text);
        management
            .wait_for_object(&path_of(&machine), says_it)
            .await
            .map(|machine| assert!(!machine.to_string().contains(CREDENTIAL)))
    };
    expect(as_user(json!({"exec": exec})), "`exec` would run").await?;
    expect(
        as_user(
            json!({"auth-provider": {"name": "gcp", "config": {"cmd-path": "/usr/bin/touch", "cmd-args": marker}}}),
        ),
        "`auth-provider`",
    )
    .await?;
    for field in ["tokenFile", "client-certificate", "client-key"] {
        expect(as_user(json!({field: file})), &format!("`{field}`")).await?;
    }
    expect(authority, "`certificate-authority`").await?;
    expect(json!({"users": CREDENTIAL}), "needs a kubeconfig").await?;
    assert_eq!((marker.exists(), workload.request_count()), (false, 0));
    expect(as_user(json!({"token": CREDENTIAL})), "Unauthorized").await?;

    management.apply(&kubeconfig_secret("prod", &good)).await?;
    management.wait_for_reason(&machine, "Applied").await?;
    let events = management.get("/api/v1/events").await?.to_string();
    assert!(events.contains("ClusterUnreachable") && !(events + &controller.log()).contains(CREDENTIAL));
    Ok(())
}

#[tokio::test]
async fn a_cluster_with_no_declarations_is_cleaned_up_once_and_disconnected() -> Result<()> {
    let (management, workload) = (TestCluster::new().await?, TestCluster::new().await?);
    let left_over = node("a", &["old:NoSchedule"])
        .with(annotated(MANAGED_TAINTS, "old:NoSchedule"))
        .with(annotated(OWNER, "default/prod"));
    workload.apply_all([left_over, capi_node("twin", &[])]).await?;
    management.apply(&secret_for("prod", &workload)).await?;
    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    workload.wait_for_taints("a", &[]).await?;
    workload.wait_for_event("a", "TaintsChanged").await?;
    wait_until_true("the watch is closed", async || workload.proxy.open_watch_count() == 0).await?;
    management.apply_and_wait(&in_cluster("prod", &["gpu:NoSchedule"]), "Applied").await?;
    assert_eq!(workload.get_taints("twin").await?, ["gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_cluster_name_without_the_flag_is_stalled_and_names_the_flag() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let declaration = in_cluster("east", &["gpu:NoSchedule"]);
    cluster.apply_and_wait_for_message(&declaration, "ClusterUnreachable", &["--workload-clusters"]).await?;
    let stored = cluster.get(&path_of(&declaration)).await?;
    let is_true = |condition_type: &str| {
        let mut conditions = stored["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition["type"] == condition_type && condition["status"] == "True")
    };
    assert_eq!((is_true("Stalled"), is_true("Reconciling")), (true, false), "{stored}");
    Ok(())
}
