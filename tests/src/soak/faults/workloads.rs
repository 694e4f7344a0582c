//! Rollouts move real workloads between two halves of a cluster, while requests fail and controllers are killed during
//! drains.

use std::{cell::RefCell, path::PathBuf};

use chrono::{DateTime, Utc};
use fastrand::Rng;

use super::{FaultCounts, count_fault, inject_random_faults};
use crate::harness::{shared_cluster::SharedCluster, test_case::TestCase, *};

const NO_EXECUTE: &str = "deadly:NoExecute";
const POOLS: &str = "/apis/taintsync.dev/v1beta2/machinepools";
const HALVES: [[&str; 2]; 2] = [["a", "b"], ["c", "d"]];
const FLAGS: [&str; 4] = [
    "--leader-elect",
    "--leader-elect-lease-duration=3s",
    "--leader-elect-renew-deadline=2s",
    "--leader-elect-retry-period=200ms",
];

/// Two replicas of the controller.
struct Replicas<'a> {
    case: &'a TestCase,
    kubeconfig: PathBuf,
    processes: RefCell<Vec<Process>>,
}

impl Replicas<'_> {
    /// Restarts the replicas that have exited. A fault in its first requests makes one exit, like any startup failure.
    fn restart_exited(&self) -> Result<()> {
        let mut processes = self.processes.borrow_mut();
        processes.retain_mut(|process| {
            let is_running = process.ensure_running().is_ok();
            assert!(is_running || !process.log().contains("ready"), "it crashed: {}", process.log());
            is_running
        });
        while processes.len() < 2 {
            processes.push(self.case.spawn_controller(&self.kubeconfig, &FLAGS)?);
        }
        Ok(())
    }

    fn kill_the_leader(&self) {
        self.processes.borrow_mut().retain(|process| {
            let log = process.log();
            log.rfind("leading") <= log.rfind("lost the Lease")
        });
    }

    /// Waits until `predicate` is true, and keeps two replicas running.
    async fn run_until(&self, description: &str, predicate: impl AsyncFn() -> bool) -> Result<()> {
        wait_until(description, async || {
            self.restart_exited()?;
            forget_abandoned_evictions(self.case).await?;
            ensure!(predicate().await, "the pool has {}", self.case.get(POOLS).await?["items"][0]["status"]);
            Ok(())
        })
        .await
    }
}

/// An eviction whose client disconnects can stay in the PDB's `disruptedPods` although the Pod is not deleted.
/// Kubernetes removes the entry after two minutes; this removes it after five seconds.
async fn forget_abandoned_evictions(case: &TestCase) -> Result<()> {
    let path = path_of(&pdb("guarded-pdb", 0).with(in_namespace(&case.name)));
    for (pod, since) in case.get(&path).await?["status"]["disruptedPods"].as_object().into_iter().flatten() {
        let since: DateTime<Utc> = since.as_str().unwrap().parse()?;
        if (Utc::now() - since).num_seconds() > 5 {
            case.patch(&format!("{path}/status"), &json!({"status": {"disruptedPods": {pod: null}}})).await?;
        }
    }
    Ok(())
}

async fn is_applied(case: &TestCase, pool: &Value) -> bool {
    case.get(&path_of(pool)).await.is_ok_and(|pool| reason(&pool) == Some("Applied"))
}

#[tokio::test]
async fn no_fault_violates_a_pdb_or_disrupts_two_pods_of_a_workload() -> Result<()> {
    let (rounds, seed) =
        (crate::soak::size(2, 30), std::env::var("TAINTSYNC_SEED").map_or(Ok(1), |seed| seed.parse())?);
    let (shared, fault_counts, mut random) =
        (SharedCluster::start().await?, FaultCounts::default(), Rng::with_seed(seed));
    let case = shared.create_test_case().await?;
    case.create_nodes(&[], HALVES.as_flattened()).await?;
    // Each workload with its minimum number of Ready Pods.
    let apps = [
        (case.deploy_workload(deployment("guarded", 5), &["a", "a", "a", "b", "b"]).await?, 3),
        (case.deploy_workload(deployment("web", 4), &["a", "a", "b", "b"]).await?, 3),
        (case.deploy_workload(stateful_set("db", 3), &["a", "a", "b"]).await?, 2),
    ];
    case.create_pdb("guarded", 3).await?;
    let replicas =
        Replicas { case: &case, kubeconfig: case.write_proxied_kubeconfig()?, processes: RefCell::default() };
    inject_random_faults(&case, fault_counts.clone(), random.fork());

    for round in 0..rounds {
        let (half, max_evicting_nodes) = (round % 2, random.usize(1..=2));
        let pool = case.label_extra_pool(&format!("half-{half}"), &HALVES[half], &[NO_EXECUTE]).await?;
        case.apply(&pool.clone().with(json!({"spec": {"rollout": {"maxEvictingNodes": max_evicting_nodes}}}))).await?;
        for disruption in [["failover", "restart"][(round + round / 2) % 2], "broken watches"] {
            let expected = case.count_evictions("") + random.usize(1..=4);
            replicas
                .run_until("a drain is in progress", async || {
                    case.count_evictions("") >= expected || is_applied(&case, &pool).await
                })
                .await?;
            count_fault(&fault_counts, disruption);
            match disruption {
                "failover" => replicas.kill_the_leader(),
                "restart" => replicas.processes.borrow_mut().clear(),
                _ => case.proxy.disconnect_watches(),
            }
        }
        // A request that hangs takes 20 seconds, so a single wait for the whole rollout could time out.
        while !is_applied(&case, &pool).await {
            let evicted = case.count_evictions("");
            replicas
                .run_until("the rollout makes progress", async || {
                    case.count_evictions("") > evicted || is_applied(&case, &pool).await
                })
                .await?;
        }
        for (app, min_ready) in &apps {
            let (app_name, lowest) = (name(&app.object), app.get_min_ready_count().await?);
            assert!(lowest >= *min_ready, "{app_name} fell to {lowest} Ready Pods in round {round}");
            let has_moved = |pod: &Value| HALVES[1 - half].iter().any(|node| node_of(pod) == case.full_name(node));
            case.wait_for_case_pods(app_name, app.pods.len(), |pod| is_ready(pod) && has_moved(pod)).await?;
        }

        case.delete(&path_of(&pool)).await?;
        for node in HALVES[half] {
            let is_open = async || case.get_taints(&case.full_name(node)).await.is_ok_and(|taints| taints.is_empty());
            replicas.run_until("the Node has no taints", is_open).await?;
        }
    }
    println!("{} evictions, with {:?}", case.count_evictions(""), fault_counts.lock().unwrap());
    Ok(())
}
