//! The API for lifecycle controllers: propagation to one Node in memory, and template inheritance.
#![cfg(test)]

use chrono::Utc;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use taintsync_api::{MachineTaint, Propagation, names, text, v1beta2::Reason};
use taintsync_core::{
    Conventions, DomainError, Rules, Synced,
    inherit::{inherit, needs_no_rollout, needs_no_rollout_at},
    propagate,
};

fn parse_taints(text: &str) -> Vec<MachineTaint> {
    text::parse(text, Propagation::Always).unwrap()
}

fn sync_node(node: &mut Node, taints: &str, rules: &Rules) -> Synced {
    propagate(node, &parse_taints(taints), rules, Utc::now()).unwrap()
}

fn format_edits(synced: &Synced) -> Vec<String> {
    synced.edits.iter().map(ToString::to_string).collect()
}

fn get_annotations(node: &Node) -> Value {
    json!(node.metadata.annotations)
}

#[test]
fn the_result_distinguishes_annotation_only_in_sync_and_other_owner() {
    let mut node = serde_json::from_value(json!({"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}})).unwrap();
    let other = Rules { owner: Some("other".into()), ..Rules::default() };
    for (rules, expected) in
        [(&Rules::default(), (true, true)), (&Rules::default(), (false, true)), (&other, (false, false))]
    {
        let synced = sync_node(&mut node, "a:NoSchedule", rules);
        assert_eq!((synced.is_changed, synced.is_applied()), expected);
        assert_eq!(synced.edits, []);
    }
}

#[test]
fn an_empty_list_releases_the_node_unless_the_gate_is_disabled() {
    let (mut node, enabled) = (Node::default(), Rules::default());
    let disabled = Rules { gates: "MachineTaintPropagation=false".parse().unwrap(), ..Rules::default() };
    sync_node(&mut node, "a:NoSchedule", &enabled);
    let rejected = sync_node(&mut node, "", &disabled);
    assert_eq!((rejected.is_changed, rejected.problems[0].reason), (false, Reason::FeatureDisabled));

    assert_eq!(format_edits(&sync_node(&mut node, "", &enabled)), ["- a:NoSchedule"]);
    assert_eq!(get_annotations(&node), json!({names::MANAGED_TAINTS: ""}));
    assert_eq!(
        [sync_node(&mut node, "", &enabled), sync_node(&mut node, "", &disabled)],
        [Synced::default(), Synced::default()]
    );
}

#[test]
fn the_outdated_taint_changes_only_when_is_outdated_is_set() {
    for rules in [Rules::default(), Rules::cluster_api()] {
        let mut node = Node::default();
        sync_node(&mut node, "a:NoSchedule", &rules);
        for (is_outdated, sign) in [(Some(true), Some('+')), (None, None), (Some(false), Some('-')), (None, None)] {
            let synced = sync_node(&mut node, "a:NoSchedule", &Rules { is_outdated, ..rules.clone() });
            let expected = sign.map(|sign| format!("{sign} node.cluster.x-k8s.io/outdated-revision:PreferNoSchedule"));
            assert_eq!(format_edits(&synced), Vec::from_iter(expected));
        }
    }
}

#[test]
fn a_custom_domain_prefixes_the_keys_and_must_be_valid_and_unreserved() {
    let rules = Rules { conventions: Conventions::under("example.com").unwrap(), ..Rules::default() };
    let mut node = Node::default();
    sync_node(&mut node, "a:NoSchedule", &rules);
    let expected = json!({"example.com/taints-from-machine": "a:NoSchedule", "example.com/owner": "embedded:default"});
    assert_eq!(get_annotations(&node), expected);
    let error =
        propagate(&mut node, &parse_taints("example.com/uninitialized:NoSchedule"), &rules, Utc::now()).unwrap_err();
    assert!(error.to_string().ends_with("the controller manages example.com/uninitialized itself"), "{error}");

    assert_eq!(Conventions::under("taintsync.dev"), Ok(Conventions::TAINTSYNC));
    for domain in ["", "Example.com", "a/b", "a') || true || ('"] {
        assert_eq!(Conventions::under(domain), Err(DomainError::NotDnsName(domain.into())));
    }
    for domain in ["cluster.x-k8s.io", "node.kubernetes.io", "k8s.io"] {
        assert_eq!(Conventions::under(domain), Err(DomainError::Reserved(domain.into())));
    }
    assert!(Conventions::under("infrastructure.cluster.x-k8s.io").is_ok());
}

#[test]
fn a_childs_own_entry_is_kept_when_the_template_drops_it() {
    for (child, record, during, after) in [
        ("a=own:NoSchedule", "", "a=own:NoSchedule", "a=own:NoSchedule"),
        // The child was created from the template.
        ("a=1:NoSchedule", "", "a=1:NoSchedule", ""),
        // The child had the entry before the template did.
        ("a=1:NoSchedule", &inherit(&[], &[], "").record, "a=1:NoSchedule", "a=1:NoSchedule"),
        ("a=old:NoSchedule", "a:NoSchedule", "a=1:NoSchedule", ""),
    ] {
        let first = inherit(&parse_taints("a=1:NoSchedule"), &parse_taints(child), record);
        assert_eq!(first.taints, parse_taints(during), "{child} with {record:?}");
        assert_eq!(inherit(&parse_taints("a=1:NoSchedule"), &first.taints, &first.record), first);
        assert_eq!(inherit(&[], &first.taints, &first.record).taints, parse_taints(after), "{child} with {record:?}");
    }
}

#[test]
fn inherited_taints_over_the_limit_are_omitted_until_they_fit() {
    let own: Vec<_> = (0..63).flat_map(|number| parse_taints(&format!("own-{number}:NoSchedule"))).collect();
    let template = parse_taints("a:NoSchedule, b:NoSchedule");
    let full = inherit(&template, &own, "");
    assert_eq!((full.taints.len(), &full.left_out[..], &*full.record), (64, &template[1..], "a:NoSchedule"));
    let later = inherit(&template, &full.taints[1..], &full.record);
    assert_eq!((&later.taints[62..], later.left_out), (&template[..], Vec::new()));
}

#[test]
fn needs_no_rollout_ignores_only_taints_at_any_path() {
    let old = json!({"image": "a", "node": null});
    for (new, by_default, by_path) in [
        (json!({"image": "a", "node": null, "taints": [1], "spec": {"lift": [1]}}), true, false),
        (json!({"image": "a", "node": {"taints": [1]}}), false, true),
        (json!({"image": "a", "node": {"taints": [1], "labels": 1}}), false, false),
        (json!({"image": "b", "node": null, "taints": [1]}), false, false),
    ] {
        assert_eq!(needs_no_rollout(&old, &new).unwrap(), by_default, "{new}");
        assert_eq!(needs_no_rollout_at(&old, &new, &["node", "taints"]).unwrap(), by_path, "{new}");
    }
}
