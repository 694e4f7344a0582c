//! Injects random faults, and checks invariants on every version of every Node.

mod workloads;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use fastrand::Rng;

use crate::harness::*;

const NODE_COUNT: usize = 6;
/// Each write of the test's own changes this annotation, so any other version of a Node is the controller's.
const STAMP: &str = "example.com/stamp";

type FaultCounts = Arc<Mutex<BTreeMap<String, usize>>>;

fn count_fault(fault_counts: &FaultCounts, fault: &str) {
    *fault_counts.lock().unwrap().entry(fault.into()).or_default() += 1;
}

fn inject_random_faults(cluster: &TestCluster, fault_counts: FaultCounts, mut random: Rng) {
    cluster.proxy.inject_faults(move |request| {
        let fault = match random.u16(..1000) {
            0..300 if request.verb == "WATCH" => Fault::Status(410),
            0..25 => Fault::DropRequest,
            25..60 if request.is_write() => Fault::DropResponse,
            60..85 => Fault::Status(500),
            85..90 => Fault::Status(429),
            90..92 => Fault::Hang,
            _ => return None,
        };
        count_fault(&fault_counts, &format!("{fault:?}"));
        Some(fault)
    });
}

fn fresh_node(name: &str, stamp: u64) -> Value {
    pooled_node(name, "p", &[STARTUP]).with(annotated(STAMP, stamp.to_string()))
}

fn member(name: &str, taints: &[&str]) -> Value {
    machine(name, taints).with(labelled("pool", "p"))
}

fn bound_pod(node: &str) -> Value {
    pod(node, "app", node).with(json!({"spec": {"terminationGracePeriodSeconds": 0}}))
}

/// Makes a random write as another client: a controller, an agent, an administrator, a kubelet or a scheduler.
async fn write_as_other_client(cluster: &TestCluster, random: &mut Rng) -> Result<()> {
    let (node, stamp) = (format!("n{}", random.usize(..NODE_COUNT)), random.u64(..));
    let removed_key = match random.u8(..20) {
        0 => {
            cluster.delete(&node_path(&node)).await?;
            return cluster.create(&fresh_node(&node, stamp)).await.map(drop);
        }
        1..6 => {
            return cluster.apply(&bound_pod(&node)).await.map(drop);
        }
        6..8 => "once".into(),
        8 => "own".into(),
        _ => format!("theirs-{}", random.u8(..3)),
    };
    let added = (removed_key.starts_with("theirs") && random.bool())
        .then(|| taint(&format!("{removed_key}={stamp}:NoSchedule")));
    let edit = async || {
        let current = cluster.get_node(&node).await?;
        let kept =
            current["spec"]["taints"].as_array().into_iter().flatten().filter(|taint| taint["key"] != removed_key);
        let patch = json!({"metadata": {"resourceVersion": current["metadata"]["resourceVersion"]}, "spec": {"taints": kept.chain(&added).collect::<Vec<_>>()}});
        cluster.patch(&node_path(&node), &patch.with(annotated(STAMP, stamp.to_string()))).await
    };
    wait_until("the competing edit succeeds", edit).await.map(drop)
}

fn base(deadly: u8) -> Value {
    pool("p", &["base:NoSchedule", "once once:NoSchedule", &format!("deadly={deadly}:NoExecute")])
        // The Pods here have no controller, so they would block a rollout with the default strategy.
        .with(json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}}))
}

fn moved_taint_group(kind: &str) -> Value {
    group(kind, "p", &["moved:NoSchedule"])
}

/// Edits a Machine, starts a rollout, or moves a taint to another kind: the new declaration first, then the old one.
async fn redeclare(cluster: &TestCluster, random: &mut Rng, declaring_kind: &mut &'static str) -> Result<()> {
    match random.u8(..10) {
        0 => cluster.apply(&base(random.u8(..3))).await.map(drop),
        1..4 => {
            let old = std::mem::replace(
                declaring_kind,
                if *declaring_kind == "MachineSet" { "MachineDeployment" } else { "MachineSet" },
            );
            cluster.apply(&moved_taint_group(declaring_kind)).await?;
            cluster.delete(&path_of(&moved_taint_group(old))).await.map(drop)
        }
        _ => {
            let own = [&[][..], &["own=1:NoSchedule"], &["own=2:NoSchedule"]][random.usize(..3)];
            cluster.apply(&member(&format!("n{}", random.usize(..NODE_COUNT)), own)).await.map(drop)
        }
    }
}

