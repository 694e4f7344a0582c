use garde::Validate;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{pod_selector, rules, syntax};

/// The maximum length of `podRules`.
pub const MAX_POD_RULES: usize = 32;

/// What a drain does with the Pods that match. Set at least one of ownerKind, namespace and labelSelector; all that are
/// set must match.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, Validate)]
#[garde(custom(validate_matchers))]
#[schemars(extend("x-kubernetes-validations" = [rules::build_pod_matcher_rule()]))]
#[serde(rename_all = "camelCase")]
pub struct PodRule {
    /// The kind of the Pod's controller, as Kind.group, or as Kind for the core group.
    #[garde(inner(custom(syntax::validate_group_kind)))]
    #[schemars(length(min = 1, max = syntax::MAX_KEY_LENGTH), regex(pattern = syntax::GROUP_KIND))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner_kind: Option<String>,
    /// The namespace of the Pod.
    #[garde(inner(custom(syntax::validate_namespace)))]
    #[schemars(length(min = 1, max = syntax::MAX_NAME_LENGTH), regex(pattern = syntax::NAMESPACE))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Selects Pods by their labels. It must not be empty.
    #[garde(inner(custom(pod_selector::validate_selector)))]
    #[schemars(extend("x-kubernetes-validations" = pod_selector::build_rules()), transform = pod_selector::add_limits)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_selector: Option<LabelSelector>,
    /// Evict evicts the Pod whatever its owner, and even if it fits on no other Node; PodDisruptionBudgets and the
    /// Pod's own opt-out still apply. Skip leaves it for the taint to delete, or evicts it last if it has a
    /// PodDisruptionBudget. `WaitCompleted` never evicts it, and waits until it terminates.
    #[garde(skip)]
    pub action: PodAction,
}

// `LabelSelector` holds only strings, but does not implement `Eq`.
impl Eq for PodRule {}

/// What a drain does with a Pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum PodAction {
    /// Evicts it, whatever its owner and even if it fits on no other Node.
    Evict,
    /// Leaves it for the taint to delete, or evicts it last if it has a PodDisruptionBudget.
    Skip,
    /// Waits until it terminates.
    WaitCompleted,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
fn validate_matchers(rule: &PodRule, (): &()) -> garde::Result {
    let has_matcher = rule.owner_kind.is_some() || rule.namespace.is_some() || rule.label_selector.is_some();
    has_matcher.ok_or_else(|| garde::Error::new(rules::NO_POD_MATCHER))
}
