//! `spec.rollout`, and the annotation that carries it.
#![cfg(test)]

use serde_json::{Value, json};
use taintsync_api::{
    Kind, Target,
    v1beta2::{CapacityCheck, NodeTaints, PodAction, PodRule, Rollout, Strategy},
    validation,
};

fn build_rule(action: PodAction) -> PodRule {
    PodRule { owner_kind: None, namespace: None, label_selector: None, action }
}

#[test]
fn a_spec_and_the_annotation_decode_every_field() {
    let rollout = json!({
        "strategy": "BudgetsOnly",
        "maxEvictingNodes": 2,
        "capacityCheck": "Disabled",
        "progressDeadlineSeconds": 30,
        "cordon": true,
        "podRules": [{"ownerKind": "Job.batch", "action": "Evict"}, {"namespace": "a", "action": "WaitCompleted"}],
    });
    let expected = Rollout {
        strategy: Some(Strategy::BudgetsOnly),
        max_evicting_nodes: Some(2),
        capacity_check: Some(CapacityCheck::Disabled),
        progress_deadline_seconds: Some(30),
        cordon: Some(true),
        pod_rules: Some(vec![
            PodRule { owner_kind: Some("Job.batch".into()), ..build_rule(PodAction::Evict) },
            PodRule { namespace: Some("a".into()), ..build_rule(PodAction::WaitCompleted) },
        ]),
    };
    let checked = validation::spec(Kind::Machine, json!({"rollout": rollout}), false);
    assert_eq!((checked.errors, &checked.spec.rollout), (vec![], &expected));
    assert_eq!(format!("\n {rollout:#}\n").parse(), Ok(expected));
}

#[test]
fn the_default_capacity_check_is_the_cautious_one() {
    assert_eq!(Rollout::default().capacity_check(), CapacityCheck::Enabled);
    assert!(CapacityCheck::Enabled < CapacityCheck::Disabled);
}

#[test]
fn a_spec_and_the_annotation_report_the_same_error() {
    let with_rule = |field: &str, value: Value| json!({"podRules": [{"action": "Skip", field: value}]});
    let long_values = json!([{"key": "a", "operator": "In", "values": vec!["b"; 65]}]);
    for (rollout, expected) in [
        (json!({"capacitycheck": "Disabled"}), "capacitycheck: unknown field; did you mean capacityCheck?"),
        (json!({"capacityCheck": "disabled"}), "capacityCheck: \"disabled\" is not known; did you mean Disabled?"),
        (json!({"capacityCheck": false}), "capacityCheck: use one of Enabled, Disabled"),
        (json!({"progressDeadlineSeconds": 0}), "progressDeadlineSeconds: lower than 1"),
        (json!({"progressDeadlineSeconds": "10m"}), "progressDeadlineSeconds: must be an integer"),
        (json!({"cordon": "true"}), "cordon: must be true or false"),
        (
            json!({"podRules": vec![json!({"namespace": "a", "action": "Skip"}); 33]}),
            "podRules: length is greater than 32",
        ),
        (json!({"podRules": [{"namespace": "a"}]}), "podRules[0].action: is required"),
        (with_rule("namespace", Value::Null), "podRules[0]: set at least one of ownerKind, namespace and"),
        (with_rule("namespaces", json!("a")), "podRules[0].namespaces: unknown field; did you mean namespace?"),
        (with_rule("namespace", json!("*")), "podRules[0].namespace: \"*\" is not a valid namespace"),
        (with_rule("ownerKind", json!("batch/Job")), "podRules[0].ownerKind: \"batch/Job\" is not a valid kind"),
        (with_rule("labelSelector", json!({})), "podRules[0].labelSelector: must not be empty"),
        (with_rule("labelSelector", json!({"app": "a"})), "podRules[0].labelSelector.app: unknown field"),
        (
            with_rule("labelSelector", json!({"matchExpressions": long_values})),
            "podRules[0].labelSelector: values must have at most 64 items",
        ),
    ] {
        let checked = validation::spec(Kind::MachinePool, json!({"providerIDList": [], "rollout": rollout}), false);
        let [error] = &checked.errors[..] else { panic!("{rollout}: {:?}", checked.errors) };
        assert!(error.to_string().starts_with(&format!("spec.rollout.{expected}")), "{error}");
        assert_ne!(checked.spec.target, Target::Unknown);
        assert_eq!(format!("spec.{}", rollout.to_string().parse::<Rollout>().unwrap_err()), error.to_string());
    }
}

#[test]
fn a_rollout_in_a_custom_kind_is_validated() {
    let rollout = Rollout { pod_rules: Some(vec![build_rule(PodAction::Evict)]), ..Rollout::default() };
    let errors = validation::lists(&NodeTaints::default(), rollout, false);
    assert_eq!(errors.iter().map(|error| &error.path).collect::<Vec<_>>(), ["rollout.podRules[0]"]);
}

#[test]
fn a_malformed_json_annotation_reports_the_position() {
    let error = "{cordon: true}".parse::<Rollout>().unwrap_err();
    assert_eq!(error.to_string(), "is not valid JSON: key must be a string at line 1 column 2");
}

#[test]
fn a_rollout_in_text_is_a_strategy_a_number_or_both() {
    for (text, expected) in [
        ("Immediate", Ok((Strategy::Immediate, 1))),
        (" 3\n", Ok((Strategy::Paced, 3))),
        ("BudgetsOnly,3", Ok((Strategy::BudgetsOnly, 3))),
        ("3, Paced,", Ok((Strategy::Paced, 3))),
        ("budgets-only", Err("did you mean BudgetsOnly?")),
        ("Paced,0", Err("use one of Paced, BudgetsOnly, Immediate, a number of Nodes from 1, a JSON object")),
        ("", Err("use one of Paced, BudgetsOnly, Immediate, a number of Nodes from 1, a JSON object")),
        ("Paced,Immediate", Err("give at most one strategy and one number, such as BudgetsOnly,3")),
        ("2,3", Err("give at most one strategy and one number, such as BudgetsOnly,3")),
    ] {
        let read = text.parse::<Rollout>().map(|rollout| (rollout.strategy(), rollout.limit()));
        assert_eq!(read.map_err(|error| error.to_string()), expected.map_err(String::from), "{text}");
    }
}
