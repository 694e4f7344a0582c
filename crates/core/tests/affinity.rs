//! Node affinity that current API servers reject, so it cannot be compared with the real scheduler.
#![cfg(test)]

use serde_json::{Value, json};
use taintsync_core::model::NodeAffinity;

fn matches_node(terms: &[(&str, &[&str])]) -> bool {
    let term = |(operator, values): &(&str, &[&str])| json!({"matchExpressions": [{"key": "a", "operator": operator, "values": values}]});
    let terms: Value = terms.iter().map(term).collect();
    let affinity: NodeAffinity = serde_json::from_value(json!({"nodeSelectorTerms": terms})).unwrap();
    affinity.matches(&[("a".into(), "5".into())].into(), None)
}

#[test]
fn a_term_with_an_invalid_label_value_matches_no_node() {
    assert!(matches_node(&[("Gt", &["0"])]) && !matches_node(&[("Gt", &["-1"])]));
    assert!(matches_node(&[("Lt", &["6"])]) && !matches_node(&[("Lt", &["+6"])]));
    assert!(matches_node(&[("In", &["5", ""])]) && !matches_node(&[("In", &["5", "x y"])]));
    assert!(matches_node(&[("NotIn", &["x"])]) && !matches_node(&[("NotIn", &["x y"])]));
    assert!(matches_node(&[("Gt", &["-1"]), ("In", &["5"])]), "the other terms are still evaluated");
}
