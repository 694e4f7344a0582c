//! The commands, compared with only fetching the objects that each needs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use taintsync_testbed::{
    ApiClient, ControlPlane, Process,
    cluster_api::owned_by,
    objects::{MergePatch, NODES, machine, pdb, pod, pool, replica_set, tolerating_keys},
};

use super::{
    benchmark_cluster::{node_name, realistic_node},
    measure::{Samples, format_mebibytes, print_row, run_concurrently, time_fetch},
};
use crate::program::Program;

const DECLARATIONS_PATH: &str = "/apis/taintsync.dev/v1beta2/namespaces/default";

pub(super) async fn run(program: &Program, unit: usize, repeats: usize) -> Result<()> {
    let (documents, nodes) = (unit * 10, unit * 5);
    let control_plane = program.start_control_plane().await?;
    let api = control_plane.admin_client().await?;
    let declared =
        |index| machine(&node_name(index), &["example.com/gpu=true:NoSchedule", "once example.com/driver:NoSchedule"]);
    for count in [1, documents] {
        let file = control_plane
            .directory
            .write("many.yaml", serde_saphyr::to_string_multiple(&(0..count).map(declared).collect::<Vec<_>>())?)?;
        let mut samples = Samples::default();
        for _ in 0..repeats {
            samples
                .0
                .push(time_command(program, &control_plane, &["validate", "-f", &file.to_string_lossy()]).await?.0);
        }
        samples.print(&format!("validate, {count} documents"));
    }

    run_concurrently(nodes, 8, async |index| {
        api.create(&realistic_node(&node_name(index), if index % 10 == 0 { "spare" } else { "p" }, &[])).await?;
        api.create(&declared(index)).await
    })
    .await?;
    add_workloads(&api, nodes).await?;
    let file = control_plane.directory.write("pool.yaml", pool("p", &["deadly:NoExecute"]).to_string())?;
    let all = format!("{DECLARATIONS_PATH}/machines?");
    let own =
        ["nodeName%3Dnode-1", "providerID%3Dmetal://node-1"].map(|field| format!("{all}fieldSelector=spec.{field}&"));
    let (all_nodes, budgets) = (format!("{NODES}?"), "/apis/policy/v1/poddisruptionbudgets?".to_owned());
    for (description, arguments, needs) in [
        (
            "plan",
            &["plan", "-f", &file.to_string_lossy()][..],
            vec![all.clone(), all_nodes.clone(), "/api/v1/pods?".into(), budgets],
        ),
        ("explain", &["explain", "node-1"], own.to_vec()),
        ("explain --pod", &["explain", "--pod", "default/pod-1"], vec![all.clone(), all_nodes.clone()]),
        ("status", &["status"], vec![all, all_nodes]),
    ] {
        let (mut fetching, mut samples, mut peak) = (Samples::default(), Samples::default(), 0);
        for _ in 0..repeats {
            fetching.0.push(time_fetch(&api, &needs).await?);
            let (elapsed, memory) = time_command(program, &control_plane, arguments).await?;
            samples.0.push(elapsed);
            peak = peak.max(memory);
        }
        fetching.print(&format!("{description}: fetching alone"));
        samples.print_with_ratio(&format!("{description}, {nodes} Nodes"), &fetching);
        print_row("  peak memory", &format_mebibytes(peak));
    }
    Ok(())
}

/// Creates ten Pods per Node, in workloads of 50. Some have a PDB, some match no Node outside the pool, and some have
/// no controller.
async fn add_workloads(api: &ApiClient, nodes: usize) -> Result<()> {
    const REPLICAS: usize = 50;
    run_concurrently((nodes * 10).div_ceil(REPLICAS), 8, async |number| {
        let app = format!("app-{number}");
        let owner = owned_by(&api.create(&replica_set(&app, REPLICAS)).await?);
        let patch = match number % 10 {
            0 => json!({}),
            1 => owner.with(json!({"spec": {"nodeSelector": {"pool": "p"}}})),
            _ => owner,
        };
        if number % 2 == 0 {
            api.create(&pdb(&app, REPLICAS - 1)).await?;
        }
        let patch = patch.with(tolerating_keys(&["example.com/gpu", "example.com/driver"]));
        for index in (number * REPLICAS..nodes * 10).take(REPLICAS) {
            api.create(&pod(&format!("pod-{index}"), &app, &node_name(index % nodes)).with(patch.clone())).await?;
        }
        Ok(())
    })
    .await
}

async fn time_command(program: &Program, control_plane: &ControlPlane, arguments: &[&str]) -> Result<(Duration, u32)> {
    let command = program.command(&control_plane.write_kubeconfig(&control_plane.kubeconfig())?, arguments);
    let (started, mut peak) = (Instant::now(), 0);
    let mut process = Process::start(&command, control_plane.directory.unique_path("output"))?;
    while let Some(memory) = process.read_memory_kib("VmHWM") {
        peak = memory;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let elapsed = started.elapsed();
    let expected = i32::from(arguments[0] == "plan");
    ensure!(process.wait_for_exit().await?.code() == Some(expected), "{}", process.log());
    Ok((elapsed, peak))
}
