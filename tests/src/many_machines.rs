//! With many Machines, a consistent read lists only those of the affected Node.

use crate::harness::*;

#[tokio::test]
async fn a_taint_that_moves_to_a_renamed_machine_stays_while_their_watch_lags() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let _controller = cluster.start_controller(&[]).await?;
    let history = History::record(&cluster, NODES).await?;
    cluster.create_many((0..40).map(|index| machine(&format!("other-{index}"), &[]))).await?;
    cluster.apply_all([machine("a", &[]), pooled_node("a", "p", &[STARTUP])]).await?;
    cluster.apply_and_wait(&pool("p", &["moved:NoSchedule"]), "Applied").await?;
    cluster.wait_for_taints("a", &["moved:NoSchedule"]).await?;
    cluster.wait_until_idle().await?;

    let lag = cluster.proxy.block_requests(|request| request.verb == "WATCH" && request.path.ends_with("/machines"));
    let renamed = machine("a", &["moved:NoSchedule"]).with(json!({"metadata": {"name": "renamed"}}));
    cluster.apply(&renamed).await?;
    cluster.apply_and_wait_for_message(&pool("p", &[]), "AmbiguousNode", &["Machine/a and Machine/renamed"]).await?;
    drop(lag);
    cluster.delete(&path_of(&machine("a", &[]))).await?;
    cluster.wait_for_reason(&renamed, "Applied").await?;
    let lists = history.get_initialized_taint_lists("a").await?;
    assert!(lists.iter().skip_while(|list| list.is_empty()).eq(["moved:NoSchedule"]), "{lists:?}");
    Ok(())
}
