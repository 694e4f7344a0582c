//! Workload clusters, drains, the webhooks and core.

use std::{
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use http::Request;
use serde_json::{Value, json};
use taintsync_api::{Effect, MachineTaint};
use taintsync_core::{
    Rules,
    drain::NoDrain,
    index::{ClusterIndex, NoWorkloadReader},
    model::{Declaration, NodeView},
    reconcile::{ReconcileContext, decide},
};
use taintsync_testbed::{
    ApiClient, TlsIdentity,
    cluster_api::kubeconfig_secret,
    find_free_port,
    objects::{MergePatch, machine, path_of, pod, pool},
};

use super::{
    all_nodes::IDLE_PERIOD,
    benchmark_cluster::{node_name, realistic_node},
    measure::{Samples, format_mebibytes, print_row, read_peak_memory, run_concurrently, wait_until_cpu_idle},
};
use crate::program::Program;

/// Every workload cluster is the same control plane with ten Nodes, through a separate connection.
pub(super) async fn measure_cluster_memory(program: &Program, count: usize) -> Result<()> {
    let control_plane = program.start_control_plane().await?;
    let api = control_plane.admin_client().await?;
    run_concurrently(10, 1, async |index| api.create(&realistic_node(&node_name(index), "p", &[])).await).await?;
    let controller =
        program.start_controller(&control_plane, &control_plane.kubeconfig(), &["--workload-clusters"]).await?;
    let mut peaks = Vec::new();
    for clusters in [0..1, 1..count + 1] {
        for name in clusters.map(|index| format!("cluster-{index}")) {
            api.create(&kubeconfig_secret(&name, &control_plane.kubeconfig())).await?;
            let spec = json!({"clusterName": name, "nodeSelector": {"matchLabels": {"pool": "p"}}});
            api.create(&pool(&name, &["gpu:NoSchedule"]).with(json!({"spec": spec}))).await?;
        }
        wait_until_cpu_idle(&controller, IDLE_PERIOD).await?;
        peaks.push(read_peak_memory(&controller)?);
    }
    print_row(
        &format!("memory for each of {count} more clusters"),
        &format_mebibytes(peaks[1].saturating_sub(peaks[0]) / u32::try_from(count)?),
    );
    Ok(())
}

/// Each Node has one Pod to evict, which is deleted immediately, so only the controller's overhead is measured.
pub(super) async fn measure_drain_overhead(program: &Program, nodes: usize) -> Result<()> {
    const PODS: &str = "/api/v1/namespaces/default/pods";
    let control_plane = program.start_control_plane().await?;
    let api = control_plane.admin_client().await?;
    let bystander = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    run_concurrently(nodes, 8, async |index| {
        let node = node_name(index);
        api.create(&realistic_node(&node, "p", &[])).await?;
        run_concurrently(9, 1, async |extra| {
            api.create(&pod(&format!("{node}-{extra}"), "other", &node).with(bystander.clone())).await
        })
        .await?;
        api.run_pod(&pod(&node, "app", &node)).await
    })
    .await?;
    let _controller = program.start_controller(&control_plane, &control_plane.kubeconfig(), &[]).await?;
    let mut events = api.watch(PODS).await?;
    api.apply(&pool("p", &["deadly:NoExecute"]).with(json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}})))
        .await?;
    let mut evictions = Vec::new();
    while evictions.len() < nodes {
        let event: Value = events.try_next().await?.context("the watch ended")?.parse()?;
        if event["object"]["metadata"]["deletionGracePeriodSeconds"].as_u64() > Some(0) {
            evictions.push(Instant::now());
            api.delete(&path_of(&event["object"])).await?;
        }
    }
    Samples(evictions.windows(2).map(|pair| pair[1] - pair[0]).collect())
        .print(&format!("one drain, among {} Pods", nodes * 10));
    Ok(())
}

