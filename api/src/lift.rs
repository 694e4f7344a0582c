use std::fmt;

use garde::Validate;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    reserved::{self, Usage},
    rules::{self, EMPTY_LIFT_CONDITION},
    syntax,
    taint::Effect,
};

/// A taint to remove once its Node is ready.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, Validate)]
pub struct Lift {
    /// The key of the taint to remove.
    #[garde(custom(reserved::validate_key(Usage::Declared)))]
    #[schemars(length(min = 1, max = syntax::MAX_KEY_LENGTH), regex(pattern = syntax::KEY))]
    #[schemars(extend("x-kubernetes-validations" = reserved::build_key_rules(Usage::Declared)))]
    pub key: String,
    /// Remove only the taint with this effect. Without it, the key is removed with every effect.
    #[garde(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Effect")]
    pub effect: Option<Effect>,
    /// What to wait for. Give one or more; all must hold.
    #[garde(custom(validate_lift_condition), dive)]
    pub when: LiftWhen,
}

impl Lift {
    /// Whether this entry names the taint.
    pub fn names(&self, key: &str, effect: Effect) -> bool {
        self.key == key && self.effect.is_none_or(|own| own == effect)
    }
}

/// What must hold on a Node before a taint is lifted from it. All that is given must hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, Validate)]
#[schemars(extend("x-kubernetes-validations" = [rules::build_lift_condition_rule()]))]
#[serde(rename_all = "camelCase")]
pub struct LiftWhen {
    /// This DaemonSet's Pod on the Node is Ready, and not terminating.
    #[garde(dive)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub daemon_set_ready: Option<DaemonSetRef>,
    /// The Node's condition of this type is True.
    #[garde(length(chars, min = 1, max = syntax::MAX_KEY_LENGTH))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_condition: Option<String>,
    /// The Node has these labels. It must not be empty.
    #[garde(inner(custom(rules::validate_lift_selector)))]
    #[schemars(extend("x-kubernetes-validations" = rules::build_selector_rules()), transform = rules::limit_expressions)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
}

/// A DaemonSet in the Node's cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema, Validate)]
pub struct DaemonSetRef {
    /// The namespace of the DaemonSet.
    #[garde(custom(syntax::validate_namespace))]
    #[schemars(length(min = 1, max = syntax::MAX_NAME_LENGTH), regex(pattern = syntax::NAMESPACE))]
    pub namespace: String,
    /// The name of the DaemonSet.
    #[garde(custom(syntax::validate_object_name))]
    #[schemars(length(min = 1, max = syntax::MAX_PREFIX_LENGTH), regex(pattern = syntax::OBJECT_NAME))]
    pub name: String,
}

impl fmt::Display for DaemonSetRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
fn validate_lift_condition(when: &LiftWhen, (): &()) -> garde::Result {
    (*when != LiftWhen::default()).ok_or_else(|| garde::Error::new(EMPTY_LIFT_CONDITION))
}
