//! Within the initialization window, a Node gets the one-time taints of a declaration that selects it late, each once.

use taintsync_api::names::{ONE_TIME_ANNOTATION, SET_ONCE};

use crate::harness::{cluster_api::*, scope::*, *};

const BASE: &str = "base:NoSchedule";
const DRIVER: &str = "driver:NoSchedule";

/// A pool for every Node that has the label `any`.
fn catch_all() -> Value {
    let selector = json!({"matchLabels": null, "matchExpressions": [{"key": "any", "operator": "Exists"}]});
    pool("all", &[BASE]).with(json!({"spec": {"nodeSelector": selector}}))
}

async fn initialize_node(cluster: &TestCluster, name: &str) -> Result<()> {
    cluster.apply_all([catch_all(), node(name, &[STARTUP]).with(labelled("any", ""))]).await?;
    cluster.wait_for_taints(name, &[BASE]).await.map(drop)
}

async fn join_gpu_pool(cluster: &TestCluster, name: &str) -> Result<Value> {
    cluster.patch(&node_path(name), &labelled("pool", "gpu")).await?;
    cluster.wait_for_object(&node_path(name), |node| has_taint(node, "gpu:NoSchedule")).await?;
    cluster.wait_until_idle().await?;
    cluster.get_node(name).await
}

#[tokio::test]
async fn a_label_that_is_set_late_adds_its_pools_one_time_taint_once() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply(&pool("gpu", &["gpu:NoSchedule", "once driver:NoSchedule"])).await?;
    initialize_node(&cluster, "a").await?;
    let node = join_gpu_pool(&cluster, "a").await?;
    assert!(has_taint(&node, DRIVER), "{:?}", taints_of(&node));
    assert_eq!(annotation(&node, SET_ONCE), Some(DRIVER));

    cluster.edit_taints("a", |taints| taints.retain(|each| *each != taint(DRIVER))).await?;
    cluster.patch(&node_path("a"), &labelled("pool", Value::Null)).await?;
    cluster.wait_for_taints("a", &[BASE]).await?;
    drop(controller);
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&machine("a", &["once driver:NoSchedule"]), "Applied").await?;
    assert_eq!(taints_of(&join_gpu_pool(&cluster, "a").await?), [BASE, "gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_machine_that_is_created_late_adds_its_own_and_its_groups_one_time_taints() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply(&group("MachineDeployment", "workers", &["once burn-in:NoSchedule"])).await?;
    initialize_node(&cluster, "a").await?;
    cluster
        .apply_and_wait(&machine("a", &["once driver:NoSchedule"]).with(labelled("pool", "workers")), "Applied")
        .await?;
    assert_eq!(cluster.get_taints("a").await?, [BASE, DRIVER, "burn-in:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_node_that_is_older_than_the_initialization_window_gets_no_one_time_taint() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&["--initialization-window=0s"]).await?;
    cluster.apply(&pool("gpu", &["gpu:NoSchedule", "once driver:NoSchedule"])).await?;
    initialize_node(&cluster, "a").await?;
    assert_eq!(taints_of(&join_gpu_pool(&cluster, "a").await?), [BASE, "gpu:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_one_time_taint_that_would_delete_a_pod_is_skipped() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let declaration = pool("gpu", &["gpu:NoSchedule", "once deadly:NoExecute"]);
    cluster.apply(&declaration).await?;
    initialize_node(&cluster, "empty").await?;
    initialize_node(&cluster, "busy").await?;
    let app = cluster.run_pod(&pod("app", "app", "busy")).await?;

    join_gpu_pool(&cluster, "busy").await?;
    join_gpu_pool(&cluster, "empty").await?;
    cluster.wait_for_object(&node_path("empty"), |node| has_taint(node, "deadly:NoExecute")).await?;
    cluster.wait_for_message(&declaration, "Applied", &["deadly:NoExecute was skipped on Node busy"]).await?;
    assert_eq!(cluster.get_taints("busy").await?, [BASE, "gpu:NoSchedule"]);
    assert!(!is_terminating(&cluster.get(&path_of(&app)).await?));
    Ok(())
}

#[tokio::test]
async fn a_one_time_taint_that_cluster_api_overwrites_is_restored() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&["--cluster-api=beside"]).await?;
    let registered = [("with-ours", &[CAPI_STARTUP_TAINT, STARTUP][..]), ("without", &[CAPI_STARTUP_TAINT])];
    let ids = json!({"spec": {"providerIDList": registered.map(|(name, _)| provider_id(name))}});
    management
        .apply(&capi_group("MachinePool", "p", &[]).with(ids).with(annotated(ONE_TIME_ANNOTATION, DRIVER)))
        .await?;
    for (name, taints) in registered {
        let read = workload.create(&capi_node(name, taints)).await?;
        workload.wait_for_object(&node_path(name), |node| has_taint(node, DRIVER)).await?;
        remove_startup_taint_unlocked(&workload, &read).await?;
        workload.wait_for_taints(name, &[DRIVER]).await?;

        // This time the driver removes it.
        workload.edit_taints(name, Vec::clear).await?;
        wait_until_idle(&management, &workload, for_workload_cluster).await?;
        assert_eq!(workload.get_taints(name).await?, [""; 0], "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn a_node_that_was_temporarily_unselected_still_gets_the_one_time_taint() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply(&pool("gpu", &["gpu:NoSchedule", "once driver:NoSchedule"])).await?;
    initialize_node(&cluster, "a").await?;
    cluster.patch(&node_path("a"), &labelled("any", Value::Null)).await?;
    cluster.wait_for_taints("a", &[]).await?;
    assert_eq!(taints_of(&join_gpu_pool(&cluster, "a").await?), ["gpu:NoSchedule", DRIVER]);
    Ok(())
}
