//! Tests of the harness itself.

use super::*;

#[tokio::test]
async fn workloads_run_and_kubernetes_deletes_their_pods_for_a_no_execute_taint() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _workloads = cluster.start_workload_controllers(PodDelays::from_millis(100, 100)).await?;
    let agent = daemon_set("agent").with(in_template(PodState::Unready.annotation()));
    cluster.apply_all([node("a", &[]), deployment("web", 3), stateful_set("db", 2), agent, job("report")]).await?;

    let unready =
        cluster.wait_for_pods("agent", 1, |pod| PodState::reported_by(pod) == Some(PodState::Unready)).await?;
    cluster.set_pod_state(&unready[0], PodState::Ready).await?;
    cluster.wait_for_object(&path_of(&daemon_set("agent")), |set| set["status"]["numberAvailable"] == 1).await?;
    cluster.set_pod_state(&cluster.wait_for_ready_pods("report", 1).await?[0], PodState::Succeeded).await?;
    cluster.wait_for_object(&path_of(&job("report")), |job| job["status"]["succeeded"] == 1).await?;

    let web = cluster.wait_for_ready_pods("web", 3).await?;
    cluster.wait_for_ready_pods("db", 2).await?;
    let history = History::record(&cluster, PODS).await?;
    cluster.delete(&path_of(&web[0])).await?;
    assert_eq!((history.get_min_ready_count("web").await?, history.get_min_ready_count("db").await?), (2, 2));

    cluster.create(&node("b", &[])).await?;
    cluster.edit_taints("a", |taints| taints.push(taint("deadly:NoExecute"))).await?;
    for (app, replicas) in [("web", 3), ("db", 2)] {
        cluster.wait_for_pods(app, replicas, |pod| is_ready(pod) && node_of(pod) == "b").await?;
        cluster.wait_for_pods(app, 0, |pod| node_of(pod) == "a").await?;
    }
    assert!(history.get_min_ready_count("db").await? < 2);
    Ok(())
}

#[tokio::test]
async fn a_restore_reverts_objects_and_resource_versions() -> Result<()> {
    let mut cluster = TestCluster::new().await?;
    let kept = cluster.create(&node("kept", &[])).await?;
    let snapshot = cluster.take_snapshot().await?;
    for tick in 0..200 {
        cluster.patch(&node_path("kept"), &labelled("tick", tick.to_string())).await?;
    }
    let version = |node: Value| node["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap();
    let lost = version(cluster.create(&node("lost", &[])).await?);
    cluster.restore_snapshot(&snapshot).await?;
    assert_eq!(cluster.list(NODES).await?, [kept]);
    assert!(version(cluster.create(&node("new", &[])).await?) < lost);
    Ok(())
}

#[tokio::test]
async fn the_webhook_hangs_only_for_its_nodes_until_it_is_released() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply_all([pooled_node("stuck", "p", &[]), node("free", &[])]).await?;
    let webhook = cluster.start_hanging_webhook("pool", "p").await?;
    let update = async |node| cluster.patch(&node_path(node), &labelled("new", "yes")).await;
    let meanwhile = async {
        webhook.wait_for_request().await?;
        update("free").await?;
        assert_eq!(cluster.get_node("stuck").await?["metadata"]["labels"], json!({"pool": "p"}));
        webhook.release();
        Ok(())
    };
    tokio::try_join!(update("stuck"), meanwhile)?;
    assert_eq!(webhook.update_count(), 1);
    Ok(())
}

#[tokio::test]
async fn the_proxy_throttles_and_records_each_response() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let api = ApiClient::new(&cluster.proxy.route_kubeconfig(cluster.control_plane().kubeconfig())).await?;
    let list = api.get_text(NODES).await?;
    cluster.proxy.inject_faults(|_| Some(Fault::Throttled { message: "not yet", retry_after: 7 }));
    let reply = api.client.send(http::Request::get(NODES).body(Vec::new().into())?).await?;
    assert_eq!(reply.headers()["retry-after"], "7");
    assert_eq!(unwrap_api_error(api.get(NODES).await).message, "not yet");
    let requests = cluster.proxy.requests();
    assert_eq!(
        (requests[0].status, requests[0].response_bytes, requests[1].status),
        (Some(200), list.len(), Some(429))
    );
    Ok(())
}

