//! A Node is drained before it gets a NoExecute taint, so that its workloads stay available.

mod availability;
mod beside;
mod blockers;
mod capacity;
mod cost;
mod fixtures;
mod independence;
mod new_nodes;
mod operators;
mod pdbs;
mod permissions;
mod placement;
mod queue;
mod release;
mod reporting;
mod rescheduling;
mod restarts;
mod reverts;
mod scheduler_agreement;
mod strategies;
mod upgrade;
mod workloads;

use std::time::{Duration, Instant};

use taintsync_api::names::{DRAIN_STATE, PENDING_TAINT};

use self::fixtures::*;
use crate::harness::{
    shared_cluster::{SharedCluster, run_test_cases},
    test_case::{TestCase, Workload},
    *,
};

const NO_EXECUTE: &str = "deadly:NoExecute";
const STAND_IN_INTERVAL: Duration = Duration::from_millis(200);

/// Declares the taint, and asserts that `pod` keeps Node `a` queued and is named in the message, which it returns.
async fn assert_blocked_by(case: &TestCase, pod: &Value) -> Result<String> {
    let parts = [&case.full_name("a"), name(pod)];
    let message = case.apply_and_wait_for_message(&case.pool(&[NO_EXECUTE]), "Blocked", &parts).await?;
    case.wait_for_node_taints("a", &[QUEUED]).await?;
    case.assert_running(std::slice::from_ref(pod)).await?;
    ensure!(!case.has_ever_had_taint("a", DRAINING).await?, "a blocked Node started a drain");
    ensure!(case.eviction_requests("").is_empty(), "an eviction was requested on a blocked Node");
    Ok(message)
}

/// Asserts that `plan --fail-on=blocked` fails for the pool's taint, and that its output contains `cause`.
async fn assert_plan_is_blocked(case: &TestCase, cause: &str) -> Result<()> {
    let pool = case.pool(&[NO_EXECUTE]).to_string();
    let output = case.run_taintsync(&["plan", "-f", "-", "--fail-on=blocked"], &pool).await?;
    // The other test cases' rollouts follow under this heading.
    let own_changes = output.stdout.split("== Already").next().unwrap_or_default();
    ensure!(output.code == 3 && own_changes.contains(cause), "the plan is not blocked by {cause}: {output:?}");
    Ok(())
}

/// Waits until the pool is `Applied`, and asserts that `nodes` have the taint and no drain state.
async fn wait_until_applied(case: &TestCase, nodes: &[&str]) -> Result<()> {
    case.wait_for_message(&case.pool(&[]), "Applied", &[]).await?;
    for node in nodes {
        let node = case.get_node(&case.full_name(node)).await?;
        let is_done = has_taint(&node, NO_EXECUTE) && !has_taint(&node, QUEUED) && !has_taint(&node, DRAINING);
        ensure!(is_done, "Applied, but {} has {:?}", name(&node), taints_of(&node));
        let state = annotation(&node, DRAIN_STATE);
        ensure!(state.is_none(), "Applied, but {} has the drain state {state:?}", name(&node));
    }
    Ok(())
}

/// Declares the taint, and calls [`wait_until_applied`].
async fn run_rollout(case: &TestCase, nodes: &[&str]) -> Result<()> {
    case.apply(&case.pool(&[NO_EXECUTE])).await?;
    wait_until_applied(case, nodes).await
}

/// Waits until the controller is idle, and asserts that `node` is draining and has never had the taint.
async fn assert_still_draining(case: &TestCase, node: &str) -> Result<()> {
    case.wait_until_idle().await?;
    ensure!(!case.has_ever_had_taint(node, NO_EXECUTE).await?, "Node {node} was tainted too early");
    let current = case.get_node(&case.full_name(node)).await?;
    ensure!(has_taint(&current, DRAINING), "Node {node} is not draining: it has {:?}", taints_of(&current));
    Ok(())
}

/// Waits until `count` Pods of `app` are Ready on `node`, and returns them.
async fn wait_for_ready_pods_on(case: &TestCase, app: &str, count: usize, node: &str) -> Result<Vec<Value>> {
    case.wait_for_case_pods(app, count, |pod| is_ready(pod) && node_of(pod) == case.full_name(node)).await
}

/// Waits until no Pod of `app` is bound to `node`, not even a terminating one.
async fn wait_until_deleted_from(case: &TestCase, app: &str, node: &str) -> Result<()> {
    case.wait_for_case_pods(app, 0, |pod| node_of(pod) == case.full_name(node)).await.map(drop)
}

/// Runs `test`, and meanwhile calls `reconcile` every `interval`, as a stand-in for another controller.
async fn run_with_stand_in(
    interval: Duration,
    mut reconcile: impl AsyncFnMut() -> Result<()>,
    test: impl Future<Output = Result<()>>,
) -> Result<()> {
    let stand_in = async {
        loop {
            reconcile().await.context("the stand-in failed")?;
            tokio::time::sleep(interval).await;
        }
    };
    tokio::select! {
        result = test => result,
        result = stand_in => result,
    }
}
