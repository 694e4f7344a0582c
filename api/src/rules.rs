//! CEL rules of the CRDs, and the selector validation that they mirror.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::Schema;
use serde_json::{Value, json};

use crate::{hint, syntax};

const EMPTY_SELECTOR: &str = "must not be empty; to select everything, say so with an Exists expression";
const OPERATOR_VALUES: &str = "In and NotIn need values; Exists and DoesNotExist take none";
pub(crate) const ONE_POOL_TARGET: &str = "set either nodeSelector or providerIDList, and not both";
pub(crate) const ABSENT_AND_DECLARED: &str = "absentTaints cannot name a taint that taints declares";
pub(crate) const LIFTS_ALWAYS: &str =
    "lift cannot name a taint that is declared Always; give it propagation: OnInitialization";
pub(crate) const EMPTY_LIFT_CONDITION: &str = "set at least one of daemonSetReady, nodeCondition and nodeSelector";
pub(crate) const NO_POD_MATCHER: &str = "set at least one of ownerKind, namespace and labelSelector";

/// The most expressions in the selector of a `lift`. With no limit, the API server finds its CEL too costly.
const MAX_EXPRESSIONS: usize = 64;

pub(crate) fn build_absent_taints_rule() -> Value {
    let rule = "!has(self.taints) || !has(self.absentTaints) || self.absentTaints.all(a, \
                !self.taints.exists(t, t.key == a.key && (!has(a.effect) || t.effect == a.effect)))";
    json!({"rule": rule, "message": ABSENT_AND_DECLARED, "fieldPath": ".absentTaints"})
}

pub(crate) fn build_lift_propagation_rule() -> Value {
    let rule = "!has(self.taints) || !has(self.lift) || self.lift.all(l, !self.taints.exists(t, \
                t.propagation == 'Always' && t.key == l.key && (!has(l.effect) || t.effect == l.effect)))";
    json!({"rule": rule, "message": LIFTS_ALWAYS, "fieldPath": ".lift"})
}

pub(crate) fn build_lift_condition_rule() -> Value {
    let rule = "has(self.daemonSetReady) || has(self.nodeCondition) || has(self.nodeSelector)";
    json!({"rule": rule, "message": EMPTY_LIFT_CONDITION})
}

pub(crate) fn build_pod_matcher_rule() -> Value {
    json!({"rule": "has(self.ownerKind) || has(self.__namespace__) || has(self.labelSelector)", "message": NO_POD_MATCHER})
}

pub(crate) fn build_pool_target_rule() -> Value {
    json!({"rule": "has(self.nodeSelector) != has(self.providerIDList)", "message": ONE_POOL_TARGET})
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
pub(crate) fn validate_selector(selector: &LabelSelector, (): &()) -> garde::Result {
    let labels = || selector.match_labels.iter().flatten();
    let expressions = || selector.match_expressions.iter().flatten();
    if labels().count() + expressions().count() == 0 {
        return Err(garde::Error::new(EMPTY_SELECTOR));
    }
    for expression in expressions() {
        let needs_values = match expression.operator.as_str() {
            "In" | "NotIn" => true,
            "Exists" | "DoesNotExist" => false,
            other => {
                let hint = hint::suggest_choice(other, &["In", "NotIn", "Exists", "DoesNotExist"]);
                return Err(garde::Error::new(format!("{} is not an operator; {hint}", hint::quote_truncated(other))));
            }
        };
        if needs_values == expression.values.as_ref().is_none_or(Vec::is_empty) {
            return Err(garde::Error::new(OPERATOR_VALUES));
        }
    }
    let mut keys = labels().map(|(key, _)| key).chain(expressions().map(|expression| &expression.key));
    keys.try_for_each(|key| syntax::validate_qualified_name(key))?;
    let values = labels().map(|(_, value)| value).chain(expressions().flat_map(|each| each.values.iter().flatten()));
    values.filter(|value| !value.is_empty()).try_for_each(|value| syntax::validate_value(value, &()))
}

pub(crate) fn build_selector_rules() -> Value {
    let not_empty = "(has(self.matchLabels) && size(self.matchLabels) > 0) || \
                     (has(self.matchExpressions) && size(self.matchExpressions) > 0)";
    let operators = "!has(self.matchExpressions) || self.matchExpressions.all(e, has(e.values) && size(e.values) > 0 \
                     ? e.operator == 'In' || e.operator == 'NotIn' \
                     : e.operator == 'Exists' || e.operator == 'DoesNotExist')";
    json!([{"rule": not_empty, "message": EMPTY_SELECTOR}, {"rule": operators, "message": OPERATOR_VALUES}])
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
pub(crate) fn validate_lift_selector(labels: &LabelSelector, (): &()) -> garde::Result {
    if labels.match_expressions.as_ref().is_some_and(|expressions| expressions.len() > MAX_EXPRESSIONS) {
        return Err(garde::Error::new(format!("matchExpressions must have at most {MAX_EXPRESSIONS} items")));
    }
    validate_selector(labels, &())
}

pub(crate) fn limit_expressions(selector: &mut Schema) {
    if let Some(expressions) = selector.pointer_mut("/properties/matchExpressions") {
        expressions["maxItems"] = MAX_EXPRESSIONS.into();
    }
}
