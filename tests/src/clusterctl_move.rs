//! `clusterctl move` removes no taint, and moves only the declarations for workload clusters.

use crate::harness::{cluster_api::*, scope::*, *};

const GPU: &str = "gpu:NoSchedule";

fn is_labelled(object: &Value) -> bool {
    !object["metadata"]["labels"][MOVE_LABEL].is_null()
}

#[tokio::test]
async fn a_move_of_the_trusted_namespace_changes_no_node_of_any_cluster() -> Result<()> {
    let ((source, workload), target) = (start_cluster_pair().await?, TestCluster::new().await?);
    target.apply(&kubeconfig_secret(CLUSTER_NAME, &workload.control_plane().kubeconfig())).await?;
    for cluster in [&source, &target] {
        cluster.create(&pooled_node("own", "local", &[])).await?;
    }
    workload.create(&pooled_node("a", "p", &[])).await?;
    let (local, moving) = (pool("local", &[GPU]), for_workload_cluster(pool("p", &[GPU])));
    let _source_controller = source.start_controller(&["--workload-clusters"]).await?;
    source.apply_and_wait(&local, "Applied").await?;
    source.apply_and_wait(&moving, "Applied").await?;
    source.wait_for_object(&path_of(&moving), is_labelled).await?;
    let history = History::record(&workload, NODES).await?;

    move_labelled_objects(&source, &target).await?;
    source.wait_until_idle().await?;
    let _target_controller = target.start_controller(&["--workload-clusters"]).await?;
    target.wait_for_reason(&moving, "Applied").await?;
    target.wait_until_idle().await?;
    assert_eq!(history.get_taint_lists("a").await?, [GPU]);
    assert_eq!(source.get_taints("own").await?, [GPU]);
    assert_eq!(target.get_taints("own").await?, [""; 0]);

    target.patch(&path_of(&moving), &json!({"spec": {"template": {"spec": {"taints": null}}}})).await?;
    workload.wait_for_taints("a", &[]).await.map(drop)
}

#[tokio::test]
async fn declarations_of_every_kind_get_the_move_label_if_they_name_a_cluster() -> Result<()> {
    let (management, _workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    let of_every_kind = |name| {
        let groups = ["MachineSet", "MachineDeployment", "MachinePool"].map(|kind| group(kind, name, &[GPU]));
        groups.into_iter().chain([machine(name, &[GPU])])
    };
    management.apply_all(of_every_kind("here").chain(of_every_kind("there").map(for_workload_cluster))).await?;
    for declaration in of_every_kind("there") {
        management.wait_for_object(&path_of(&declaration), is_labelled).await?;
    }
    for declaration in of_every_kind("here") {
        let now = management.wait_for_object(&path_of(&declaration), |now| reason(now).is_some()).await?;
        assert!(!is_labelled(&now), "{}", now["kind"]);
    }
    Ok(())
}

#[tokio::test]
async fn a_declaration_that_is_deleted_for_a_move_leaves_its_taints_also_after_a_restart() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply_all([pooled_node("pooled", "p", &[]), node("a", &[])]).await?;
    let controller = cluster.start_controller(&[]).await?;
    // The Machine's group is not moved, but no longer selects the Node.
    cluster.apply(&group("MachineDeployment", "workers", &["team:NoSchedule"])).await?;
    let declarations = [pool("p", &[GPU]), machine("a", &[GPU]).with(labelled("pool", "workers"))];
    for declaration in &declarations {
        cluster.apply_and_wait(declaration, "Applied").await?;
    }
    let history = History::record(&cluster, NODES).await?;
    for declaration in &declarations {
        delete_for_move(&cluster, declaration).await?;
    }
    cluster.wait_until_idle().await?;
    drop(controller);
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_until_idle().await?;
    assert_eq!(history.get_taint_lists("pooled").await?, [GPU]);
    assert_eq!(history.get_taint_lists("a").await?, ["gpu:NoSchedule team:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_label_that_is_repeatedly_removed_is_restored_with_backoff() -> Result<()> {
    let (management, _workload) = start_cluster_pair().await?;
    let _controller = management.start_controller(&["--workload-clusters"]).await?;
    let path = path_of(&management.apply(&for_workload_cluster(pool("p", &[GPU]))).await?);
    for _ in 0..5 {
        management.wait_for_object(&path, is_labelled).await?;
        management.patch(&path, &labelled(MOVE_LABEL, Value::Null)).await?;
    }
    management.wait_for_object(&path, is_labelled).await?;
    let writes: Vec<_> =
        management.requests_since(0, "PATCH", &path).into_iter().filter(|request| request.path == path).collect();
    // The delays are 0.1, 0.2, 0.4 and 0.8 seconds, less at most 20% of jitter.
    assert!((writes[writes.len() - 1].received_at - writes[0].received_at).as_millis() >= 1200, "{writes:?}");
    Ok(())
}
