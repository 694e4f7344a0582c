//! The `declared-by` annotation cannot be parsed, or is inconsistent with the managed taints.

use taintsync_api::names::DECLARED_BY;

use crate::harness::*;

const GPU: &str = "gpu:NoSchedule";

#[tokio::test]
async fn a_corrupt_declared_by_removes_nothing_sets_no_one_time_taint_and_is_repaired() -> Result<()> {
    let cluster = TestCluster::new().await?;
    let corrupt_values = ["", "garbage", "v1 @=,=@", "v999 from the future", "{\"a\": [<&>"];
    let names: Vec<_> = (0..corrupt_values.len()).map(|index| format!("n{index}")).collect();
    cluster.apply_all(names.iter().map(|name| pooled_node(name, "p", &[]))).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &[GPU, "unaccounted:NoSchedule"]), "Applied").await?;
    drop(controller);

    // Without the annotation, it is unknown whether the second taint was removed from the pool or is an orphan.
    cluster.apply(&pool("p", &[GPU, "once driver:NoSchedule"])).await?;
    for (name, corrupt_value) in names.iter().zip(corrupt_values) {
        cluster.patch(&node_path(name), &annotated(DECLARED_BY, corrupt_value)).await?;
    }
    let history = History::record(&cluster, NODES).await?;
    let controller = cluster.start_controller(&[]).await?;
    cluster.wait_for_reason(&pool("p", &[]), "Applied").await?;
    cluster.wait_until_idle().await?;
    for (name, corrupt_value) in names.iter().zip(corrupt_values) {
        assert_eq!(
            history.get_taint_lists(name).await?,
            ["gpu:NoSchedule unaccounted:NoSchedule"],
            "{corrupt_value:?}"
        );
        assert!(
            annotation(&cluster.get_node(name).await?, DECLARED_BY).is_some_and(|now| now != corrupt_value),
            "{corrupt_value:?}"
        );
    }

    drop(controller);
    let request_offset = cluster.request_count();
    let _controller = cluster.start_controller(&[]).await?;
    cluster.wait_until_idle().await?;
    assert_eq!(cluster.writes_since(request_offset), [""; 0]);
    cluster.apply(&pool("p", &[])).await?;
    for name in &names {
        cluster.wait_for_object(&node_path(name), |node| !has_taint(node, GPU)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_declared_by_that_is_corrupted_or_removed_at_runtime_is_repaired() -> Result<()> {
    let cluster = TestCluster::new().await?;
    cluster.create(&pooled_node("a", "p", &[])).await?;
    let _controller = cluster.start_controller(&[]).await?;
    cluster.apply_and_wait(&pool("p", &[GPU]), "Applied").await?;
    let (history, before) = (History::record(&cluster, NODES).await?, cluster.get_node("a").await?);
    let valid = annotation(&before, DECLARED_BY).context("the pool is Applied, but the Node has no declared-by")?;
    for corrupt_value in [json!("garbage"), json!(valid[..valid.len() / 2]), Value::Null] {
        cluster.patch(&node_path("a"), &annotated(DECLARED_BY, corrupt_value)).await?;
        cluster.wait_for_object(&node_path("a"), |node| annotation(node, DECLARED_BY) == Some(valid)).await?;
    }
    assert_eq!(history.get_taint_lists("a").await?, [GPU]);
    Ok(())
}
