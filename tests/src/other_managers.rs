//! Other writers of taints: Talos, Cluster API, kubelets and another taintsync.

use crate::harness::{cluster_api::CAPI_MANAGED_TAINTS, *};

const TALOS: &str = "talos.dev/owned-taints";

#[tokio::test]
async fn talos_keeps_its_taint_on_a_control_plane_and_taintsync_adopts_it_on_a_worker() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let taint = format!("{CONTROL_PLANE_ROLE}:NoSchedule");
    let record = |key| annotated(TALOS, json!([key]).to_string());
    cluster
        .create(&node("cp", &[&taint]).with(labelled(CONTROL_PLANE_ROLE, "")).with(record(CONTROL_PLANE_ROLE)))
        .await?;
    cluster.create(&node("worker", &["team=old:NoSchedule"]).with(record("team"))).await?;

    let untainted = machine("cp", &[]).with(json!({"spec": {"absentTaints": [{"key": CONTROL_PLANE_ROLE}]}}));
    cluster.apply_and_wait_for_message(&untainted, "OwnedByOther", &["cluster.allowSchedulingOnControlPlanes"]).await?;
    assert_eq!(cluster.get_taints("cp").await?, [taint]);
    cluster.apply_and_wait(&machine("worker", &["team=new:NoSchedule"]), "Applied").await?;
    assert_eq!(cluster.get_taints("worker").await?, ["team=new:NoSchedule"]);

    cluster
        .create(
            &node("new", &[STARTUP]).with(labelled(CONTROL_PLANE_ROLE, "")).with(record("taintsync.dev/uninitialized")),
        )
        .await?;
    cluster.apply_and_wait_for_message(&machine("new", &[]), "OwnedByOther", &["machine.nodeTaints"]).await?;
    Ok(())
}

#[tokio::test]
async fn a_taint_that_cluster_api_takes_over_is_released_and_not_removed() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu=1:NoSchedule"]), "Applied").await?;
    cluster.patch(&node_path("a"), &annotated(CAPI_MANAGED_TAINTS, "gpu:NoSchedule")).await?;
    cluster.wait_for_object(&node_path("a"), |node| annotation(node, MANAGED_TAINTS) == Some("")).await?;
    cluster
        .apply_and_wait_for_message(&machine("a", &["gpu=2:NoSchedule"]), "OwnedByOther", &["Cluster API manages"])
        .await?;
    cluster.apply_and_wait(&machine("a", &[]), "Applied").await?;
    assert_eq!(cluster.get_taints("a").await?, ["gpu=1:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_node_of_another_taintsync_is_unchanged_until_its_owner_annotation_changes() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let theirs = node("a", &["old:NoSchedule"])
        .with(annotated(MANAGED_TAINTS, "old:NoSchedule"))
        .with(annotated(OWNER, "installed"));
    let before = cluster.create(&theirs).await?;
    let message = cluster.apply_and_wait(&machine("a", &["new:NoSchedule"]), "OwnedByOther").await?;
    assert_eq!(cluster.get_node("a").await?, before);

    let command: Vec<_> = message.split_once("run: kubectl ").unwrap().1.split(' ').collect();
    cluster.run_kubectl(&command, "").await?.assert_success();
    assert_eq!(annotation(&cluster.wait_for_taints("a", &["new:NoSchedule"]).await?, OWNER), Some("default"));
    Ok(())
}

#[tokio::test]
async fn two_controllers_that_trust_different_namespaces_do_not_keep_overwriting_a_status() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&node("a", &[])).await?;
    let _installed = cluster.start_controller(&[]).await?;
    let machine = machine("a", &["gpu:NoSchedule"]);
    cluster.apply_and_wait(&machine, "Applied").await?;
    let request_offset = cluster.request_count();
    let _trial = cluster.start_controller(&["--trusted-namespace=kube-system"]).await?;
    wait_until_true("both have written", async || cluster.writes_since(request_offset).len() >= 2).await?;
    cluster.wait_for_reason(&machine, "Applied").await?;
    cluster.wait_until_idle().await?;
    assert_eq!(
        cluster.writes_since(request_offset).len(),
        2,
        "the trial controller writes the status once, and the installed one corrects it"
    );
    assert_eq!(reason(&cluster.get(&path_of(&machine)).await?), Some("Applied"));
    Ok(())
}

#[tokio::test]
async fn a_competing_writer_causes_a_backoff_and_the_reason_contested() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let machine = machine("a", &["gpu:NoSchedule"]);
    cluster.create(&node("a", &[])).await?;
    cluster.apply_and_wait(&machine, "Applied").await?;
    for _ in 0..10 {
        cluster.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
        cluster.edit_taints("a", Vec::clear).await?;
    }
    cluster.wait_for_message(&machine, "Contested", &["Node a"]).await?;
    cluster.wait_for_reason(&machine, "Applied").await?;
    let writes: Vec<_> =
        cluster.proxy.requests().into_iter().filter(|request| request.matches("PATCH", "/nodes/a")).collect();
    let [.., before_last, last] = &writes[..] else { panic!("too few writes") };
    assert!((last.received_at - before_last.received_at).as_secs() >= 4, "the backoff grows");
    Ok(())
}

#[tokio::test]
async fn a_kubelet_cannot_write_the_managed_annotations_but_its_other_updates_pass() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let kubelet = cluster.control_plane().kubelet_client("a").await?;
    let assert_denied = |result| {
        let status = unwrap_api_error(result);
        assert_eq!(status.code, 403);
        assert_contains(&status.message, "a kubelet may not set, change or remove the annotations");
    };
    let forged = node("a", &[]).with(annotated(MANAGED_TAINTS, "admin:NoSchedule"));

    wait_until_true("the policy is enforced", async || kubelet.dry_run_create(&forged).await.is_err()).await?;
    assert_denied(kubelet.create(&forged).await);

    let _controller = cluster.start_controller(&[]).await?;
    kubelet.create(&node("a", &["admin:NoSchedule"])).await?;
    cluster.apply_and_wait(&machine("a", &["gpu:NoSchedule"]), "Applied").await?;
    for path in ["/api/v1/nodes/a", "/api/v1/nodes/a/status"] {
        for (name, value) in [
            (MANAGED_TAINTS, json!("admin:NoSchedule")),
            (MANAGED_TAINTS, Value::Null),
            (OWNER, json!("x")),
            (CAPI_MANAGED_TAINTS, json!("")),
        ] {
            assert_denied(kubelet.patch(path, &annotated(name, value)).await);
        }
        kubelet.patch(path, &annotated("example.com/own", path)).await?;
    }
    assert_contains(
        &unwrap_api_error(kubelet.patch("/api/v1/nodes/a", &json!({"spec": {"taints": []}})).await).message,
        "not allowed to modify taints",
    );
    Ok(())
}
