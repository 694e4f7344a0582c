//! A workload loses one Pod at a time, and the wait for its replacement survives everything.

use serde_json::{Value, json};
use taintsync_api::names;
use taintsync_core::{
    drain::EvictionOutcome,
    index::WorkloadObject,
    model::{Declaration, Workload, WorkloadKind, WorkloadView},
};

use crate::cluster::{NONE, READY, TestCluster, build_node, build_pdb, build_pool, parse, team_pool, unready};

#[test]
fn the_taint_is_set_once_the_pod_is_gone_and_its_replacement_is_available() {
    let mut cluster = TestCluster::with_two_replicas();
    cluster.edit_replica_set = |view| view.min_ready_seconds = 20;
    assert_eq!(cluster.run(), NONE, "no other Pod is available yet");
    assert_eq!(cluster.run_after(20), ["web-1"]);
    let disruption = r#"{"workload":"ns/ReplicaSet/web","pod":"web-1","uid":"web-1/1","keys":["team"],"groups":["team"],"before":"2026-01-01T00:00:00Z","also":["web-1/1","web-2/1"]}"#;
    let taint = r#"{"taint":"team:NoExecute","since":"2026-01-01T00:00:01Z","groups":["team"]}"#;
    assert_eq!(
        cluster.get_record("a"),
        Some(&*format!(r#"{{"v":2,"taints":[{taint}],"disruptions":[{disruption}]}}"#))
    );

    cluster.delete_pod("web-1");
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T00:00:20Z"});
    cluster.set_pod("web-3", "spare", &json!({"status": {"conditions": [ready]}}));
    assert_eq!((cluster.run_after(19).len(), cluster.is_tainted("a")), (0, false));
    cluster.assert_status("a", "RollingOut", "Pod ns/web-3 of ReplicaSet ns/web to be available");
    assert_eq!(cluster.scheduler.next_deadline(cluster.now), Some("2026-01-01T00:00:40Z".parse().unwrap()));
    assert_eq!(cluster.run_after(1), ["web-2"]);
    assert!(cluster.is_tainted("a") && cluster.get_record("a").is_none());
}

#[test]
fn workloads_move_concurrently_and_each_loses_one_pod_across_all_nodes() {
    let pods = [("web-1", "a", READY), ("web-2", "a", READY), ("web-3", "b", READY), ("db-1", "b", READY)];
    let mut cluster = TestCluster::new(json!({"maxEvictingNodes": 2}), &pods);
    assert_eq!(cluster.run(), ["web-1", "db-1"]);
    cluster.reply(&EvictionOutcome::Evicted);
    assert_eq!(cluster.run(), NONE, "the watch has not delivered the evictions");
    cluster.replace_pod("web-1");
    assert_eq!(cluster.run(), ["web-2"]);
    cluster.replace_pod("web-2");
    assert_eq!(cluster.run(), ["web-3"]);
}

#[test]
fn the_replica_sets_of_a_deployment_are_one_workload() {
    let mut cluster = TestCluster::with_pods(&[("old-1", "a", READY), ("new-1", "a", READY)]);
    cluster.edit_replica_set = |view| view.deployment = Workload::try_from("ns/Deployment/web".to_string()).ok();
    let deployment = WorkloadView { namespace: "ns".into(), name: "web".into(), replicas: 2, ..<_>::default() };
    cluster.other_objects.push(WorkloadObject::Controller(WorkloadKind::Deployment, deployment));
    assert_eq!(cluster.run(), ["new-1"]);
    cluster.replace_pod("new-1");
    assert_eq!(cluster.run(), ["old-1"]);
}

#[test]
fn each_eviction_under_a_pdb_needs_a_replacement_of_its_own() {
    let pods = [("web-1", "a", READY), ("web-2", "a", READY), ("web-3", "spare", READY)];
    let mut cluster = TestCluster::with_pods(&pods);
    for (name, disruptions_allowed, version) in [("web-1", 2, 1), ("web-2", 1, 2)] {
        cluster.pdbs = vec![build_pdb("web", disruptions_allowed, version)];
        assert_eq!(cluster.run(), [name]);
        cluster.delete_pod(name);
    }
    cluster.set_pod("web-4", "spare", &READY);
    cluster.set_pod("web-5", "spare", &unready());
    for _ in 0..2 {
        cluster.run();
        cluster.assert_status("a", "RollingOut", "Pod ns/web-5");
        cluster.restart();
    }
    cluster.set_pod("web-5", "spare", &READY);
    cluster.run();
    assert!(cluster.is_tainted("a"));
}

#[test]
fn the_readiness_of_other_pods_neither_ends_nor_prolongs_a_disruption() {
    let pods = [("web-1", "a", READY), ("web-2", "spare", READY), ("web-3", "spare", unready())];
    let mut cluster = TestCluster::with_pods(&pods);
    assert_eq!(cluster.run(), ["web-1"]);
    cluster.delete_pod("web-1");
    cluster.set_pod("web-4", "spare", &unready());
    cluster.set_pod("web-3", "spare", &READY);
    cluster.run();
    cluster.assert_status("a", "RollingOut", "web-4");
    cluster.set_pod("web-4", "spare", &READY);
    cluster.set_pod("web-2", "spare", &unready());
    cluster.run();
    assert!(cluster.is_tainted("a"));
}

#[test]
fn an_unready_pod_gets_five_minutes_and_the_last_available_one_stays() {
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY), ("web-2", "a", unready())]);
    assert_eq!(cluster.run(), NONE);
    assert_eq!(cluster.run_after(299), NONE);
    assert_eq!(cluster.run_after(1), ["web-2"]);
    assert_eq!(cluster.in_flight[0].resource_version, Some(7));
    cluster.delete_pod("web-2");
    cluster.set_pod("web-3", "spare", &unready());
    assert_eq!(cluster.run(), NONE);
    cluster.assert_status("a", "RollingOut", "Pod ns/web-1 is its last");
    cluster.set_pod("web-3", "spare", &READY);
    assert_eq!(cluster.run(), ["web-1"]);
}

