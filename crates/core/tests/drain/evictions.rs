//! When an eviction is requested, and in which order.

use serde_json::json;
use taintsync_api::{Effect, MachineTaint};
use taintsync_core::{drain::EvictionOutcome, index::WorkloadObject};

use crate::cluster::{NONE, READY, TestCluster, build_pdb, build_pool, owned_by, parse, team_pool};

#[test]
fn a_pdb_that_our_eviction_has_closed_is_not_asked() {
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY), ("web-2", "a", READY)]);
    cluster.pdbs = vec![build_pdb("web", 1, 1)];
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.replace_pod("web-1");
    assert_eq!(cluster.run(), NONE, "the watch has not delivered the PDB's new status");
    cluster.pdbs = vec![build_pdb("web", 0, 2)];
    assert_eq!(cluster.run_after(10), NONE);
    cluster.pdbs = vec![build_pdb("web", 1, 3)];
    assert_eq!(cluster.run(), ["web-2"]);
}

#[test]
fn any_other_closed_pdb_is_asked_for_each_pod_at_once_and_then_with_backoff() {
    let operator = owned_by("example.com/v1", "Broker");
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", operator.clone()), ("web-2", "a", operator)]);
    cluster.pdbs = vec![build_pdb("web", 0, 1)];
    assert_eq!(cluster.run(), ["web-1", "web-2"]);
    let retry_seconds = (1..=300).filter(|_| {
        cluster.reply(&EvictionOutcome::RefusedByPdb);
        !cluster.run_after(1).is_empty()
    });
    assert_eq!(retry_seconds.collect::<Vec<_>>(), [2, 4, 6, 8, 10, 14, 21, 34, 60, 112, 172, 232, 292]);
    cluster.assert_status("a", "RollingOut", "rollout.cordon");
}

#[test]
fn an_eviction_without_an_answer_is_retried_before_any_other_pod() {
    let pods = [("web-1", "a", READY), ("web-2", "a", READY), ("web-3", "spare", READY)];
    let mut cluster = TestCluster::with_pods(&pods);
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.reply(&EvictionOutcome::Unknown("timeout".into()));
    assert_eq!(cluster.run(), NONE);
    cluster.assert_status("a", "RollingOut", "the eviction of Pod ns/web-1: timeout");
    assert_eq!(cluster.run_after(1), ["web-1"]);
}

#[test]
fn a_timed_toleration_counts_from_the_start_of_the_drain_across_a_restart_and_is_progress() {
    let timed = json!({"spec": {"tolerations": [{"key": "team", "operator": "Exists", "tolerationSeconds": 900}]}});
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", timed), ("db-1", "b", READY)]);
    assert_eq!(cluster.run(), NONE);
    assert_eq!(cluster.run_after(700), NONE);
    cluster.assert_status("a", "RollingOut", "tolerationSeconds");
    cluster.restart();
    assert_eq!(cluster.run_after(200), NONE);
    assert_eq!(cluster.run_after(1), ["web-1"]);
}

#[test]
fn a_timed_toleration_under_a_pdb_blocks_until_no_schedule_is_declared_too() {
    let timed = json!({"spec": {"tolerations": [{"key": "team", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 1}]}});
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", timed)]);
    cluster.pdbs = vec![build_pdb("web", 1, 1)];
    cluster.run();
    cluster.assert_status("a", "Blocked", "declare a NoSchedule taint too");
    let mut pool = team_pool(json!({}));
    pool.taints.push(MachineTaint::always("team", Effect::NoSchedule));
    cluster.declare(pool);
    cluster.run();
    assert_eq!(cluster.run_after(2), ["web-1"]);
}

#[test]
fn critical_pods_go_after_the_others_and_skipped_pods_with_a_pdb_last() {
    let skipped = json!({"metadata": {"labels": {"app": "log", "cluster.x-k8s.io/drain": "skip"}}});
    let critical = json!({"spec": {"priority": 2_000_001_000}});
    let mut cluster =
        TestCluster::with_pods(&[("csi-1", "a", critical), ("log-1", "a", skipped), ("web-1", "a", READY)]);
    cluster.pdbs = vec![build_pdb("log", 1, 1)];
    for name in ["web-1", "csi-1", "log-1"] {
        assert_eq!(cluster.run(), [name]);
        cluster.reply(&EvictionOutcome::Evicted);
        assert_eq!(cluster.run(), NONE, "Pod {name} is still terminating");
        cluster.replace_pod(name);
    }
}

#[test]
fn the_taint_waits_for_a_terminating_pod_until_its_deadline() {
    for (volumes, seconds) in [(json!([]), 30), (json!([{"persistentVolumeClaim": {"claimName": "data"}}]), 90)] {
        let mut cluster = TestCluster::with_pods(&[("db-1", "a", READY)]);
        assert_eq!(cluster.run(), ["db-1"]);
        cluster.replace_pod("db-1");
        let metadata = json!({"deletionTimestamp": "2026-01-01T00:00:30Z"});
        cluster.set_pod(
            "db-1",
            "a",
            &json!({"metadata": metadata, "spec": {"volumes": volumes}, "status": {"phase": "Failed"}}),
        );
        for (seconds, is_tainted) in [(seconds - 1, false), (1, true)] {
            cluster.run_after(seconds);
            assert_eq!(cluster.is_tainted("a"), is_tainted, "{volumes}");
        }
    }
}

#[test]
fn the_taint_waits_at_most_five_minutes_for_a_volume_in_use() {
    let mut cluster = TestCluster::with_pods(&[("db-1", "a", READY)]);
    let volume =
        json!({"metadata": {"name": "pv"}, "spec": {"csi": {"driver": "csi.example.com", "volumeHandle": "1"}}});
    cluster.other_objects.push(WorkloadObject::Volume(parse(volume)));
    cluster.edit_node("a", |node| node.volumes_in_use = ["kubernetes.io/csi/csi.example.com^1".into()].into());
    cluster.run();
    cluster.replace_pod("db-1");
    cluster.run();
    cluster.run_after(299);
    cluster.assert_status("a", "RollingOut", "csi.example.com^1 to be unmounted");
    cluster.run_after(1);
    assert!(cluster.is_tainted("a"));
}

#[test]
fn evictions_that_hang_leave_capacity_for_another_pool() {
    let names = ["c-1", "d-1", "e-1", "f-1", "g-1", "h-1"];
    let mut cluster =
        TestCluster::with_pods(&[&names.map(|name| (name, "a", READY))[..], &[("web-1", "b", READY)]].concat());
    cluster.edit_node("b", |node| node.labels = [("pool".into(), "solo".into())].into());
    assert_eq!(cluster.run(), names[..4]);
    cluster.declare(build_pool("solo", "solo", json!({})));
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.reply(&EvictionOutcome::Evicted);
    assert_eq!(cluster.run(), names[4..]);
}
