//! The time until a rollout's first eviction in a large cluster, which includes filling the controller's Pod cache. No
//! workload controller or kubelet runs, so the first drain never finishes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use serde_json::{Value, json};
use taintsync_api::names::DRAIN_STATE;
use taintsync_testbed::{
    ApiClient,
    cluster_api::owned_by,
    objects::{
        MergePatch, PODS, annotated, deployment, in_template, is_terminating, labelled, name, node_of, node_path, pod,
        pool, replica_set,
    },
};

use super::{
    all_nodes::IDLE_PERIOD,
    benchmark_cluster::{node_name, realistic_node},
    measure::{
        Samples, format_mebibytes, print_row, read_peak_memory, run_concurrently, time_fetch, wait_until_cpu_idle,
    },
};
use crate::program::Program;

/// The number of Nodes in the cluster for each one in the pool.
const NODES_PER_POOL_NODE: usize = 5;
const PODS_PER_NODE: usize = 30;
const REPLICAS: usize = 30;
const EVICTION_TIMEOUT: Duration = Duration::from_mins(10);

pub(super) async fn run(program: &Program, pool_size: usize, repeats: usize) -> Result<()> {
    let control_plane = program.start_control_plane().await?;
    let api = control_plane.admin_client().await?;
    let node_count = pool_size * NODES_PER_POOL_NODE;
    let pod_count = node_count * PODS_PER_NODE;
    run_concurrently(node_count, 8, async |index| {
        api.create(&realistic_node(&node_name(index), if index < pool_size { "p" } else { "none" }, &[])).await
    })
    .await?;
    run_concurrently(pod_count / REPLICAS, 8, async |index| create_workload(&api, index, node_count).await).await?;

    let (mut list_times, mut eviction_times, mut peak_memory) = (Samples::default(), Samples::default(), 0);
    for _ in 0..repeats {
        // A new process for each sample, since the Pod cache outlives a rollout.
        let untainted_pool = api.apply(&pool("p", &[])).await?;
        let controller = program.start_controller(&control_plane, &control_plane.kubeconfig(), &[]).await?;
        api.wait_for_reason(&untainted_pool, "Applied").await?;
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        list_times.0.push(time_fetch(&api, &["/api/v1/pods?".into()]).await?);

        let (elapsed, drained_node) = time_first_eviction(&api).await.with_context(|| controller.log())?;
        eviction_times.0.push(elapsed);
        api.wait_for_reason(&build_tainted_pool(), "RollingOut").await?;
        peak_memory = peak_memory.max(read_peak_memory(&controller)?);
        drop(controller);
        reset_rollout(&api, pool_size, &drained_node).await?;
    }
    list_times.print(&format!("one list of {pod_count} Pods"));
    eviction_times.print_with_ratio(&format!("first eviction, {node_count} Nodes"), &list_times);
    print_row("peak memory", &format_mebibytes(peak_memory));
    Ok(())
}

fn build_tainted_pool() -> Value {
    pool("p", &["deadly:NoExecute"])
}

/// Creates a Deployment, its ReplicaSet, and `REPLICAS` Ready Pods on consecutive Nodes.
async fn create_workload(api: &ApiClient, index: usize, node_count: usize) -> Result<()> {
    let (app, hash) = (format!("app-{index}"), format!("{index:010x}"));
    let requests = json!({"cpu": "100m", "memory": "128Mi"});
    let containers =
        json!({"spec": {"containers": [{"name": "app", "image": "none", "resources": {"requests": requests}}]}});
    let owner = api.create(&deployment(&app, REPLICAS).with(in_template(containers.clone()))).await?;
    let template = containers.with(labelled("pod-template-hash", &*hash));
    let owner = replica_set(&app, REPLICAS)
        .with(json!({"metadata": {"name": format!("{app}-{hash}")}}))
        .with(json!({"spec": {"selector": {"matchLabels": {"pod-template-hash": hash}}}}))
        .with(in_template(template.clone()))
        .with(owned_by(&owner));
    let template = template.with(owned_by(&api.create(&owner).await?));
    for replica in 0..REPLICAS {
        let node = node_name((index * REPLICAS + replica) % node_count);
        api.run_pod(&pod(&format!("{app}-{hash}-{replica}"), &app, &node).with(template.clone())).await?;
    }
    Ok(())
}

/// Declares a NoExecute taint. Returns the time until a Pod is terminating, and that Pod's Node.
async fn time_first_eviction(api: &ApiClient) -> Result<(Duration, String)> {
    let mut events = api.watch(PODS).await?;
    let started = Instant::now();
    api.apply(&build_tainted_pool()).await?;
    loop {
        let line = tokio::time::timeout(EVICTION_TIMEOUT, events.try_next()).await.context("no Pod was evicted")??;
        let event: Value = line.context("the watch on Pods ended")?.parse()?;
        if is_terminating(&event["object"]) {
            return Ok((started.elapsed(), node_of(&event["object"]).into()));
        }
    }
}

/// Removes the pending taints and the drain state from the pool's Nodes, and recreates the evicted Pods.
async fn reset_rollout(api: &ApiClient, pool_size: usize, drained_node: &str) -> Result<()> {
    let mut patch = annotated(DRAIN_STATE, Value::Null);
    patch["spec"] = json!({"taints": []});
    run_concurrently(pool_size, 8, async |index| api.patch(&node_path(&node_name(index)), &patch).await).await?;
    let pods = api.list(&format!("{PODS}?fieldSelector=spec.nodeName%3D{drained_node}")).await?;
    for evicted in pods.iter().filter(|pod| is_terminating(pod)) {
        api.delete(&format!("{PODS}/{}", name(evicted))).await?;
        let mut replacement = json!({"apiVersion": "v1", "kind": "Pod", "spec": evicted["spec"]});
        for field in ["name", "labels", "ownerReferences"] {
            replacement["metadata"][field] = evicted["metadata"][field].clone();
        }
        api.run_pod(&replacement).await?;
    }
    Ok(())
}
