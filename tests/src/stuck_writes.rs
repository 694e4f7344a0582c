//! Requests that hang do not block other requests.

use crate::harness::{cluster_api::start_cluster_pair, scope::*, *};

#[tokio::test]
async fn a_webhook_that_hangs_for_one_pool_delays_neither_an_edit_nor_a_drain_elsewhere() -> Result<()> {
    const MAX_IN_FLIGHT: usize = 8;
    let cluster = TestCluster::new().await?;
    cluster
        .create_many((0..3 * MAX_IN_FLIGHT).map(|index| pooled_node(&format!("stuck-{index}"), "stuck", &[])))
        .await?;
    cluster.create_many((0..4).map(|index| pooled_node(&format!("healthy-{index}"), "healthy", &[]))).await?;
    cluster.create(&pooled_node("busy", "paced", &[])).await?;
    let app = cluster.run_pod(&pod("app", "app", "busy")).await?;
    let _controller = cluster.start_controller(&[&format!("--max-in-flight={MAX_IN_FLIGHT}")]).await?;
    for name in ["stuck", "healthy", "paced"] {
        cluster.apply_and_wait(&pool(name, &["old:NoSchedule"]), "Applied").await?;
    }

    let webhook = cluster.start_hanging_webhook("pool", "stuck").await?;
    let (stuck, request_offset) = (pool("stuck", &["new:NoSchedule"]), cluster.request_count());
    cluster.apply(&stuck).await?;
    wait_until_true("several writes hang", async || webhook.update_count() >= MAX_IN_FLIGHT / 2).await?;
    // Its retry must not queue behind them either.
    let mut transient_fault = [Fault::Status(500)].into_iter();
    cluster
        .proxy
        .inject_faults(move |request| request.matches("PATCH", "/nodes/healthy-0").then(|| transient_fault.next())?);
    cluster.apply_and_wait(&pool("healthy", &["new:NoSchedule"]), "Applied").await?;
    let budgets_only = json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}});
    cluster.apply(&pool("paced", &["deadly:NoExecute"]).with(budgets_only)).await?;
    cluster.wait_for_object(&path_of(&app), is_terminating).await?;
    let first = &cluster.requests_since(request_offset, "PATCH", "/nodes/stuck-")[0];
    assert!(first.is_pending, "the other pools were served only once a write that hung had ended");

    cluster.wait_for_message(&stuck, "WriteRefused", &["Node stuck-"]).await?;
    webhook.release();
    cluster.wait_for_reason(&stuck, "Applied").await.map(drop)
}

#[tokio::test]
async fn a_list_that_hangs_for_a_workload_cluster_does_not_delay_this_clusters_nodes() -> Result<()> {
    let (management, workload) = start_cluster_pair().await?;
    management.create(&node("here", &[])).await?;
    workload.create(&node("there", &[])).await?;
    let _controller = management.start_controller(&["--workload-clusters", "--max-in-flight=1"]).await?;
    management.apply_and_wait(&machine("here", &["gpu:NoSchedule"]), "Applied").await?;
    management.apply_and_wait(&for_workload_cluster(machine("there", &["gpu:NoSchedule"])), "Applied").await?;

    let (request_offset, lists) = (
        management.request_count(),
        management.proxy.block_requests(|request| request.matches("GET", "/apis/taintsync.dev/")),
    );
    management.apply(&for_workload_cluster(machine("there", &[]))).await?;
    lists.wait_for_request().await?;
    management.edit_taints("here", Vec::clear).await?;
    management.wait_for_taints("here", &["gpu:NoSchedule"]).await?;
    let first = &management.requests_since(request_offset, "GET", "/apis/taintsync.dev/")[0];
    assert!(first.is_pending, "the Node was written only once the list had been given up");

    drop(lists);
    workload.wait_for_taints("there", &[]).await.map(drop)
}
