//! Conversion loses nothing, in either direction.
#![cfg(test)]

use proptest::{collection::vec, option::of, prelude::*, sample::select, test_runner::RngSeed};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use taintsync_api::{
    Kind,
    conversion::{V1BETA1, convert, convert_json},
    names::{API_VERSION, cluster_api::CONVERSION_DATA},
    v1beta1, v1beta2,
};

/// An object with each of these fields, or without.
fn some_of(fields: Vec<(&'static str, BoxedStrategy<Value>)>) -> BoxedStrategy<Value> {
    let fields: Vec<_> =
        fields.into_iter().map(|(name, value)| of(value.prop_map(move |value| (name, value)))).collect();
    fields.prop_map(|fields| fields.into_iter().flatten().collect()).boxed()
}

fn text() -> BoxedStrategy<Value> {
    "[a-z\"é/]{1,6}".prop_map(Value::from).boxed()
}

fn number() -> BoxedStrategy<Value> {
    (1..99).prop_map(Value::from).boxed()
}

fn taints() -> BoxedStrategy<Value> {
    let parts = (text(), of(text()), select(&["NoSchedule", "NoExecute"]), select(&["Always", "OnInitialization"]));
    let taint = parts.prop_map(|(key, value, effect, propagation)| {
        json!({"key": key, "value": value, "effect": effect, "propagation": propagation, "from": "Machine/a"})
    });
    vec(taint, 1..4).prop_map(Value::from).boxed()
}

fn lift() -> BoxedStrategy<Value> {
    (text(), text()).prop_map(|(key, condition)| json!([{"key": key, "when": {"nodeCondition": condition}}])).boxed()
}

fn generate_pod_rules() -> BoxedStrategy<Value> {
    let selector = text().prop_map(|value| json!({"matchLabels": {"app": value}})).boxed();
    let matchers = some_of(vec![("ownerKind", text()), ("namespace", text()), ("labelSelector", selector)]);
    let rule = (matchers, select(&["Evict", "Skip", "WaitCompleted"])).prop_map(|(mut rule, action)| {
        rule["action"] = action.into();
        rule
    });
    vec(rule, 0..3).prop_map(Value::from).boxed()
}

/// The fields of all kinds and both versions. Each type takes those that it has.
fn object() -> impl Strategy<Value = Value> {
    let node_taints = || vec![("taints", taints()), ("absentTaints", taints()), ("lift", lift())];
    let rollout = some_of(vec![
        ("strategy", Just(json!("Immediate")).boxed()),
        ("maxEvictingNodes", number()),
        ("capacityCheck", Just(json!("Disabled")).boxed()),
        ("progressDeadlineSeconds", number()),
        ("cordon", any::<bool>().prop_map(Value::from).boxed()),
        ("podRules", generate_pod_rules()),
    ]);
    let mut spec = vec![("clusterName", text()), ("nodeName", text()), ("providerID", text()), ("rollout", rollout)];
    spec.extend(node_taints());
    spec.push(("template", some_of(vec![("spec", some_of(node_taints()))])));
    let conditions = || {
        let at = "2026-01-01T00:00:00Z";
        text().prop_map(move |text| json!([{"type": "T", "status": "True", "reason": "R", "message": text, "lastTransitionTime": at}]))
    };
    let node_ref = some_of(vec![
        ("name", text()),
        ("uid", text()),
        ("kind", Just(json!("Node")).boxed()),
        ("apiVersion", Just(json!("v1")).boxed()),
    ]);
    let status = some_of(vec![
        ("nodeRef", node_ref),
        ("taints", taints()),
        ("nodes", number()),
        ("upToDateNodes", number()),
        ("observedGeneration", number()),
        ("conditions", conditions().boxed()),
        ("v1beta2", conditions().prop_map(|conditions| json!({"conditions": conditions})).boxed()),
    ]);
    (some_of(spec), of(status), of(text())).prop_map(|(mut spec, status, note)| {
        spec["selector"] = json!({"matchLabels": {"a": "b"}});
        json!({"metadata": {"name": "a", "annotations": note.map(|note| json!({"note": note}))}, "spec": spec, "status": status})
    })
}

fn there_and_back<Home, Away>(object: &Value)
where
    Home: kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned + PartialEq + std::fmt::Debug,
    Away: kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned,
{
    let mut object = object.clone();
    // Only v1beta1 can have a reference with no name.
    if Home::api_version(&()) == API_VERSION && object["status"]["nodeRef"].is_object() {
        object["status"]["nodeRef"]["name"] = "node".into();
    }
    let original: Home = serde_json::from_value(object).unwrap();
    assert_eq!(convert::<Home>(&convert::<Away>(&original).unwrap()).unwrap(), original);
}

fn both_ways<Old, New>(object: &Value)
where
    Old: kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned + PartialEq + std::fmt::Debug,
    New: kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned + PartialEq + std::fmt::Debug,
{
    there_and_back::<Old, New>(object);
    there_and_back::<New, Old>(object);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_kind_survives_a_round_trip_from_either_version(object in object()) {
        both_ways::<v1beta1::Machine, v1beta2::Machine>(&object);
        both_ways::<v1beta1::MachineSet, v1beta2::MachineSet>(&object);
        both_ways::<v1beta1::MachineDeployment, v1beta2::MachineDeployment>(&object);
        both_ways::<v1beta1::MachinePool, v1beta2::MachinePool>(&object);
    }
}

fn machine(api_version: &str, annotation: &str, spec: &Value) -> Value {
    json!({"apiVersion": api_version, "kind": "Machine", "metadata": {"annotations": {CONVERSION_DATA: annotation}}, "spec": spec})
}

#[test]
fn the_annotation_holds_only_what_is_needed_in_the_shape_of_v1beta2() {
    let spec =
        json!({"clusterName": "prod", "rollout": {"maxEvictingNodes": 2}, "template": {"spec": {"taints": [1]}}});
    let mut pool = json!({"apiVersion": API_VERSION, "kind": Kind::MachinePool.as_str(), "metadata": {}, "spec": spec});
    convert_json(&mut pool, V1BETA1).unwrap();
    assert_eq!(pool["spec"], json!({"clusterName": "prod"}));
    let carried: Value = pool["metadata"]["annotations"][CONVERSION_DATA].as_str().unwrap().parse().unwrap();
    assert_eq!(carried, json!({"spec": {"rollout": {"maxEvictingNodes": 2}, "template": {"spec": {"taints": [1]}}}}));
}

#[test]
fn of_a_whole_object_in_the_annotation_only_the_taints_are_taken_and_a_field_wins() {
    let whole = json!({"spec": {"nodeName": "stale", "taints": ["carried"]}}).to_string();
    for (spec, expected) in
        [(json!({"nodeName": "a"}), "carried"), (json!({"nodeName": "a", "taints": ["field"]}), "field")]
    {
        let mut object = machine(V1BETA1, &whole, &spec);
        convert_json(&mut object, API_VERSION).unwrap();
        assert_eq!(
            (&object["spec"], &object["metadata"]),
            (&json!({"nodeName": "a", "taints": [expected]}), &json!({}))
        );
    }
}

#[test]
fn a_long_number_keeps_its_last_digit() {
    let annotation = r#"{"spec":{"lift":[1.8446744018446745e+28]}}"#;
    let mut object = machine(V1BETA1, annotation, &json!({}));
    convert_json(&mut object, API_VERSION).unwrap();
    assert_eq!(object["spec"]["lift"], json!([1.844_674_401_844_674_5e28]));
}

#[test]
fn a_stale_annotation_on_v1beta2_does_not_bring_taints_back() {
    let mut object = machine(API_VERSION, r#"{"spec":{"taints":["gone"]}}"#, &json!({}));
    convert_json(&mut object, V1BETA1).unwrap();
    convert_json(&mut object, API_VERSION).unwrap();
    assert_eq!(object["spec"], json!({}));
}

#[test]
fn a_damaged_annotation_or_an_unknown_version_fails_with_its_cause() {
    for (annotation, to, expected) in [
        ("{not json", API_VERSION, "is not a JSON object"),
        ("[]", API_VERSION, "is not a JSON object"),
        ("{}", "taintsync.dev/v9", "cannot convert Machine from taintsync.dev/v1beta1 to taintsync.dev/v9"),
    ] {
        let error = convert_json(&mut machine(V1BETA1, annotation, &json!({})), to).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
