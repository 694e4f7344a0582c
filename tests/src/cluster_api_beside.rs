//! `--cluster-api=beside`.

use crate::harness::{cluster_api::*, scope::*, *};

const BESIDE: &str = "--cluster-api=beside";
const TAINTS: &str = "taintsync.dev/taints";

fn assert_never_wrote_to_cluster_api(management: &TestCluster) {
    assert_eq!(management.writes_since(0).iter().find(|write| write.contains("cluster.x-k8s.io")), None);
}

/// Waits until the controller has seen all earlier changes to Machines and Clusters, and has acted on them.
async fn wait_for_machine_watch(management: &TestCluster, probe: &str) -> Result<()> {
    management.apply(&capi_machine(probe, &[]).with(annotated(TAINTS, "typo"))).await?;
    management.wait_for_event(probe, "Invalid").await.map(drop)
}

#[tokio::test]
async fn annotations_on_machines_and_pools_declare_taints_and_a_typo_freezes_the_node() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&[BESIDE]).await?;
    let annotated_machine = |text| capi_machine("a", &[]).with(annotated(TAINTS, text));
    let pool = capi_group("MachinePool", "p", &[]).with(json!({"spec": {"providerIDList": [provider_id("pooled")]}}));
    management
        .apply(
            &annotated_machine("team=ml:NoSchedule,\n edge=:NoSchedule,")
                .with(annotated("taintsync.dev/taints-on-initialization", "boot:NoSchedule")),
        )
        .await?;
    management
        .apply_all([
            pool.with(annotated(TAINTS, "pool:NoSchedule")),
            capi_machine("plain", &[]),
            capi_machine("started", &[]),
        ])
        .await?;
    workload
        .apply_all([
            capi_node("plain", &[]),
            capi_node("started", &[STARTUP]),
            capi_node("pooled", &[]),
            capi_node("a", &[CAPI_STARTUP_TAINT]),
        ])
        .await?;
    let expected = [CAPI_STARTUP_TAINT, "team=ml:NoSchedule", "edge:NoSchedule", "boot:NoSchedule"];
    workload.wait_for_taints("a", &expected).await?;
    workload.wait_for_taints("pooled", &["pool:NoSchedule"]).await?;
    workload.wait_for_taints("started", &[]).await?;

    management.apply(&annotated_machine("team=ml")).await?;
    assert_contains(&management.wait_for_event("a", "Invalid").await?, "\"team=ml\" has no effect");
    assert_eq!(workload.get_taints("a").await?, expected);
    assert_eq!(annotation(&workload.get_node("plain").await?, MANAGED_TAINTS), None);
    assert_never_wrote_to_cluster_api(&management);
    Ok(())
}

#[tokio::test]
async fn the_steps_of_clusterctl_move_touch_no_node() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&[BESIDE]).await?;
    let (machine, ours) =
        (capi_machine("a", &[]), pool("p", &["ours:NoSchedule"]).with(json!({"spec": {"clusterName": CLUSTER_NAME}})));
    management.apply_all([machine.clone().with(annotated(TAINTS, "gpu:NoSchedule")), ours.clone()]).await?;
    workload.create(&capi_node("a", &[]).with(labelled("pool", "p"))).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule", "ours:NoSchedule"]).await?;
    management.wait_for_reason(&ours, "Applied").await?;
    let before = workload.get_node("a").await?;

    // The watch does not deliver the pause before the next changes.
    let lag = management.proxy.block_requests(|request| request.matches("WATCH", "/clusters"));
    management.apply(&capi_cluster().with(json!({"spec": {"paused": true}}))).await?;
    management.apply(&machine).await?;
    management.wait_for_message(&ours, "Paused", &["Cluster default/prod is paused"]).await?;
    drop(lag);
    for object in [&machine, &ours, &capi_cluster()] {
        management.delete(&path_of(object)).await?;
    }
    wait_until_true("the cluster's watches are closed", async || workload.proxy.open_watch_count() == 0).await?;

    // Move back to this management cluster: paused first, and unpaused last.
    management
        .apply_all([
            capi_cluster().with(json!({"spec": {"paused": true}})),
            machine.with(annotated(TAINTS, "gpu:NoSchedule")),
            ours.clone(),
            capi_cluster(),
        ])
        .await?;
    management.wait_for_reason(&ours, "Applied").await?;
    assert_eq!(workload.get_node("a").await?, before);
    assert_never_wrote_to_cluster_api(&management);
    Ok(())
}

