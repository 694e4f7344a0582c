use serde_json::{Value, json};
use taintsync_api::{Effect, Lift};
use taintsync_core::{
    Taint,
    index::{NoWorkloadReader, PodIndex, WorkloadObject, WorkloadReader},
    model::WorkloadKind,
    reconcile::node_predicate,
};

use crate::cluster::{build_node, build_pod, owned_by, parse};

fn check(when: &Value, reader: &dyn WorkloadReader) -> Result<(), String> {
    let lift: Lift = parse(json!({"key": "driver", "when": when}));
    let unmet = node_predicate::list_unmet(
        &lift.when,
        &build_node("a", "gpu"),
        &Taint::new("driver", Effect::NoSchedule),
        reader,
    );
    unmet.is_empty().ok_or_else(|| format!("it waits for {}", unmet.join(", and for ")))
}

fn driver() -> Value {
    json!({"daemonSetReady": {"namespace": "ns", "name": "it"}})
}

fn with_daemon_set(mut reader: PodIndex, tolerations: &Value) -> PodIndex {
    let spec = json!({"template": {"spec": {"tolerations": tolerations}}});
    let view = parse(json!({"metadata": {"namespace": "ns", "name": "it"}, "spec": spec}));
    reader.insert(WorkloadObject::Controller(WorkloadKind::DaemonSet, view));
    reader
}

#[test]
fn conditions_and_labels_need_no_lookup() {
    assert_eq!(
        check(&json!({"nodeCondition": "Ready", "nodeSelector": {"matchLabels": {"pool": "gpu"}}}), &NoWorkloadReader),
        Ok(())
    );
    let unmet =
        check(&json!({"nodeCondition": "BurnIn", "nodeSelector": {"matchLabels": {"pool": "x"}}}), &NoWorkloadReader);
    assert_eq!(
        unmet.unwrap_err(),
        "it waits for the Node's condition BurnIn to be True, and for the Node's labels to match pool=x"
    );
    assert!(check(&driver(), &NoWorkloadReader).is_err());
}

#[test]
fn only_a_ready_pod_of_this_registration_lifts() {
    let (before, after) = ("2024-01-01T00:00:00Z", "2025-01-01T00:00:00Z");
    let daemon = |created: &str, ready: Option<&str>, deleted: Option<&str>| {
        let mut overrides = owned_by("apps/v1", "DaemonSet");
        overrides["metadata"]["creationTimestamp"] = created.into();
        overrides["metadata"]["deletionTimestamp"] = deleted.into();
        let status = if ready.is_some() { "True" } else { "False" };
        overrides["status"] = json!({"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": ready}]});
        overrides
    };
    for (node, overrides, awaited) in [
        ("a", daemon(after, Some(after), None), None),
        ("a", daemon(before, Some(after), None), None),
        ("a", daemon(before, Some(before), None), Some("Pod ns/it-1 is from before the Node registered, so delete it")),
        ("a", daemon(after, None, None), Some("to be Ready")),
        ("a", daemon(after, Some(after), Some(after)), Some("to be Ready")),
        ("b", daemon(after, Some(after), None), Some("to be Ready")),
        ("a", owned_by("example.com/v1", "DaemonSet"), Some("to be Ready")),
    ] {
        let reader = with_daemon_set(
            PodIndex::from_iter([WorkloadObject::Pod(build_pod("it-1", node, &overrides).into())]),
            &json!([{"operator": "Exists"}]),
        );
        match (check(&driver(), &reader), awaited) {
            (Ok(()), None) => {}
            (Err(message), Some(awaited)) if message.ends_with(awaited) => {}
            (checked, _) => panic!("{checked:?} for {overrides}"),
        }
    }
}

#[test]
fn a_daemon_set_that_can_never_lift_is_named() {
    let missing = check(&driver(), &PodIndex::default()).unwrap_err();
    assert_eq!(missing, "it waits for DaemonSet ns/it, which does not exist");
    let intolerant = check(&driver(), &with_daemon_set(PodIndex::default(), &json!([]))).unwrap_err();
    assert!(intolerant.contains("DaemonSet ns/it, which does not tolerate driver:NoSchedule"), "{intolerant}");
}
