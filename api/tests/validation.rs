//! Each mistake is named by its field, with what to type instead.
#![cfg(test)]

use serde_json::{Value, json};
use taintsync_api::{Effect, Kind, Target, v1beta2::Strategy, validation};

fn taint(key: &str) -> Value {
    json!({"key": key, "effect": "NoSchedule", "propagation": "Always"})
}

#[track_caller]
fn assert_errors(kind: Kind, spec: Value, expected: &[&str]) {
    let errors: Vec<_> = validation::spec(kind, spec, false).errors.iter().map(ToString::to_string).collect();
    assert_eq!(errors.len(), expected.len(), "{errors:#?}");
    for (error, start) in errors.iter().zip(expected) {
        assert!(error.starts_with(start), "{error}");
    }
}

#[test]
fn an_invalid_taint_gets_a_suggested_fix() {
    for (field, value, expected) in [
        ("value", json!(true), "value: is read as a boolean; put it in quotes"),
        ("value", json!(1.10), "value: is read as a number; put it in quotes"),
        ("value", json!(""), "value: must not be empty; omit the field"),
        ("value", json!("a b"), "value: \"a b\" is not a valid value"),
        ("effect", json!("NO_SCHEDULE"), "effect: \"NO_SCHEDULE\" is not known; did you mean NoSchedule?"),
        ("propagation", Value::Null, "propagation: is required"),
        ("valeu", json!("x"), "valeu: unknown field; did you mean value?"),
        ("key", json!("team=ml"), "key: a key cannot contain '='; write key: \"team\" and value: \"ml\""),
        ("key", json!("taintsync.dev/pending"), "key: keys under taintsync.dev/ are taintsync's own"),
        (
            "key",
            json!("node-role.kubernetes.io/control-plane"),
            "key: node-role.kubernetes.io/control-plane is allowed only",
        ),
    ] {
        let mut entry = taint("a");
        entry[field] = value;
        assert_errors(Kind::Machine, json!({"taints": [entry]}), &[&format!("spec.taints[0].{expected}")]);
    }
}

#[test]
fn a_structural_error_names_the_expected_path() {
    for (field, value, expected) in [
        ("taints", json!([taint("a")]), "spec.taints: unknown field; it belongs at spec.template.spec.taints"),
        ("template", json!({"spec": {"taints": []}}), "spec.template.spec.taints: must not be empty; omit the field"),
        (
            "template",
            json!({"spec": {"taints": ["a:NoSchedule"]}}),
            "spec.template.spec.taints[0]: must be a map of the fields effect, key,",
        ),
        (
            "rollout",
            json!({"maxEvictingNodes": "2"}),
            "spec.rollout.maxEvictingNodes: must be a number; drop the quotes",
        ),
        ("rollout", json!({"maxEvictingNodes": "25%"}), "spec.rollout.maxEvictingNodes: must be an integer"),
    ] {
        assert_errors(Kind::MachinePool, json!({"providerIDList": [], field: value}), &[expected]);
    }
}

#[test]
fn all_errors_come_at_once() {
    let spec = json!({
        "providerID": "",
        "taints": [taint("a"), {"key": "-", "effect": "x", "propagation": "Always"}, taint("a")],
        "absentTaints": [{"key": "node-role.kubernetes.io/master"}, {"key": "a"}, {"key": "node.kubernetes.io/x"}],
    });
    let expected = [
        "spec.taints[1].effect",
        "spec.absentTaints[2].key: Kubernetes manages",
        "spec.taints[1].key",
        "spec.providerID",
        "spec.taints[2]: key \"a\" with effect NoSchedule is also in spec.taints[0]",
        "spec.absentTaints[1]: absentTaints cannot name",
    ];
    assert_errors(Kind::Machine, spec, &expected);
}

#[test]
fn a_group_must_say_plainly_what_it_covers() {
    let expression =
        |operator: &str| json!({"nodeSelector": {"matchExpressions": [{"key": "a", "operator": operator}]}});
    for (spec, expected) in [
        (json!({}), "spec.nodeSelector: set either"),
        (json!({"nodeSelector": {"matchLabels": {"a": "b"}}, "providerIDList": []}), "spec.nodeSelector: set either"),
        (json!({"nodeSelector": {"matchLabels": {}}}), "spec.nodeSelector: must not be empty"),
        (json!({"nodeSelector": {"gpu": "true"}}), "spec.nodeSelector.gpu: unknown field; use one of matchExpressions"),
        (expression("NotIn"), "spec.nodeSelector: In and NotIn need values"),
        (expression("exists"), "spec.nodeSelector: \"exists\" is not an operator; did you mean Exists?"),
    ] {
        assert_eq!(validation::spec(Kind::MachinePool, spec.clone(), false).spec.target, Target::Unknown);
        assert_errors(Kind::MachinePool, spec, &[expected]);
    }
}