#[tokio::test]
async fn a_taint_is_handed_over_to_cluster_apis_own_field_with_no_gap() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&[BESIDE]).await?;
    let history = History::record(&workload, NODES).await?;
    management.apply(&capi_machine("a", &[]).with(annotated(TAINTS, "gpu:NoSchedule,dropped:NoSchedule"))).await?;
    workload.create(&capi_node("a", &[])).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule", "dropped:NoSchedule"]).await?;
    management.apply(&capi_machine("a", &["gpu:NoSchedule"])).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
    workload.patch(&node_path("a"), &annotated(CAPI_MANAGED_TAINTS, "gpu:NoSchedule")).await?;
    workload.wait_for_object(&node_path("a"), |node| annotation(node, MANAGED_TAINTS) == Some("")).await?;
    assert_eq!(history.get_taint_lists("a").await?, ["", "gpu:NoSchedule dropped:NoSchedule", "gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_node_keeps_its_taints_while_its_machine_is_being_deleted_and_after() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&[BESIDE]).await?;
    let machine = capi_machine("a", &[]).with(json!({"metadata": {"finalizers": ["cluster.x-k8s.io/machine"]}}));
    management.apply(&machine.clone().with(annotated(TAINTS, "gpu:NoSchedule"))).await?;
    workload.create(&capi_node("a", &[])).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
    management.delete(&path_of(&machine)).await?;
    management.apply(&machine).await?;
    wait_for_machine_watch(&management, "first").await?;
    management.patch(&path_of(&machine), &json!({"metadata": {"finalizers": null}})).await?;
    wait_for_machine_watch(&management, "second").await?;
    assert_eq!(workload.get_taints("a").await?, ["gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn the_machines_of_a_deployment_are_paced_together() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let history = History::record(&workload, NODES).await?;
    for name in ["a", "b", "c"] {
        workload.create(&capi_node(name, &[])).await?;
        workload.run_pod(&pod(name, "app", name)).await?;
        let machine = capi_machine(name, &[]).with(labelled("cluster.x-k8s.io/deployment-name", "workers"));
        management
            .apply(
                &machine
                    .with(annotated(TAINTS, "deadly:NoExecute"))
                    .with(annotated("taintsync.dev/rollout", "BudgetsOnly,2")),
            )
            .await?;
    }
    let _controller = management.start_controller(&[BESIDE]).await?;
    assert_contains(&management.wait_for_event("c", "RollingOut").await?, "queued");
    for name in ["a", "b", "c"] {
        workload.wait_for_taints(name, &[QUEUED, DRAINING]).await?;
        workload.delete(&path_of(&pod(name, "", ""))).await?;
        workload.wait_for_taints(name, &["deadly:NoExecute"]).await?;
    }
    assert_eq!(history.get_max_draining_count(|_| true).await?, 2);
    Ok(())
}

#[tokio::test]
async fn the_watch_filter_picks_clusters_by_their_label() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let label = async |colour: Option<&str>| {
        management.patch(&path_of(&capi_cluster()), &labelled("cluster.x-k8s.io/watch-filter", colour)).await
    };
    workload.create(&capi_node("a", &[])).await?;
    let _controller = management.start_controller(&[BESIDE, "--watch-filter=blue"]).await?;
    for (taint, other) in [("first:NoSchedule", Some("green")), ("second:NoSchedule", None)] {
        management.apply(&capi_machine("a", &[]).with(annotated(TAINTS, taint))).await?;
        label(Some("blue")).await?;
        workload.wait_for_taints("a", &[taint]).await?;
        wait_until_true("it watches the cluster's Nodes", async || workload.proxy.open_watch_count() == 1).await?;
        // That a cluster is ignored is observable only by its watch closing.
        label(other).await?;
        wait_until_true("the cluster's watches are closed", async || workload.proxy.open_watch_count() == 0).await?;
        assert_eq!(workload.get_taints("a").await?, [taint]);
    }
    Ok(())
}

#[tokio::test]
async fn crds_that_are_installed_after_startup_are_discovered() -> Result<()> {
    let (management, workload) = (TestCluster::without_crds().await?.install_crds().await?, TestCluster::new().await?);
    let _controller = management.start_controller(&[BESIDE]).await?;
    management.wait_until_idle().await?;
    install_capi_crds(&management).await?;
    workload.create(&capi_node("a", &[])).await?;
    management.apply(&kubeconfig_secret(CLUSTER_NAME, &workload.control_plane().kubeconfig())).await?;
    management.apply_all([capi_cluster(), capi_machine("a", &[]).with(annotated(TAINTS, "gpu:NoSchedule"))]).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule"]).await.map(drop)
}

#[tokio::test]
async fn pausing_the_cluster_stops_evictions() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    workload.create(&capi_node("a", &[]).with(labelled("pool", "probe"))).await?;
    let app = workload.run_pod(&pod("app", "app", "a")).await?;
    // The first eviction is denied once the Cluster is paused, so its retry is due after the shortest backoff.
    let first_eviction = workload.proxy.block_requests(|request| request.matches("POST", "/eviction"));
    let mut faults = [Fault::Denied(429)].into_iter();
    workload.proxy.inject_faults(move |request| request.matches("POST", "/eviction").then(|| faults.next())?);
    let machine = capi_machine("a", &[]).with(labelled("cluster.x-k8s.io/set-name", "workers"));
    let machine = machine.with(annotated(TAINTS, "deadly:NoExecute"));
    management.apply(&machine.with(annotated("taintsync.dev/rollout", "BudgetsOnly"))).await?;
    let _controller = management.start_controller(&[BESIDE]).await?;
    first_eviction.wait_for_request().await?;
    management.apply(&capi_cluster().with(json!({"spec": {"paused": true}}))).await?;
    management.apply_and_wait(&for_workload_cluster(pool("probe", &[])), "Paused").await?;
    drop(first_eviction);
    let evictions = || workload.requests_since(0, "POST", "/eviction");
    wait_until_true("the eviction is denied", async || evictions()[0].status == Some(429)).await?;
    management.wait_until_idle().await?;
    assert_eq!(evictions().len(), 1);
    management.apply(&capi_cluster()).await?;
    workload.wait_for_object(&path_of(&app), is_terminating).await.map(drop)
}

#[tokio::test]
async fn a_node_that_joins_a_cluster_api_pool_lists_only_that_pools_machines() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    management.create_many((0..40).map(|index| capi_machine(&format!("m{index}"), &[]))).await?;
    let pool = capi_group("MachinePool", "p", &[]).with(json!({"spec": {"providerIDList": [provider_id("a")]}}));
    management.apply(&pool.with(annotated(TAINTS, "gpu:NoSchedule"))).await?;
    let _controller = management.start_controller(&[BESIDE]).await?;
    wait_for_machine_watch(&management, "probe").await?;

    let request_offset = management.request_count();
    workload.create(&capi_node("a", &[STARTUP])).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
    let lists = management.requests_since(request_offset, "GET", "/apis/cluster.x-k8s.io/");
    let queries: Vec<_> =
        lists.iter().filter(|request| request.path.ends_with("/machines")).map(|request| &request.query).collect();
    assert!(!queries.is_empty() && queries.iter().all(|query| query.contains("pool-name%3Dp")), "{queries:?}");
    Ok(())
}

