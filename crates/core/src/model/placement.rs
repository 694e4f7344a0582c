//! Where a Pod may run, and the scheduler's rules for tolerations, `nodeSelector` and required node affinity.

use std::collections::BTreeMap;

use serde::Deserialize;
use taintsync_api::Effect;

use super::{
    node::NodeView,
    pod_constraints::{HostPort, PodAffinityTerm},
    requirement::{Requirement, compare_numbers},
    resources::Resources,
    taint::Taint,
};

/// When a NoExecute taint deletes a Pod. The earliest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaintEviction {
    Immediate,
    AfterSeconds(i64),
    Never,
}

/// The parts of a Pod's spec that say which Nodes it may run on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Placement {
    /// Its tolerations, in order.
    pub tolerations: Box<[Toleration]>,
    pub node_selector: BTreeMap<String, String>,
    /// Its required node affinity.
    pub affinity: Option<NodeAffinity>,
    pub pod_affinity: Box<[PodAffinityTerm]>,
    pub pod_anti_affinity: Box<[PodAffinityTerm]>,
    pub requests: Resources,
    pub host_ports: Box<[HostPort]>,
}

impl Placement {
    /// Returns true if any toleration matches `taint`, which is what the scheduler checks.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.matches(taint))
    }

    /// Whether the Pod could be scheduled to a Node with this taint, and stay there.
    pub fn can_run_with(&self, taint: &Taint) -> bool {
        match taint.effect {
            Effect::PreferNoSchedule => true,
            Effect::NoSchedule => self.tolerates(taint),
            Effect::NoExecute => self.predict_eviction(taint) == TaintEviction::Never,
        }
    }

    /// Whether its `nodeSelector` and required node affinity match a Node.
    pub fn selects(&self, node: &NodeView) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.affinity.as_ref().is_none_or(|affinity| affinity.matches(&node.labels, Some(&node.name)))
    }

    /// As in Kubernetes, the first toleration that matches a NoExecute taint is the one that counts.
    pub(super) fn predict_eviction(&self, taint: &Taint) -> TaintEviction {
        match self.tolerations.iter().find(|each| each.matches(taint)).map(|each| each.toleration_seconds) {
            Some(None) => TaintEviction::Never,
            Some(Some(seconds)) if seconds > 0 => TaintEviction::AfterSeconds(seconds),
            _ => TaintEviction::Immediate,
        }
    }
}

/// A toleration. An unset field is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Toleration {
    /// The key that it matches, or empty for all.
    pub key: String,
    pub operator: String,
    pub value: String,
    /// The effect that it matches, or empty for all.
    pub effect: String,
    /// For how long it tolerates a NoExecute taint, or `None` for no limit.
    pub toleration_seconds: Option<i64>,
}

impl Toleration {
    pub fn matches(&self, taint: &Taint) -> bool {
        let is_any_or = |own: &str, text: &str| own.is_empty() || own == text;
        is_any_or(&self.effect, taint.effect.as_str())
            && is_any_or(&self.key, &taint.key)
            && match &*self.operator {
                "" | "Equal" => self.value == taint.value,
                "Exists" => true,
                // Unlike node affinity, a toleration compares only canonical decimals, so not `0950`.
                operator => {
                    let is_canonical = |text: &str| text.parse::<i64>().is_ok_and(|number| number.to_string() == text);
                    is_canonical(&taint.value)
                        && is_canonical(&self.value)
                        && compare_numbers(operator, &taint.value, &self.value)
                }
            }
    }
}

/// The Nodes that a Pod or a `PersistentVolume` requires: those that match any one of some terms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeAffinity {
    node_selector_terms: Option<Box<[Term]>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Term {
    match_expressions: Box<[Requirement]>,
    match_fields: Box<[Requirement]>,
}

impl NodeAffinity {
    /// Whether a Node with these labels matches. For a volume the scheduler gives no name, and so skips `matchFields`.
    pub fn matches(&self, labels: &BTreeMap<String, String>, name: Option<&str>) -> bool {
        self.node_selector_terms.iter().flatten().any(|Term { match_expressions, match_fields }| {
            let is_empty = match_expressions.is_empty() && match_fields.is_empty();
            !is_empty
                && match_expressions.iter().all(|each| each.matches(labels.get(&each.key).map(String::as_str)))
                && (name.is_none() || match_fields.iter().all(|each| each.matches(name)))
                && match_expressions.iter().all(Requirement::is_valid)
        })
    }
}
