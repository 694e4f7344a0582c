//! One-time taints that are lifted when the Node is ready.

mod cost;
mod drivers;
mod reporting;
mod rules;
mod takeover;

use crate::harness::{
    shared_cluster::{SharedCluster, run_test_cases},
    test_case::TestCase,
    *,
};

const KEY: &str = "example.com/driver-pending";
const PENDING: &str = "example.com/driver-pending:NoSchedule";
const ONCE: &str = "once example.com/driver-pending:NoSchedule";

/// Sets the `lift` entries of a declaration of any kind.
fn with_lift(declaration: Value, entries: &Value) -> Value {
    let spec = json!({"spec": {"lift": entries}});
    let patch = if declaration["kind"] == "Machine" { spec } else { in_template(spec) };
    declaration.with(patch)
}

fn lifting_when(declaration: Value, when: &Value) -> Value {
    with_lift(declaration, &json!([{"key": KEY, "when": when}]))
}

/// The test case's pool, with a one-time taint that waits for a DaemonSet of the test case.
fn pool_waiting_for(case: &TestCase, daemon_set: &str) -> Value {
    lifting_when(case.pool(&[ONCE]), &json!({"daemonSetReady": {"namespace": case.name, "name": daemon_set}}))
}

/// A DaemonSet that tolerates the taint. Its Pods are not Ready until a test says so.
fn driver(name: &str) -> Value {
    daemon_set(name).with(in_template(tolerating_keys(&[KEY]).with(PodState::Unready.annotation())))
}

/// Adds Node `a` to a pool that waits for the DaemonSet `installer`. Returns the DaemonSet's Pod, which is not Ready.
async fn join_node(case: &TestCase) -> Result<Value> {
    case.deploy_daemon_set(driver("installer")).await?;
    case.apply(&pool_waiting_for(case, "installer")).await?;
    case.create(&case.pool_node("a", &[STARTUP])).await?;
    case.wait_for_node_taints("a", &[PENDING]).await?;
    Ok(case.wait_for_unready_pods("installer", 1).await?.remove(0))
}

async fn add_taint_manually(case: &TestCase) -> Result<()> {
    case.edit_taints(&case.full_name("a"), |taints| taints.push(taint(PENDING))).await.map(drop)
}

/// Waits until the controller is idle, and fails if Node `a` has lost the taint.
async fn assert_not_lifted(case: &TestCase) -> Result<()> {
    case.wait_until_idle().await?;
    ensure!(has_taint(&case.get_node(&case.full_name("a")).await?, PENDING), "the taint was lifted too early");
    Ok(())
}
