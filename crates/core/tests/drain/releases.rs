//! When a draining Node accepts Pods again.

use serde_json::json;
use taintsync_core::{
    drain::EvictionOutcome,
    model::{Declaration, DeclarationState, FreezeCause},
    reconcile::patch::{Precondition, build_patch},
};

use crate::cluster::{NONE, READY, TestCluster, build_pdb, owned_by, team_pool, tolerating, unschedulable};

/// Evicts `name` from Node a, whose replacement is unschedulable for `seconds` and then returns as `returned`.
fn fail_replacement(cluster: &mut TestCluster, name: &str, returned: &str, seconds: i64) {
    cluster.delete_pod(name);
    cluster.set_pod(returned, "", &unschedulable());
    cluster.run();
    assert_eq!((cluster.run_after(seconds - 1).len(), cluster.is_draining("a")), (0, true));
    assert_eq!((cluster.run_after(1).len(), cluster.is_draining("a"), cluster.is_tainted("a")), (0, false, false));
    cluster.assert_status("a", "Blocked", "cannot be scheduled: no room");
    cluster.set_pod(returned, "a", &READY);
}

#[test]
fn an_unschedulable_replacement_gets_its_node_back_and_its_workload_backs_off_everywhere() {
    let mut cluster = TestCluster::with_two_replicas();
    assert_eq!(cluster.run(), ["web-1"]);
    fail_replacement(&mut cluster, "web-1", "web-3", 60);
    cluster.restart();
    assert_eq!(cluster.run_after(3599), NONE);
    cluster.assert_status("b", "Blocked", "not evicted again until 2026-01-01T01:01:00Z");
    assert_eq!(cluster.run_after(1), ["web-3"]);

    fail_replacement(&mut cluster, "web-3", "web-4", 60);
    assert_eq!(cluster.run_after(7199), NONE);
    cluster.edit_replica_set = |view| view.revision = "2".into();
    assert_eq!(cluster.run(), ["web-4"]);
}

#[test]
fn without_the_capacity_check_a_replacement_has_until_the_deadline_and_an_edit_ends_the_backoff() {
    let mut cluster = TestCluster::new(json!({"capacityCheck": "Disabled"}), &[("web-1", "a", READY)]);
    cluster.delete_node("spare");
    assert_eq!(cluster.run(), ["web-1"]);
    fail_replacement(&mut cluster, "web-1", "web-2", 600);
    assert_eq!(cluster.run(), NONE);
    cluster.declare(team_pool(json!({"capacityCheck": "Disabled", "progressDeadlineSeconds": 900})));
    assert_eq!(cluster.run(), ["web-2"]);
}

#[test]
fn a_pod_that_is_rescheduled_to_the_same_node_is_not_evicted_again() {
    let tolerant = json!({"spec": {"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]}});
    for (strategy, is_tainted) in [("Paced", false), ("BudgetsOnly", true)] {
        let pods = [("web-1", "a", tolerant.clone()), ("db-1", "b", READY)];
        let mut cluster = TestCluster::new(json!({"strategy": strategy}), &pods);
        assert_eq!(cluster.run(), ["web-1"]);
        cluster.delete_pod("web-1");
        cluster.set_pod("web-2", "a", &tolerant);
        assert_eq!((cluster.run(), cluster.is_tainted("a")), (vec!["db-1".into()], is_tainted));
        if !is_tainted {
            cluster.assert_status("a", "Blocked", "was rescheduled to this Node");
        }
    }
}

#[test]
fn a_node_is_reopened_until_a_daemon_set_has_its_new_pod() {
    let mut daemon = tolerating("team");
    daemon["metadata"] = owned_by("apps/v1", "DaemonSet")["metadata"].clone();
    for new_pod in [Some("csi-2"), None] {
        let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY), ("csi-1", "a", daemon.clone())]);
        cluster.pdbs = vec![build_pdb("web", 0, 1)];
        cluster.run();
        cluster.reply(&EvictionOutcome::RefusedByPdb);
        cluster.delete_pod("csi-1");
        cluster.run();
        assert_eq!((cluster.run_after(59).len(), cluster.is_draining("a")), (0, false));
        new_pod.inspect(|name| cluster.set_pod(name, "a", &daemon));
        assert_eq!(cluster.run_after(new_pod.is_none().into()), ["web-1"]);
    }
}

#[test]
fn a_pause_releases_the_node() {
    for state in [DeclarationState::Frozen(FreezeCause::Paused(team_pool(json!({})).id)), DeclarationState::DrainPaused]
    {
        let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY), ("web-2", "a", READY)]);
        assert_eq!(cluster.run(), ["web-1"]);
        cluster.declare(Declaration { state, ..team_pool(json!({})) });
        cluster.replace_pod("web-1");
        assert_eq!(cluster.run(), NONE);
        assert_eq!((cluster.is_draining("a"), cluster.get_record("a")), (false, None));
    }
}

#[test]
fn only_our_own_cordon_is_removed() {
    for was_cordoned in [false, true] {
        let mut cluster = TestCluster::new(json!({"cordon": true}), &[("web-1", "a", READY)]);
        cluster.edit_managed_fields("a", |managed| managed.is_cordoned = was_cordoned);
        assert_eq!(cluster.run(), ["web-1"]);
        assert!(cluster.get_node("a").is_cordoned && !cluster.is_draining("a"));
        cluster.replace_pod("web-1");
        cluster.restart();
        cluster.run();
        assert_eq!((cluster.is_tainted("a"), cluster.get_node("a").is_cordoned), (true, was_cordoned));
    }
}

#[test]
fn deleting_a_pods_own_pdb_is_consent_but_deleting_a_shared_one_blocks() {
    let operator = owned_by("longhorn.io/v1beta2", "InstanceManager");
    for is_shared in [false, true] {
        let mut cluster = TestCluster::with_pods(&[("im-1", "a", operator.clone())]);
        if is_shared {
            cluster.set_pod("im-2", "spare", &operator);
        }
        cluster.pdbs = vec![build_pdb("im", 0, 1)];
        cluster.run();
        cluster.reply(&EvictionOutcome::RefusedByPdb);
        cluster.pdbs.clear();
        assert_eq!((cluster.run_after(2).is_empty(), cluster.is_draining("a")), (is_shared, !is_shared));
    }
}

#[test]
fn a_backoff_outlives_the_node_that_recorded_it() {
    let mut cluster = TestCluster::with_two_replicas();
    assert_eq!(cluster.run(), ["web-1"]);
    fail_replacement(&mut cluster, "web-1", "web-3", 60);
    cluster.run();
    cluster.delete_node("a");
    cluster.set_pod("web-3", "spare", &READY);
    for _ in 0..2 {
        assert_eq!(cluster.run(), NONE);
        cluster.assert_status("b", "Blocked", "is not evicted again until");
        cluster.restart();
    }
}

#[test]
fn a_patch_of_a_queued_node_fails_if_a_drain_has_started_meanwhile() {
    let mut cluster = TestCluster::with_two_replicas();
    cluster.run();
    let queued = cluster.index.node("b").unwrap();
    let patch = build_patch(queued, &queued.managed, Precondition::ManagedFields);
    let expected = json!({"op": "test", "path": "/metadata/annotations/taintsync.dev~1turn", "value": null});
    assert!(patch.as_array().unwrap().contains(&expected), "{patch}");
}
