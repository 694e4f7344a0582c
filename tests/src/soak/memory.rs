use futures::{StreamExt, TryStreamExt};

use crate::harness::*;

const ROUNDS: usize = 10;
/// A leak first fills what was freed after the start, which is up to 1 MiB. Even so, in the brief run, 1 KiB for each
/// declaration adds up to more than this.
const MAX_GROWTH_KIB: u32 = 256;

/// Makes `count` changes, and waits until the controller is idle after each `batch`. Otherwise a backlog would raise
/// its memory as a leak does.
async fn apply_in_batches(
    cluster: &TestCluster,
    count: usize,
    batch: usize,
    change: impl AsyncFn(usize) -> Result<Value>,
) -> Result<()> {
    for first in (0..count).step_by(batch) {
        let changes = futures::stream::iter((first..count).take(batch)).map(|index| change(index));
        changes.buffer_unordered(4).try_for_each(async |_| Ok(())).await?;
        cluster.wait_until_idle().await?;
    }
    Ok(())
}

#[tokio::test]
async fn memory_does_not_grow_while_nodes_change_and_declarations_are_created_and_deleted() -> Result<()> {
    let (updates, declarations) = (super::size(2_000, 100_000) / ROUNDS, super::size(1_700, 10_000) / ROUNDS);
    let cluster = TestCluster::disposable().await?;
    cluster
        .apply_all(
            (0..50).map(|index| pooled_node(&format!("n{index}"), "p", &[])).chain([pool("p", &["gpu:NoSchedule"])]),
        )
        .await?;
    let mut controller = cluster.spawn_controller(
        &cluster.control_plane().write_kubeconfig(&cluster.control_plane().kubeconfig())?,
        &["--workload-clusters"],
    )?;
    controller.wait_for_log("ready").await?;
    // More than 1 KiB of taints, so that keeping a deleted declaration is such a leak.
    let taints: Vec<_> = (0..10).map(|index| format!("k{index:0>60}={index:0>60}:NoSchedule")).collect();
    let taints: Vec<_> = taints.iter().map(String::as_str).collect();
    let mut resident = Vec::new();
    for round in 0..ROUNDS {
        let update = async |index: usize| {
            cluster.patch(&node_path(&format!("n{}", index % 50)), &labelled("tick", format!("{round}-{index}"))).await
        };
        apply_in_batches(&cluster, updates, 1000, update).await?;
        let create_and_delete = async |index: usize| {
            // Every name is new: of the declaration, and of its Node or its cluster.
            let name = format!("d-{round}-{index}");
            let declaration =
                machine(&name, &taints).with(json!({"spec": {"clusterName": (index % 10 == 9).then_some(&name)}}));
            cluster.apply_all([declaration.clone(), node(&name, &[STARTUP])]).await?;
            cluster.delete(&path_of(&declaration)).await?;
            cluster.delete(&node_path(&name)).await
        };
        apply_in_batches(&cluster, declarations, 43, create_and_delete).await?;
        resident.push(controller.read_memory_kib("RssAnon").context("it has exited")?);
    }
    println!("anonymous memory after each round, in KiB: {resident:?}");
    // The first rounds fill the buffers. A burst can raise one of the last two figures, but a leak raises both.
    let growth = resident[ROUNDS - 2].min(resident[ROUNDS - 1]).saturating_sub(resident[2]);
    assert!(growth < MAX_GROWTH_KIB, "{resident:?}");
    Ok(())
}
