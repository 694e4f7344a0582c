//! The `labelSelector` of a Pod rule: its limits and syntax, in Rust and in the CRD's schema.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::Schema;
use serde_json::{Value, json};

use crate::{rules, syntax};

/// The maximum length of `matchLabels`, `matchExpressions` and each `values`.
const MAX_ITEMS: usize = 64;

#[expect(clippy::trivially_copy_pass_by_ref, reason = "garde passes its context by reference")]
pub(crate) fn validate_selector(selector: &LabelSelector, (): &()) -> garde::Result {
    let expressions = selector.match_expressions.as_deref().unwrap_or_default();
    let value_counts = expressions.iter().filter_map(|expression| expression.values.as_ref()).map(Vec::len);
    for (field, length) in [
        ("matchLabels", selector.match_labels.iter().flatten().count()),
        ("matchExpressions", expressions.len()),
        ("values", value_counts.max().unwrap_or_default()),
    ] {
        if length > MAX_ITEMS {
            return Err(garde::Error::new(format!("{field} must have at most {MAX_ITEMS} items")));
        }
    }
    rules::validate_selector(selector, &())
}

/// Returns the rules of every selector, and those for label keys, which `pattern` cannot express.
pub(crate) fn build_rules() -> Value {
    let has_short_prefix = |key: &str| format!("{key}.indexOf('/') <= {}", syntax::MAX_PREFIX_LENGTH);
    let label_keys = format!(
        "!has(self.matchLabels) || self.matchLabels.all(k, k.matches(r'{}') && {})",
        syntax::KEY,
        has_short_prefix("k")
    );
    let expression_keys =
        format!("!has(self.matchExpressions) || self.matchExpressions.all(e, {})", has_short_prefix("e.key"));
    let key_rules = [(label_keys, ".matchLabels"), (expression_keys, ".matchExpressions")]
        .map(|(rule, path)| json!({"rule": rule, "message": "each key must be a valid label key", "fieldPath": path}));
    rules::build_selector_rules().as_array().into_iter().flatten().cloned().chain(key_rules).collect()
}

pub(crate) fn add_limits(selector: &mut Schema) {
    let value = json!({"maxLength": syntax::MAX_NAME_LENGTH, "pattern": format!("^$|{}", syntax::VALUE)});
    let key = json!({"maxLength": syntax::MAX_KEY_LENGTH, "pattern": syntax::KEY});
    for (path, limits) in [
        ("matchLabels", &json!({"maxProperties": MAX_ITEMS})),
        ("matchLabels/additionalProperties", &value),
        ("matchExpressions", &json!({"maxItems": MAX_ITEMS})),
        ("matchExpressions/items/properties/key", &key),
        ("matchExpressions/items/properties/operator", &json!({"maxLength": "DoesNotExist".len()})),
        ("matchExpressions/items/properties/values", &json!({"maxItems": MAX_ITEMS})),
        ("matchExpressions/items/properties/values/items", &value),
    ] {
        if let Some(Value::Object(schema)) = selector.pointer_mut(&format!("/properties/{path}")) {
            schema.extend(limits.as_object().cloned().unwrap_or_default());
        }
    }
}
