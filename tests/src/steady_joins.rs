//! Nodes keep joining, faster than the declarations can be listed, so the controller is never idle.

use std::time::Duration;

use crate::harness::{cluster_api::provider_id, *};

/// As long as a list of a few thousand Machines takes.
const LIST: Duration = Duration::from_millis(300);
const BETWEEN_JOINS: Duration = Duration::from_millis(50);
const MAX_JOINS: usize = 400;

fn joiner(index: usize) -> String {
    format!("joiner-{index}")
}

/// Asserts that Nodes are initialized, a Node is drained and Events are written before the joins end.
async fn assert_no_starvation_during(cluster: &TestCluster, join: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    cluster.create(&pooled_node("busy", "paced", &[])).await?;
    let app = cluster.run_pod(&pod("app", "app", "busy")).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("paced", &[]), "Applied").await?;
    cluster.proxy.inject_faults(|request| request.matches("GET", "/apis/taintsync.dev/").then_some(Fault::Delay(LIST)));

    let joins = async {
        for index in 0..MAX_JOINS {
            join(index).await?;
            tokio::time::sleep(BETWEEN_JOINS).await;
        }
        anyhow::Ok(())
    };
    let awaited = std::cell::Cell::new("the first Nodes to be initialized");
    let progress = async {
        for index in 0..10 {
            cluster.wait_for_taints(&joiner(index), &["gpu:NoSchedule"]).await?;
        }
        awaited.set("a drain");
        let budgets_only = json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}});
        cluster.apply(&pool("paced", &["deadly:NoExecute"]).with(budgets_only)).await?;
        cluster.wait_for_object(&path_of(&app), is_terminating).await?;
        awaited.set("an Event");
        cluster.wait_for_event("busy", "TaintsChanged").await.map(drop)
    };
    tokio::select! {
        result = progress => result,
        result = joins => result.and_then(|()| anyhow::bail!("waited for {} through {MAX_JOINS} joins", awaited.get())),
    }
}

#[tokio::test]
async fn no_work_starves_while_nodes_keep_joining_by_a_label() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.apply(&pool("p", &["gpu:NoSchedule"])).await?;
    assert_no_starvation_during(&cluster, async |index| {
        cluster.apply_all([pooled_node(&joiner(index), "p", &[STARTUP])]).await
    })
    .await
}

#[tokio::test]
async fn no_work_starves_while_nodes_keep_joining_by_edits_to_a_provider_id_list() -> Result<()> {
    let cluster = TestCluster::new().await?;
    assert_no_starvation_during(&cluster, async |index| {
        let ids: Vec<_> = (0..=index).map(|index| provider_id(&joiner(index))).collect();
        let node = node(&joiner(index), &[STARTUP]).with(json!({"spec": {"providerID": ids[index]}}));
        let pool = pool("p", &["gpu:NoSchedule"]).with(json!({"spec": {"nodeSelector": null, "providerIDList": ids}}));
        cluster.apply_all([node, pool]).await
    })
    .await
}