#[test]
fn a_disruption_ends_when_its_workload_wants_no_more_pods_or_is_deleted() {
    let edits: [fn(&mut TestCluster); 2] =
        [|cluster| _ = cluster.replicas.insert("web", 0), |cluster| _ = cluster.replicas.remove("web")];
    for edit in edits {
        let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY)]);
        assert_eq!(cluster.run(), ["web-1"]);
        cluster.delete_pod("web-1");
        edit(&mut cluster);
        cluster.run();
        assert!(cluster.is_tainted("a"));
    }
}

#[test]
fn nothing_skips_the_wait_for_a_replacement() {
    let faults: [fn(&mut TestCluster); 8] = [
        TestCluster::restart,
        |cluster| cluster.delete_node("a"),
        |cluster| {
            cluster.delete_node("a");
            cluster.run();
            cluster.restart();
        },
        |cluster| cluster.edit_managed_fields("a", |it| it.set_annotation(names::DRAIN_STATE, Some("{".into()))),
        |cluster| cluster.edit_node("a", |node| node.conditions = [].into()),
        |cluster| {
            cluster.delete_node("a");
            cluster.index.insert_node(build_node("a", "team"));
        },
        |cluster| {
            cluster.edit_node("a", |node| node.labels.clear());
            cluster.run();
            cluster.restart();
        },
        |cluster| {
            cluster.index.remove_declaration(&team_pool(json!({})).id);
            let taints = team_pool(json!({})).taints;
            cluster.declare(Declaration { taints, ..build_pool("renamed", "team", json!({})) });
        },
    ];
    for (index, inject_fault) in faults.into_iter().enumerate() {
        let pods = [("web-1", "a", READY), ("web-2", "b", READY), ("web-3", "spare", READY), ("db-1", "b", READY)];
        let mut cluster = TestCluster::with_pods(&pods);
        assert_eq!(cluster.run(), ["web-1"]);
        cluster.delete_pod("web-1");
        cluster.set_pod("web-4", "spare", &unready());
        inject_fault(&mut cluster);
        assert_eq!(cluster.run(), NONE, "fault {index}");
        cluster.set_pod("web-4", "spare", &READY);
        assert_eq!(cluster.run(), ["db-1", "web-2"], "fault {index}");
    }
}

