//! Nodes as earlier releases left them.

use serde_json::json;
use taintsync_api::{Effect, names};
use taintsync_core::Taint;

use crate::cluster::{NONE, READY, TestCluster, unready};

const RECORD_V1: &str = r#"{"v":1,"taints":[{"taint":"team:NoExecute","since":"2026-01-01T00:00:01Z","groups":["team"]}],"moving":[{"workload":"ns/ReplicaSet/web","keys":["team"],"groups":["team"],"excused":["web-3"],"replicas":3}]}"#;

#[test]
fn a_version_1_record_keeps_its_wait_before_and_after_the_taint() {
    for taint in [Taint::new(names::PENDING_TAINT, Effect::NoSchedule), Taint::new("team", Effect::NoExecute)] {
        let pods = [("web-2", "b", READY), ("web-3", "spare", READY), ("web-4", "spare", unready())];
        let mut cluster = TestCluster::with_pods(&pods);
        cluster.edit_managed_fields("a", |managed| {
            managed.taints.push(taint);
            managed.set_annotation(names::DRAIN_STATE, Some(RECORD_V1.into()));
        });
        for _ in 0..2 {
            assert_eq!(cluster.run(), NONE, "Pod web-3 was unready at the eviction, and is no replacement");
            cluster.assert_status("a", "RollingOut", "Pod ns/web-4");
            cluster.restart();
        }
        cluster.set_pod("web-3", "spare", &unready());
        cluster.set_pod("web-4", "spare", &READY);
        assert_eq!((cluster.run(), cluster.is_tainted("a")), (vec!["web-2".into()], true));
    }
}

#[test]
fn drains_without_a_record_are_resumed_up_to_the_limit() {
    for (closed, expected) in [(&["b"][..], "db-1"), (&["a", "b"], "web-1")] {
        let mut cluster = TestCluster::with_pods(&[("web-1", "a", READY), ("db-1", "b", READY)]);
        for node in closed {
            cluster
                .edit_managed_fields(node, |it| it.taints.push(Taint::new(names::PENDING_TAINT, Effect::NoSchedule)));
        }
        assert_eq!(cluster.run(), [expected]);
        assert_ne!(cluster.is_draining("a"), cluster.is_draining("b"));
    }
}

#[test]
fn a_forged_record_evicts_nothing_out_of_order() {
    let future =
        json!({"v": 2, "taints": [{"taint": "team:NoExecute", "since": "2999-01-01T00:00:00Z", "groups": []}]});
    for forged in ["{".into(), json!({"v": 3}).to_string(), future.to_string()] {
        let mut cluster = TestCluster::with_two_replicas();
        cluster.edit_managed_fields("b", |managed| managed.set_annotation(names::DRAIN_STATE, Some(forged)));
        assert_eq!((cluster.run(), cluster.get_record("b")), (vec!["web-1".into()], None));
    }
}