#[test]
fn a_mistake_in_the_template_leaves_it_known_which_nodes_are_meant() {
    let spec =
        json!({"providerIDList": ["a"], "template": {"spec": {"taints": 7}}, "rollout": {"maxEvictingNodes": 0}});
    assert_eq!(
        validation::spec(Kind::MachinePool, spec.clone(), false).spec.target,
        Target::ProviderIds(vec!["a".into()])
    );
    assert_errors(
        Kind::MachinePool,
        spec,
        &["spec.template.spec.taints: must be a list", "spec.rollout.maxEvictingNodes"],
    );
}

#[test]
fn a_mistake_in_a_lift_says_what_to_type_and_leaves_the_target_known() {
    let when = |when: Value| json!({"key": "b", "when": when});
    let daemon_set =
        |namespace: &str, name: &str| when(json!({"daemonSetReady": {"namespace": namespace, "name": name}}));
    let expressions = vec![json!({"key": "a", "operator": "Exists"}); 65];
    for (lift, expected) in [
        (json!({"key": "b"}), ".when: is required"),
        (when(json!({})), ".when: set at least one of"),
        (when(json!({"daemonsetReady": {}})), ".when.daemonsetReady: unknown field; did you mean daemonSetReady?"),
        (when(json!({"daemonSetReady": {"name": "a"}})), ".when.daemonSetReady.namespace: is required"),
        (daemon_set("a.b", "a"), ".when.daemonSetReady.namespace: \"a.b\" is not a valid namespace"),
        (daemon_set("a", "gpu/driver"), ".when.daemonSetReady.name: \"gpu/driver\" is not a valid name"),
        (when(json!({"nodeCondition": ""})), ".when.nodeCondition: length is lower than 1"),
        (when(json!({"nodeSelector": {}})), ".when.nodeSelector: must not be empty"),
        (
            when(json!({"nodeSelector": {"matchExpressions": expressions}})),
            ".when.nodeSelector: matchExpressions must have at most 64",
        ),
        (json!({"key": "node.kubernetes.io/not-ready", "when": {"nodeCondition": "Up"}}), ".key: Kubernetes manages"),
        (json!({"key": "a", "when": {"nodeCondition": "Up"}}), ": lift cannot name a taint that is declared Always"),
    ] {
        let lists = json!({"taints": [taint("a")], "lift": [lift]});
        let pool = json!({"providerIDList": ["a"], "template": {"spec": lists}});
        for (kind, spec, parent) in [(Kind::Machine, lists, "spec"), (Kind::MachinePool, pool, "spec.template.spec")] {
            assert_ne!(validation::spec(kind, spec.clone(), false).spec.target, Target::Unknown);
            assert_errors(kind, spec, &[&format!("{parent}.lift[0]{expected}")]);
        }
    }
}

#[test]
fn a_machine_gives_its_lift_and_its_rollout() {
    let lift =
        json!({"key": "a", "effect": "NoExecute", "when": {"daemonSetReady": {"namespace": "gpu", "name": "driver"}}});
    let spec = json!({"taints": [taint("a")], "lift": [lift], "rollout": {"strategy": "BudgetsOnly"}});
    let validation::Checked { spec, errors } = validation::spec(Kind::Machine, spec, false);
    assert_eq!(errors, []);
    assert_eq!((spec.rollout.strategy(), spec.rollout.limit()), (Strategy::BudgetsOnly, 1));
    assert!(spec.lift[0].names("a", Effect::NoExecute) && !spec.lift[0].names("a", Effect::NoSchedule));
    assert_eq!(spec.lift[0].when.daemon_set_ready.as_ref().unwrap().to_string(), "gpu/driver");
}

#[test]
fn each_of_very_many_mistakes_is_reported_once() {
    let entries = vec![json!({"key": "-", "effect": 1}); 20_000];
    let errors = validation::spec(Kind::Machine, json!({"absentTaints": entries}), false).errors;
    let at = |field: &str| errors.iter().filter(|error| error.path.ends_with(field)).count();
    assert_eq!((at("].key"), at("].effect")), (20_000, 20_000));
}