#[tokio::test]
async fn the_proxy_tracks_pending_requests_and_rejects_those_over_the_concurrency_limit() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let api = ApiClient::new(&cluster.proxy.route_kubeconfig(cluster.control_plane().kubeconfig())).await?;
    cluster.proxy.limit_concurrency(1, |request| request.matches("GET", NODES));
    cluster.proxy.inject_faults(|_| Some(Fault::Hang));
    let meanwhile = async {
        wait_until_true("the first request is pending", async || {
            cluster.proxy.requests().iter().any(|request| request.is_pending)
        })
        .await?;
        assert_eq!(unwrap_api_error(api.get(NODES).await).code, 429);
        assert_eq!(
            cluster.proxy.requests().iter().map(|request| request.is_pending).collect::<Vec<_>>(),
            [true, false]
        );
        anyhow::Ok(())
    };
    tokio::select! {
        reply = api.get(NODES) => panic!("the request got a response: {reply:?}"),
        result = meanwhile => result?,
    }
    wait_until_true("its client has disconnected", async || !cluster.proxy.requests()[0].is_pending).await?;
    cluster.proxy.inject_faults(|_| Some(Fault::Delay(std::time::Duration::from_millis(1))));
    api.get(NODES).await.map(drop)
}

#[test]
fn a_test_filter_that_matches_nothing_fails() -> Result<()> {
    let cases: [shared_cluster::NamedTestCase; 2] =
        [("first", |_| Box::pin(async { Ok(()) })), ("second", |_| Box::pin(async { Ok(()) }))];
    assert_eq!(shared_cluster::select_test_cases(&cases, "")?.len(), 2);
    assert_eq!(
        shared_cluster::select_test_cases(&cases, "sec")?.iter().map(|case| case.0).collect::<Vec<_>>(),
        ["second"]
    );
    let error = shared_cluster::select_test_cases(&cases, "third").unwrap_err();
    assert_contains(
        &error.to_string(),
        r#"TAINTSYNC_TEST_FILTER is "third", which matches none of ["first", "second"]"#,
    );
    Ok(())
}

/// Blocks the requests that match `filter`, applies `declaration`, and asserts that the idle wait does not return
/// while joining Nodes overtake the blocked request.
async fn assert_idle_wait_outlasts(
    cluster: &TestCluster,
    declaration: &Value,
    filter: fn(&RecordedRequest) -> bool,
) -> Result<()> {
    let blocked = cluster.proxy.block_requests(filter);
    cluster.apply(declaration).await?;
    blocked.wait_for_request().await?;
    let overtake = async {
        for _ in 0..10 {
            let name = format!("joining-{}", fastrand::u32(..));
            cluster.create(&node(&name, &[])).await?;
            cluster.apply_and_wait(&machine(&name, &["gpu:NoSchedule"]), "Applied").await?;
            cluster.wait_for_event(&name, "TaintsChanged").await?;
        }
        anyhow::Ok(())
    };
    let mut idle = std::pin::pin!(cluster.wait_until_idle());
    tokio::select! {
        result = &mut idle => panic!("the wait returned {result:?} while a request was pending"),
        result = overtake => result?,
    }
    drop(blocked);
    idle.await
}

#[tokio::test]
async fn the_idle_wait_is_not_overtaken_by_a_joining_node() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let names: Vec<_> = (0..12).map(|index| format!("bulk-{index}")).collect();
    cluster.create_many(names.iter().map(|name| pooled_node(name, "p", &[]))).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &["old:NoSchedule"]), "Applied").await?;

    assert_idle_wait_outlasts(&cluster, &pool("p", &[]), |request| request.matches("PATCH", "/nodes/bulk-7")).await?;
    for name in &names {
        assert_eq!(cluster.get_taints(name).await?, [""; 0], "{name}");
    }
    assert_eq!(reason(&cluster.get(&path_of(&pool("p", &[]))).await?), Some("Applied"));

    cluster.create(&pooled_node("busy", "drained", &[])).await?;
    let app = cluster.run_pod(&pod("app", "app", "busy")).await?;
    let drained =
        pool("drained", &["deadly:NoExecute"]).with(json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}}));
    assert_idle_wait_outlasts(&cluster, &drained, |request| request.matches("GET", "/pods")).await?;
    assert!(is_terminating(&cluster.get(&path_of(&app)).await?), "the wait returned before the eviction");
    Ok(())
}
