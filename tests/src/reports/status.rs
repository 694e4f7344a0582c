//! `status` succeeds only when the Nodes are in sync with the declarations.

use super::*;

const NO_EXECUTE: &str = "deadly:NoExecute";

#[tokio::test]
async fn a_node_that_was_just_labelled_into_a_pool_is_waited_for_by_watching() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _workloads = cluster.start_workload_controllers(PodDelays::from_millis(50, 50)).await?;
    cluster.apply_all([node("a", &[]), deployment("web", 2)]).await?;
    cluster.wait_for_ready_pods("web", 2).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &[NO_EXECUTE]), "Applied").await?;
    drop(controller);
    cluster.patch(&node_path("a"), &labelled("pool", "p")).await?;

    let (request_offset, mut watch) = (cluster.request_count(), start_status_watch(&cluster, &["machinepool/p"])?);
    watch.wait_for_log("0/1 MachinePool/p: Node a does not have deadly:NoExecute yet").await?;
    assert_contains(&join_lines(&watch.log()), "the controller lags, and still reports Applied");
    // The controller bypasses the proxy, so the proxy records only the command's requests.
    let _controller = cluster
        .spawn_controller(&cluster.control_plane().write_kubeconfig(&cluster.control_plane().kubeconfig())?, &[])?;
    watch.wait_for_log("Node a cannot take").await?;
    assert_eq!(
        (
            cluster.requests_since(request_offset, "GET", NODES).len(),
            cluster.requests_since(request_offset, "GET", "/v1beta2/machinepools").len()
        ),
        (1, 1)
    );

    cluster.create(&node("b", &[])).await?;
    assert!(watch.wait_for_exit().await?.success(), "{}", watch.log());
    assert_eq!(cluster.get_taints("a").await?, [NO_EXECUTE]);
    assert!(cluster.list(PODS).await?.iter().all(|pod| node_of(pod) == "b" && is_ready(pod)));
    Ok(())
}

#[tokio::test]
async fn a_missing_taint_and_a_controller_that_is_down_are_both_reported() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let flags = [
        "--leader-elect",
        "--leader-elect-lease-duration=3s",
        "--leader-elect-renew-deadline=2s",
        "--leader-elect-retry-period=500ms",
    ];
    let controller = cluster.start_controller(&flags).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    assert!(run_report(&cluster, &["status", "--watch"]).await?.ends_with("1 of 1 declaration applied."));
    drop(controller);
    cluster.edit_taints("a", Vec::clear).await?;
    let is_down = async || {
        run_report(&cluster, &["status"]).await.unwrap().contains("the controller is down: Lease default/taintsync")
    };
    wait_until_true("the Lease has expired", is_down).await?;

    let output = cluster.run_taintsync(&["status", "--watch", "--timeout=6s", "-o=json"], "").await?;
    assert_eq!(output.code, 1);
    assert_contains(&output.stderr, "warning: the controller is down");
    assert_contains(&output.stderr, "error: timed out after 6s");
    let row = output.stdout.parse::<Value>()?["declarations"][0].take();
    assert_eq!(json!([row["reason"], row["upToDateNodes"], row["controllerLags"]]), json!(["RollingOut", 0, true]));
    assert_contains(
        &run_report(&cluster, &["explain", "a"]).await?,
        "gpu:NoSchedule MachinePool/p the controller is down",
    );
    Ok(())
}

#[tokio::test]
async fn a_node_that_does_not_record_its_declarations_yet_is_not_done() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    drop(controller);
    cluster.patch(&node_path("a"), &annotated("taintsync.dev/declared-by", Value::Null)).await?;
    assert_contains(
        &join_lines(&run_report(&cluster, &["status"]).await?),
        "taintsync.dev/declared-by of Node a is not written yet",
    );
    Ok(())
}

#[tokio::test]
async fn the_taints_of_a_deleted_declaration_are_waited_for() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    cluster.apply_and_wait(&pool("other", &[]), "Applied").await?;
    drop(controller);
    cluster.delete(&path_of(&pool("p", &[]))).await?;

    let mut watch = start_status_watch(&cluster, &[])?;
    watch.wait_for_log("Node a still has gpu:NoSchedule").await?;
    run_report(&cluster, &["status", "--watch", "machinepools.taintsync.dev/other"]).await?;
    let _controller = cluster.start_controller(&[]).await?;
    assert!(watch.wait_for_exit().await?.success());
    assert_eq!(cluster.get_taints("a").await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn status_does_not_succeed_on_a_lagging_watch_and_relists_if_watching_is_forbidden() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    drop(controller);
    let restore = async || cluster.edit_taints("a", |taints| taints.push(taint("gpu:NoSchedule"))).await;
    cluster.edit_taints("a", Vec::clear).await?;

    // The watch shows the taint restored, but it is removed again before the final list.
    let mut watch = start_status_watch(&cluster, &[])?;
    watch.wait_for_log("does not have").await?;
    let (request_offset, hold) =
        (cluster.request_count(), cluster.proxy.block_requests(|request| request.matches("GET", NODES)));
    restore().await?;
    hold.wait_for_request().await?;
    cluster.edit_taints("a", Vec::clear).await?;
    cluster.proxy.inject_faults(|request| (request.verb == "WATCH").then_some(Fault::Status(403)));
    drop(hold);
    watch.wait_for_log("cannot watch, so listing again").await?;
    assert!(!cluster.requests_since(request_offset, "GET", NODES).is_empty());
    restore().await?;
    assert!(watch.wait_for_exit().await?.success());
    Ok(())
}

#[tokio::test]
async fn status_fails_for_unreadable_nodes_and_for_an_unknown_name() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &["gpu:NoSchedule"]), "Applied").await?;
    drop(controller);
    for (target, code, expected) in [
        ("machinepool/q", 1, "there is no MachinePool/q"),
        ("machine/p", 1, "there is no Machine/p"),
        ("pool/p", 2, "the kind is one of"),
        ("p", 2, "write it as KIND/NAME"),
    ] {
        let output = cluster.run_taintsync(&["status", target], "").await?;
        assert_eq!(output.code, code);
        assert_contains(&output.stderr, expected);
    }
    cluster.proxy.inject_faults(|request| request.matches("GET", NODES).then_some(Fault::Status(403)));
    assert_contains(&run_report(&cluster, &["status"]).await?, "1/1 Applied Warnings: the Nodes are not checked");
    assert_eq!(cluster.run_taintsync(&["status", "--watch"], "").await?.code, 1);
    Ok(())
}
