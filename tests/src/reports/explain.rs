//! `explain` for a Pod, for keys that look alike, and all the reports for `lift`.

use super::*;

#[tokio::test]
async fn for_a_pending_pod_the_nodes_are_grouped_by_untolerated_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let (_controller, _scheduler) = (cluster.start_controller(&[]).await?, cluster.control_plane().start_scheduler()?);
    cluster
        .apply_all((1..=3).map(|index| pooled_node(&format!("gpu-{index}"), "gpu", &["soft:PreferNoSchedule"])))
        .await?;
    cluster.apply_all([pooled_node("web-1", "web", &[]), node("edge", &["theirs:NoSchedule"])]).await?;
    cluster.apply_and_wait(&machine("gpu-3", &["repair:NoSchedule"]), "Applied").await?;
    cluster.apply_and_wait(&pool("gpu", &["gpu:NoSchedule", "example.com/gpu:NoSchedule"]), "Applied").await?;
    let terms =
        json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["web"]}]}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
    let pending =
        pod("trainer", "ml", "").with(json!({"spec": {"tolerations": [{"key": "gpu"}], "affinity": affinity}}));
    cluster.create(&pending).await?;
    cluster
        .wait_for_object(&path_of(&pending), |pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
        .await?;

    let text =
        assert_80_columns(cluster.run_taintsync(&["explain", "--pod=default/trainer"], "").await?.assert_success());
    // The scheduler's message differs between versions.
    let (ours, schedulers) = text.split_once("The scheduler says: ").unwrap();
    insta::assert_snapshot!(ours);
    assert_contains(schedulers, "Taints keep it off 4 of the 4 Nodes that it selects.");
    assert_eq!(cluster.run_taintsync(&["explain"], "").await?.code, 2);
    Ok(())
}

#[tokio::test]
async fn a_key_is_never_confused_with_a_longer_one() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let capi_annotation = annotated(CAPI_MANAGED_TAINTS, "example.com/gpu:NoSchedule");
    cluster.create(&node("a", &["example.com/gpu=theirs:NoSchedule"]).with(capi_annotation)).await?;
    cluster
        .apply_and_wait(&machine("a", &["example.com/gpu:NoSchedule", "once gpu:NoSchedule"]), "OwnedByOther")
        .await?;
    cluster.wait_for_object(&node_path("a"), |node| has_taint(node, "gpu:NoSchedule")).await?;
    cluster.edit_taints("a", |taints| taints.retain(|taint| taint["key"] != "gpu")).await?;

    let missing =
        cluster.run_taintsync(&["explain", "a", "-o=json"], "").await?.assert_success().parse::<Value>()?["missing"]
            .take();
    assert_contains(missing[0]["why"].as_str().unwrap(), "Cluster API manages example.com/gpu:NoSchedule");
    assert_eq!(
        json!([missing[1]["key"], missing[1]["why"]]),
        json!(["gpu", "it is a one-time taint, and has been lifted"])
    );
    Ok(())
}

#[tokio::test]
async fn each_report_names_what_a_lift_waits_for() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let lifted = |when: Value| {
        pool("p", &["once driver:NoSchedule"])
            .with(in_template(json!({"spec": {"lift": [{"key": "driver", "when": when}]}})))
    };
    let by = |name| lifted(json!({"daemonSetReady": {"namespace": "default", "name": name}}));
    cluster.create(&daemon_set("driver")).await?;
    for (name, fault) in [
        ("drivr", "DaemonSet default/drivr, which does not exist"),
        ("driver", "DaemonSet default/driver, which does not tolerate driver:NoSchedule"),
    ] {
        // The first time, no Node has the taint yet.
        let planned = join_lines(&run_plan(&cluster, &[], &[by(name)]).await?.assert_success());
        assert_contains(
            &planned,
            &format!("Lifts: MachinePool/p lifts driver once the Pod of DaemonSet default/{name} is Ready"),
        );
        assert_contains(&planned, &format!("It needs {fault}"));
        cluster.apply_and_wait(&by(name), "Applied").await?;
        cluster.apply(&pooled_node("a", "p", &[]).with(json!({"spec": null}))).await?;
        cluster.wait_for_taints("a", &["driver:NoSchedule"]).await?;

        let wait = format!("Node a keeps driver:NoSchedule: it waits for {fault}");
        assert_contains(&run_report(&cluster, &["status", "--watch"]).await?, &format!("Waiting to be lifted: {wait}"));
        let explained = run_report(&cluster, &["explain", "a"]).await?;
        assert_contains(&explained, "driver:NoSchedule nobody; MachinePool/p lifts it");
        assert_contains(&explained, &wait);
    }
    let due = run_plan(&cluster, &[], &[lifted(json!({"nodeCondition": "Ready"}))]).await?;
    assert_contains(&due.stdout, "1 Node: a\n- driver:NoSchedule  [MachinePool/p]");
    Ok(())
}
