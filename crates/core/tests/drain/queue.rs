//! Which Node drains next.

use serde_json::json;
use taintsync_core::drain::EvictionOutcome;

use crate::cluster::{NONE, READY, TestCluster, build_pdb, build_pool, owned_by, tolerating, unready};

#[test]
fn a_blocked_node_lets_others_go_ahead() {
    let bare = json!({"metadata": {"ownerReferences": []}});
    let mut cluster = TestCluster::with_pods(&[("bare-1", "a", bare), ("web-1", "b", READY)]);
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.assert_status("a", "Blocked", "Node a cannot take team:NoExecute: Pod ns/bare-1 has no controller");
    cluster.delete_pod("bare-1");
    cluster.run();
    assert!(cluster.is_tainted("a"));
}

#[test]
fn a_node_with_a_job_drains_last_and_yields_only_to_one_that_could_drain_at_once() {
    let mut cluster = TestCluster::with_pods(&[("job-1", "a", owned_by("batch/v1", "Job")), ("web-1", "b", READY)]);
    cluster.edit_node("b", |node| node.conditions = [].into());
    assert_eq!((cluster.run().len(), cluster.is_draining("a")), (0, true));
    cluster.assert_status("a", "Blocked", "belongs to a Job");

    cluster.edit_node("b", |node| node.conditions = ["Ready".into()].into());
    cluster.pdbs = vec![build_pdb("web", 0, 1)];
    assert_eq!((cluster.run().len(), cluster.is_draining("a")), (0, true));
    cluster.pdbs = vec![build_pdb("web", 1, 2)];
    assert_eq!((cluster.run(), cluster.is_draining("a")), (vec!["web-1".into()], false));
    cluster.replace_pod("web-1");
    cluster.run();
    assert!(cluster.is_tainted("b") && cluster.is_draining("a"));
}

#[test]
fn a_drain_without_progress_yields_after_its_deadline() {
    let pods = [("db-1", "a", READY), ("web-1", "b", READY)];
    let mut cluster = TestCluster::new(json!({"progressDeadlineSeconds": 100}), &pods);
    cluster.pdbs = vec![build_pdb("db", 0, 1)];
    for seconds in [0, 99] {
        assert_eq!(cluster.run_after(seconds), ["db-1"]);
        cluster.reply(&EvictionOutcome::RefusedByPdb);
    }
    cluster.edit_node("b", |node| node.conditions = [].into());
    cluster.run_after(1);
    cluster.reply(&EvictionOutcome::RefusedByPdb);
    assert!(cluster.is_draining("a"), "no other Node could drain");
    cluster.assert_status("a", "Blocked", "progressDeadlineSeconds");
    cluster.edit_node("b", |node| node.conditions = ["Ready".into()].into());
    assert_eq!((cluster.run(), cluster.is_draining("a")), (vec!["web-1".into()], false));
}

#[test]
fn a_stuck_drain_delays_no_other_group_and_is_reported_only_by_its_own() {
    let pods =
        [("web-1", "a", tolerating("urgent")), ("db-1", "a", tolerating("team")), ("api-1", "b", tolerating("team"))];
    let mut cluster = TestCluster::with_pods(&pods);
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.delete_pod("web-1");
    cluster.set_pod("web-2", "spare", &unready());
    cluster.declare(build_pool("urgent", "team", json!({})));
    assert_eq!(cluster.run(), ["db-1"]);
    cluster.replace_pod("db-1");
    assert_eq!(cluster.run(), ["api-1"]);
    assert_eq!(cluster.list_reporting_declarations("a"), ["MachinePool/team"]);
}

#[test]
fn a_node_that_is_not_ready_or_is_being_deleted_starts_no_drain() {
    let daemon = owned_by("apps/v1", "DaemonSet");
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY), ("log-1", "a", daemon), ("db-1", "b", READY)]);
    cluster.edit_node("a", |node| node.conditions = [].into());
    cluster.edit_node("b", |node| node.is_deleted = true);
    assert_eq!(cluster.run(), NONE);
    cluster.assert_status("a", "RollingOut", "Node a is not Ready");
    cluster.assert_status("b", "RollingOut", "Node b is being deleted");
    cluster.delete_pod("web-1");
    cluster.run();
    assert!(cluster.is_tainted("a"));
}

#[test]
fn a_node_that_cannot_be_written_lets_others_go_ahead() {
    let mut cluster = TestCluster::with_two_replicas();
    cluster.unwritable = Some("a");
    assert_eq!(cluster.run(), ["web-2"]);
}

#[test]
fn a_started_drain_outlasts_a_short_failure_to_write() {
    let mut cluster = TestCluster::with_two_replicas();
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.unwritable = Some("a");
    cluster.replace_pod("web-1");
    assert_eq!(cluster.run(), NONE);
    assert_eq!(cluster.run_after(31), ["web-2"]);
}