#[test]
fn a_replacement_that_is_not_created_is_reported_as_blocked() {
    let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY)]);
    cluster.run();
    cluster.delete_pod("web-1");
    cluster.run();
    cluster.run_after(59);
    cluster.assert_status("a", "RollingOut", "to create a replacement");
    cluster.run_after(1);
    cluster.assert_status("a", "Blocked", "has created none");
    cluster.edit_replica_set = |view| view.replica_failure = Some("violates PodSecurity".into());
    cluster.run();
    cluster.assert_status("a", "Blocked", "violates PodSecurity");
}

#[test]
fn a_stateful_set_loses_no_pod_that_it_would_not_recreate() {
    let build_member = |revision: &str, mut pod: Value| {
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "controller": true});
        pod["metadata"] = json!({"ownerReferences": [owner], "labels": {"controller-revision-hash": revision}});
        pod
    };
    for (spec, broken, expected) in [
        (json!({"podManagementPolicy": "OrderedReady"}), "db-0", Some("until Pod ns/db-0 is available")),
        (json!({"podManagementPolicy": "OrderedReady"}), "db-2", Some("from the revision of Pod ns/db-2")),
        (json!({"updateStrategy": {"rollingUpdate": {"partition": 2}}}), "db-2", None),
    ] {
        let healthy = [("db-0", "spare"), ("db-1", "a"), ("db-2", "spare")];
        let mut cluster = TestCluster::with_pods(&healthy.map(|(name, node)| (name, node, build_member("old", READY))));
        cluster.set_pod(broken, "spare", &build_member("new", unready()));
        let set =
            json!({"metadata": {"namespace": "ns", "name": "db"}, "spec": spec, "status": {"updateRevision": "new"}});
        cluster.other_objects.push(WorkloadObject::Controller(WorkloadKind::StatefulSet, parse(set)));
        if let Some(text) = expected {
            assert_eq!(cluster.run(), NONE);
            cluster.assert_status("a", "RollingOut", text);
            assert_eq!(cluster.run_after(30), NONE);
            cluster.assert_status("a", "Blocked", text);
            cluster.set_pod(broken, "spare", &build_member("new", READY));
        }
        assert_eq!(cluster.run(), ["db-1"]);
    }
}

#[test]
fn replacements_may_become_available_in_any_order() {
    let pods = [("web-1", "a", READY), ("web-2", "a", READY), ("web-3", "spare", READY), ("web-4", "spare", unready())];
    let mut cluster = TestCluster::with_pods(&pods);
    for (name, replacement, version) in [("web-1", "web-5", 1), ("web-2", "web-6", 2)] {
        cluster.pdbs = vec![build_pdb("web", 1, version)];
        assert_eq!(cluster.run(), [name]);
        cluster.delete_pod(name);
        cluster.set_pod(replacement, "spare", &unready());
    }
    for (replacement, is_tainted) in [("web-6", false), ("web-5", true)] {
        cluster.set_pod(replacement, "spare", &READY);
        cluster.run();
        assert_eq!(cluster.is_tainted("a"), is_tainted);
    }
}

#[test]
fn no_taint_keeps_an_awaited_replacement_from_returning() {
    let changes: [fn(&mut TestCluster); 2] = [
        |cluster| cluster.declare(build_pool("second", "team", json!({}))),
        |cluster| cluster.edit_node("a", |node| node.conditions = [].into()),
    ];
    for change in changes {
        let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY)]);
        assert_eq!(cluster.run(), ["web-1"]);
        cluster.delete_pod("web-1");
        change(&mut cluster);
        cluster.run();
        assert!(cluster.get_node("a").taints.iter().all(|taint| taint.key == names::PENDING_TAINT));
    }
}

#[test]
fn a_rule_evicts_pods_with_nowhere_to_go_but_not_the_last_available_one_of_several() {
    let pods = [("agent-1", "a", READY), ("web-1", "a", READY), ("web-2", "a", READY)];
    let mut cluster = TestCluster::new(json!({"podRules": [{"namespace": "ns", "action": "Evict"}]}), &pods);
    cluster.delete_node("spare");
    assert_eq!(cluster.run(), ["agent-1", "web-1"]);
    cluster.delete_pod("agent-1");
    cluster.delete_pod("web-1");
    assert_eq!(cluster.run(), NONE);
    cluster.assert_status("a", "RollingOut", "Pod ns/web-2 is its last");
}