#[tokio::test]
async fn deleting_a_cluster_api_crd_leaves_orphans_and_blocks_nothing() -> Result<()> {
    let (management, workload) = (TestCluster::disposable().await?, TestCluster::new().await?);
    install_capi_crds(&management).await?;
    management
        .apply_all([capi_cluster(), kubeconfig_secret(CLUSTER_NAME, &workload.control_plane().kubeconfig())])
        .await?;
    let pool = capi_group("MachinePool", "p", &[]).with(json!({"spec": {"providerIDList": [provider_id("a")]}}));
    management.apply(&pool.with(annotated(TAINTS, "gpu:NoSchedule"))).await?;
    workload.create(&capi_node("a", &[])).await?;
    let mut controller = management.start_controller(&[BESIDE]).await?;
    workload.wait_for_taints("a", &["gpu:NoSchedule"]).await?;

    management.delete("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/machinepools.cluster.x-k8s.io").await?;
    controller.wait_for_log("machinepools.cluster.x-k8s.io are not served").await?;
    wait_until_idle(&management, &workload, for_workload_cluster).await?;
    assert_eq!(workload.get_taints("a").await?, ["gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_429_for_machines_in_one_api_group_does_not_pause_the_other_group() -> Result<()> {
    let (management, _workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&[BESIDE]).await?;
    management.create(&node("a", &[])).await?;
    management.apply_and_wait(&machine("a", &[]), "Applied").await?;

    let throttled = Fault::Throttled { message: "limit reached", retry_after: 600 };
    management.proxy.inject_faults(move |request| {
        (request.path.starts_with("/apis/cluster.x-k8s.io/") && request.path.ends_with("/machines"))
            .then_some(throttled)
    });
    management.proxy.disconnect_watches();
    let rejected_count = || management.proxy.requests().iter().filter(|request| request.status == Some(429)).count();
    wait_until_true("a request gets 429", async || rejected_count() > 0).await?;

    // The watch of taintsync's Machines now has to reconnect during the other group's Retry-After.
    management.proxy.disconnect_watches();
    management.apply(&machine("a", &["gpu:NoSchedule"])).await?;
    management.wait_for_taints("a", &["gpu:NoSchedule"]).await?;
    assert_eq!(rejected_count(), 1);
    Ok(())
}
