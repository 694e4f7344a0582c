//! Which Pods a NoExecute taint deletes.
#![cfg(test)]

use serde_json::json;
use taintsync_api::Effect;
use taintsync_core::{
    Taint,
    model::{PodView, TaintEviction},
};

#[test]
fn predicted_eviction_follows_kubernetes_rules() {
    let taint = Taint { value: "5".into(), ..Taint::new("k", Effect::NoExecute) };
    let timed_toleration =
        |seconds: i64| json!({"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    for (tolerations, expected) in [
        (json!([]), TaintEviction::Immediate),
        (json!([{"key": "k", "value": "5"}]), TaintEviction::Never),
        (json!([{"key": "k", "operator": "Equal", "value": "6"}]), TaintEviction::Immediate),
        (json!([{"key": "k"}]), TaintEviction::Immediate),
        (json!([{"key": "k", "operator": "Exists"}]), TaintEviction::Never),
        (json!([{"key": "other", "operator": "Exists"}]), TaintEviction::Immediate),
        (json!([{"key": "", "operator": "Exists", "effect": ""}]), TaintEviction::Never),
        (json!([{"operator": "Exists", "effect": "NoSchedule"}]), TaintEviction::Immediate),
        (json!([{"key": "k", "operator": "Gt", "value": "4"}]), TaintEviction::Never),
        (json!([{"key": "k", "operator": "Lt", "value": "4"}]), TaintEviction::Immediate),
        (json!([timed_toleration(0)]), TaintEviction::Immediate),
        (json!([timed_toleration(30), {"operator": "Exists"}]), TaintEviction::AfterSeconds(30)),
        (json!([{"operator": "Exists"}, timed_toleration(30)]), TaintEviction::Never),
    ] {
        let pod: PodView =
            serde_json::from_value(json!({"metadata": {}, "spec": {"tolerations": tolerations}})).unwrap();
        assert_eq!(pod.predict_eviction([&taint]), expected, "{tolerations}");
    }
}