/// Checks the controller's writes, and returns their number.
fn check_writes(events: &[Value]) -> usize {
    let (mut previous, mut writes) = (HashMap::new(), 0);
    for node in events.iter().filter(|event| event["type"] != "DELETED").map(|event| &event["object"]) {
        let Some(before) = previous.insert(node["metadata"]["uid"].to_string(), node) else { continue };
        if annotation(before, STAMP) != annotation(node, STAMP) {
            continue;
        }
        writes += 1;
        let context = format!("{}: {:?} became {:?}", name(node), taints_of(before), taints_of(node));
        let theirs = |node| taints_of(node).into_iter().filter(|taint| taint.starts_with("theirs")).collect::<Vec<_>>();
        assert_eq!(theirs(node), theirs(before), "someone else's taint changed. {context}");
        for declared in ["base:NoSchedule", "moved:NoSchedule"] {
            // A joining Node gets its first taints before the consistent read; only its startup taint waits for that.
            let may_lack_it = has_taint(node, STARTUP) && !has_taint(before, declared);
            assert!(has_taint(node, declared) || may_lack_it, "a declared taint is missing. {context}");
        }
        let is_first = annotation(before, MANAGED_TAINTS).is_none();
        assert_eq!(
            has_taint(node, "once:NoSchedule"),
            is_first || has_taint(before, "once:NoSchedule"),
            "the one-time taint. {context}"
        );
    }
    writes
}

#[tokio::test]
async fn no_fault_loses_a_taint_and_all_converges_afterwards() -> Result<()> {
    let (min_fault_count, seed) =
        (super::size(60, 1000), std::env::var("TAINTSYNC_SEED").map_or(Ok(1), |seed| seed.parse())?);
    // Without the watch cache, the observer can carry on after a restart with no version missed.
    let mut cluster = TestCluster::from_control_plane(ControlPlane::start_with_flags(&["--watch-cache=false"]).await?)
        .await?
        .install_crds()
        .await?;
    let (fault_counts, mut random, mut declaring_kind) = (FaultCounts::default(), Rng::with_seed(seed), "MachineSet");
    let history = History::record(&cluster, NODES).await?;
    let names: Vec<_> = (0..NODE_COUNT).map(|index| format!("n{index}")).collect();
    cluster
        .apply_all(
            [base(0), moved_taint_group(declaring_kind)]
                .into_iter()
                .chain(names.iter().flat_map(|name| [member(name, &[]), fresh_node(name, 0)])),
        )
        .await?;
    let (kubeconfig, mut other_client_random) = (cluster.write_proxied_kubeconfig()?, random.fork());
    let mut controller = cluster.start_controller(&[]).await?;
    inject_random_faults(&cluster, fault_counts.clone(), random.fork());

    let total = || fault_counts.lock().unwrap().values().sum::<usize>();
    let mut disruption_count = 0;
    while total() < min_fault_count {
        let request_offset = cluster.request_count();
        tokio::try_join!(
            write_as_other_client(&cluster, &mut other_client_random),
            redeclare(&cluster, &mut random, &mut declaring_kind)
        )?;
        // A fault in its very first requests makes it exit, as any failure to start does.
        if controller.ensure_running().is_err() {
            assert_contains(&controller.log(), "cannot look for the CRD");
            controller = cluster.spawn_controller(&kubeconfig, &[])?;
        }
        if cluster.request_count() == request_offset {
            // This is a rate limit, which keeps the writers from getting far ahead of a controller in backoff.
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        if total() / 10 > disruption_count {
            disruption_count += 1;
            let disruption =
                ["broken watches", "SIGKILL", "API server restart", "broken watches", "SIGKILL", "broken watches"]
                    [disruption_count % 6];
            count_fault(&fault_counts, disruption);
            match disruption {
                "SIGKILL" => {
                    controller.kill();
                    controller = cluster.spawn_controller(&kubeconfig, &[])?;
                }
                "broken watches" => cluster.proxy.disconnect_watches(),
                _ => cluster.control_plane_mut().restart_api_server().await?,
            }
        }
    }

    cluster.proxy.clear_faults();
    if controller.wait_for_log("ready").await.is_err() {
        controller = cluster.start_controller(&[]).await?;
    }
    cluster.apply_and_wait(&base(8), "Applied").await.with_context(|| controller.log())?;
    // A write whose response is lost can start one extra drain, so the limit is exact only after the faults end.
    cluster.apply_all(names.iter().map(|name| bound_pod(name))).await?;
    let fault_free_history = History::record(&cluster, NODES).await?;
    cluster.apply_and_wait(&base(9), "Applied").await.with_context(|| controller.log())?;
    assert_eq!(fault_free_history.get_max_draining_count(|_| true).await?, 1);
    for name in &names {
        let own = cluster.get(&path_of(&member(name, &[]))).await?["spec"]["taints"][0]["value"].clone();
        let expected = ["base:NoSchedule".into(), "deadly=9:NoExecute".into(), "moved:NoSchedule".to_owned()];
        let expected: Vec<_> =
            expected.into_iter().chain(own.as_str().map(|value| format!("own={value}:NoSchedule"))).collect();
        cluster
            .wait_for_object(&node_path(name), |node| {
                let mut ours: Vec<_> = taints_of(node)
                    .into_iter()
                    .filter(|taint| !taint.starts_with("theirs") && !taint.starts_with("once"))
                    .collect();
                ours.sort();
                ours == expected
            })
            .await?;
    }
    let events = history.get_events().await?;
    let writes = check_writes(&events);
    println!(
        "{} faults: {:?}\n{} versions of Nodes, {writes} by the controller",
        total(),
        fault_counts.lock().unwrap(),
        events.len()
    );
    assert!(writes > NODE_COUNT);
    Ok(())
}
