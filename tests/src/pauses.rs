//! A paused or invalid declaration changes no Node.

use taintsync_api::names::{ROLLOUT_ANNOTATION, TAINTS_ANNOTATION, cluster_api::PAUSED};

use crate::harness::{cluster_api::*, scope::*, *};

const GPU: &str = "gpu:NoSchedule";

fn paused(declaration: Value) -> Value {
    declaration.with(annotated(PAUSED, ""))
}

#[tokio::test]
async fn a_paused_or_invalid_machine_still_exempts_its_node() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let names = ["paused", "invalid"];
    cluster
        .apply_all(names.into_iter().flat_map(|name| [pooled_node(name, "p", &[]), exempting_machine(name, "gpu")]))
        .await?;
    cluster.apply_all([pooled_node("plain", "p", &[]), pool("p", &[GPU])]).await?;
    let (history, controller) = (History::record(&cluster, NODES).await?, cluster.start_controller(&[]).await?);
    cluster.wait_for_all_reasons("machines", "Applied").await?;
    cluster.wait_for_taints("plain", &[GPU]).await?;

    cluster.apply_and_wait(&paused(exempting_machine("paused", "gpu")), "Paused").await?;
    let broken = exempting_machine("invalid", "gpu").with(json!({"spec": {"taints": declared(&[CONTROL_PLANE])}}));
    cluster.apply_and_wait(&broken, "Invalid").await?;
    drop(controller);
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_until_idle().await?;
    for name in names {
        assert_eq!(history.get_taint_lists(name).await?, [""], "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn a_paused_pool_keeps_its_taints_on_nodes_that_it_no_longer_selects_and_adds_none() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster
        .apply_all([pooled_node("a", "p", &[]), pooled_node("relabelled", "p", &[]), pooled_node("b", "q", &[])])
        .await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &[GPU]), "Applied").await?;
    let history = History::record(&cluster, NODES).await?;

    cluster.apply_and_wait(&paused(pool("p", &[GPU])), "Paused").await?;
    cluster.patch(&node_path("relabelled"), &labelled("pool", Value::Null)).await?;
    let edited = pool("p", &[GPU]).with(json!({"spec": {"nodeSelector": {"matchLabels": {"pool": "q"}}}}));
    cluster.apply_and_wait(&paused(edited.clone()), "Paused").await?;
    drop(controller);
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_until_idle().await?;
    for (name, taints) in [("a", GPU), ("relabelled", GPU), ("b", "")] {
        assert_eq!(history.get_taint_lists(name).await?, [taints], "{name}");
    }

    cluster.apply(&edited).await?;
    cluster.wait_for_taints("a", &[]).await?;
    cluster.wait_for_taints("relabelled", &[]).await?;
    cluster.wait_for_taints("b", &[GPU]).await.map(drop)
}

#[tokio::test]
async fn an_invalid_pool_keeps_its_taints_on_nodes_that_it_no_longer_lists() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    // Cluster API's MachinePool, since taintsync's schema rejects almost every invalid value.
    let listing = |node, taints| {
        let ids = json!({"spec": {"providerIDList": [provider_id(node)]}});
        capi_group("MachinePool", "p", &[]).with(ids).with(annotated(TAINTS_ANNOTATION, taints))
    };
    workload.create(&node("a", &[]).with(json!({"spec": {"providerID": provider_id("a")}}))).await?;
    let _controller = management.start_controller(&["--cluster-api=beside"]).await?;
    management.apply(&listing("a", GPU)).await?;
    workload.wait_for_taints("a", &[GPU]).await?;

    management.apply(&listing("b", "typo")).await?;
    management.wait_for_event("p", "Invalid").await?;
    wait_until_idle(&management, &workload, for_workload_cluster).await?;
    assert_eq!(workload.get_taints("a").await?, [GPU]);
    management.apply(&listing("b", GPU)).await?;
    workload.wait_for_taints("a", &[]).await.map(drop)
}

#[tokio::test]
async fn a_paused_pool_counts_the_nodes_with_its_taints_and_reports_that_edits_wait() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply_all([pooled_node("a", "p", &[]), pooled_node("b", "p", &[])]).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &[GPU]), "Applied").await?;
    let message = cluster.apply_and_wait(&paused(pool("p", &[GPU])), "Paused").await?;
    cluster.create(&pooled_node("new", "p", &[])).await?;
    let now = cluster.wait_for_object(&path_of(&pool("p", &[])), |pool| pool["status"]["nodes"] == 3).await?;
    assert_eq!(now["status"]["upToDateNodes"], 2);
    assert_eq!(cluster.get_taints("new").await?, [""; 0]);
    assert_contains(&message, PAUSED);
    assert_contains(&message, "wait");
    Ok(())
}

#[tokio::test]
async fn no_pod_is_evicted_for_a_paused_machine_deployment_of_cluster_apis() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    let mut pods = Vec::new();
    for (name, pause) in [("by-field", json!({"spec": {"paused": true}})), ("by-annotation", annotated(PAUSED, ""))] {
        workload.create(&capi_node(name, &[])).await?;
        pods.push(workload.run_pod(&pod(name, "app", name)).await?);
        let machine = capi_machine(name, &[])
            .with(labelled("cluster.x-k8s.io/deployment-name", name))
            .with(annotated(TAINTS_ANNOTATION, format!("{name}:NoExecute")))
            .with(annotated(ROLLOUT_ANNOTATION, "BudgetsOnly"));
        management.apply_all([capi_group("MachineDeployment", name, &[]).with(pause), machine]).await?;
    }
    let _controller = management.start_controller(&["--cluster-api=beside"]).await?;
    wait_until_idle(&management, &workload, for_workload_cluster).await?;
    // This drain starts later than theirs would have.
    workload.create(&pooled_node("busy", "p", &[])).await?;
    let other = workload.run_pod(&pod("other", "app", "busy")).await?;
    let budgets_only = json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}});
    management.apply(&for_workload_cluster(pool("p", &["deadly:NoExecute"]).with(budgets_only))).await?;
    workload.wait_for_object(&path_of(&other), is_terminating).await?;
    assert_eq!(workload.requests_since(0, "POST", "/pods/by-").len(), 0, "evictions");

    for pod in &pods {
        management.apply(&capi_group("MachineDeployment", name(pod), &[])).await?;
        workload.wait_for_object(&path_of(pod), is_terminating).await?;
    }
    Ok(())
}
