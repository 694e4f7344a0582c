//! Validates taints outside the spec of a `taintsync.dev` object.

use serde_json::{Value, json};
use taintsync_api::{
    Kind, MAX_TAINTS, MachineTaint, Propagation,
    reserved::{self, Usage},
    validation::{self, FieldError},
};

/// Truncates to `MAX_TAINTS + 1` entries: still invalid, but cheap to validate.
pub(super) fn truncate_list(list: &mut Value) {
    if let Value::Array(entries) = list {
        entries.truncate(MAX_TAINTS + 1);
    }
}

pub(super) fn check_machine_taints(list: &Value, path: &str, control_plane: bool) -> Vec<FieldError> {
    let mut spec = json!({"taints": list});
    truncate_list(&mut spec["taints"]);
    let errors = validation::spec(Kind::Machine, spec, control_plane).errors.into_iter();
    let rebase = |text: &str| text.replacen("spec.taints", path, 1);
    errors.map(|error| FieldError::new(rebase(&error.path), rebase(&error.message))).collect()
}

/// Validates a core/v1 taint at `path`. Reserved keys are allowed, as they are for the kubelet.
pub(crate) fn check_core_taint(
    taint: &Value,
    path: &str,
    propagation: Propagation,
) -> Result<MachineTaint, Vec<FieldError>> {
    let mut entry = taint.clone();
    let reserved_key =
        taint["key"].as_str().filter(|key| reserved::find_reservation_reason(key, Usage::Declared).is_some());
    if let Some(fields) = entry.as_object_mut() {
        fields.retain(|name, value| name != "timeAdded" && (name != "value" || value != ""));
        fields.insert("propagation".into(), json!(propagation));
        if reserved_key.is_some() {
            fields.insert("key".into(), "placeholder".into());
        }
    }
    let mut checked = validation::spec(Kind::Machine, json!({"taints": [entry]}), true);
    match checked.spec.taints.pop() {
        Some(taint) if checked.errors.is_empty() => {
            Ok(MachineTaint { key: reserved_key.map_or(taint.key, String::from), ..taint })
        }
        _ => {
            let rebase =
                |error: FieldError| FieldError { path: error.path.replacen("spec.taints[0]", path, 1), ..error };
            Err(checked.errors.into_iter().map(rebase).collect())
        }
    }
}

/// Returns true if `text` has an unexpanded variable, such as `{{ name }}` or `${NAME}`.
pub(crate) fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains('$')
}