pub(super) async fn measure_webhooks(program: &Program, objects: usize, repeats: usize) -> Result<()> {
    let (control_plane, identity, port) =
        (program.start_control_plane().await?, TlsIdentity::new()?, find_free_port()?);
    identity.write_files(&control_plane.directory)?;
    let flags =
        [format!("--webhook-port={port}"), format!("--webhook-cert-dir={}", control_plane.directory.path().display())];
    let _controller = program
        .start_controller(
            &control_plane,
            &control_plane.kubeconfig(),
            &[&flags[0], &flags[1], "--webhook-host=127.0.0.1"],
        )
        .await?;
    let api = ApiClient::new(&identity.client_config(port)).await?;
    let time = async |path: &str, request: Value, times: usize| {
        let (body, mut samples) =
            (json!({"request": request.with(json!({"uid": "1"}))}).to_string(), Samples::default());
        for _ in 0..times {
            let (request, started) = (Request::post(path).body(body.clone().into())?, Instant::now());
            let reply = api.client.request_text(request).await?;
            samples.0.push(started.elapsed());
            ensure!(
                reply.contains(r#""allowed":true"#) || reply.contains(r#""status":"Success""#),
                "the webhook request failed: {reply:.200}"
            );
        }
        Ok(samples)
    };
    let with_taints = |count: usize| {
        let taints: Vec<_> = (0..count).map(|index| format!("example.com/key-{index}=value:NoSchedule")).collect();
        machine("a", &taints.iter().map(String::as_str).collect::<Vec<_>>())
    };
    let conversion = |objects: Vec<Value>| json!({"desiredAPIVersion": "taintsync.dev/v1beta1", "objects": objects});
    for taints in [3, 64] {
        let update =
            json!({"operation": "UPDATE", "object": with_taints(taints), "oldObject": with_taints(taints - 1)});
        for (path, request) in [("/validate", update), ("/convert", conversion(vec![with_taints(taints)]))] {
            let samples = time(path, request, repeats * 200).await?;
            print_row(
                &format!("{path}, {taints} taints"),
                &format!("{:.2?}, p99 {:.2?}", samples.percentile(50), samples.percentile(99)),
            );
        }
    }
    // A stored object, with a status and `managedFields`.
    let stored = control_plane.admin_client().await?.apply(&with_taints(3)).await?;
    let stored = control_plane
        .admin_client()
        .await?
        .wait_for_object(&path_of(&stored), |machine| !machine["status"]["conditions"].is_null())
        .await?
        .with(json!({"metadata": stored["metadata"]}));
    time("/convert", conversion(vec![stored; objects]), repeats)
        .await?
        .print(&format!("/convert, a list of {objects}"));
    Ok(())
}

/// Measures one decision, including the index lookup, for a Node on which one of 64 taints changes.
pub(super) fn measure_decision(rounds: usize) -> Result<()> {
    let mut taints: Vec<_> =
        (0..64).map(|index| MachineTaint::always(format!("example.com/key-{index}"), Effect::NoSchedule)).collect();
    let (rules, now) = (Rules::default(), chrono::Utc::now());
    let node: NodeView = serde_json::from_value(realistic_node("a", "p", &[]))?;
    let node = node.with_managed_fields(
        taintsync_core::decide_for_machine(&node, &taints, &rules, now)?.update.context("nothing to write")?,
    );
    taints[32].value = Some("changed".into());
    let mut fleet = ClusterIndex::default();
    fleet.insert_declaration(Arc::new(Declaration::machine("a", taints)));
    fleet.insert_node(node.clone());
    let round = |_| {
        let started = Instant::now();
        for _ in 0..20 {
            black_box(decide(
                black_box(&node),
                &fleet.compute_desired_state(&node),
                &ReconcileContext::new(&rules, now),
                &NoWorkloadReader,
                &mut NoDrain,
            ));
        }
        started.elapsed() / 20
    };
    Samples((0..rounds).map(round).collect::<Vec<Duration>>()).print("one decision, 64 taints");
    Ok(())
}
