//! The validating webhook.

use serde::Deserialize;
use serde_json::{Value, json};
use taintsync_api::{
    Effect, FeatureGates, Kind, MachineTaint, Spec, conversion,
    names::{API_VERSION, GROUP, cluster_api::CONTROL_PLANE},
    reserved::OUT_OF_SERVICE,
    v1beta2::Strategy,
    validation::{self, FieldError},
};

use crate::review::{BadReview, Review};

/// Only `uid` is typed, so that a malformed object is still denied under its uid.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    #[serde(default)]
    operation: Value,
    #[serde(default)]
    object: Value,
    #[serde(default)]
    old_object: Value,
}

/// The admission result for an object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Why it is denied. It is allowed if this is empty.
    pub errors: Vec<FieldError>,
    /// Warnings for the client.
    pub warnings: Vec<String>,
}

/// Answers the JSON of an `AdmissionReview`.
pub fn review(body: &[u8], gates: FeatureGates) -> Result<Vec<u8>, BadReview> {
    let Request { uid, operation, object, old_object } = serde_json::from_slice::<Review<_>>(body)?.request;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (kind, name) = (text(&object["kind"]), text(&object["metadata"]["name"]));
    let Verdict { errors, warnings } =
        if operation == "DELETE" { Verdict::default() } else { judge(object, old_object, gates) };
    let mut response = json!({"uid": uid, "allowed": errors.is_empty(), "warnings": warnings});
    if !errors.is_empty() {
        let to_cause =
            |error: &FieldError| json!({"reason": "FieldValueInvalid", "field": error.path, "message": error.message});
        let causes = errors.iter().map(to_cause);
        let all = errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
        response["status"] = json!({
            "status": "Failure",
            "code": 422,
            "reason": "Invalid",
            "message": format!("{kind} {name:?} is invalid: {all}"),
            "details": {"group": GROUP, "kind": kind, "name": name, "causes": causes.collect::<Vec<_>>()},
        });
    }
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Ok(serde_json::to_vec(&review)?)
}

/// Validates an object of either version. `old` is null when it is being created.
pub fn judge(mut new: Value, mut old: Value, gates: FeatureGates) -> Verdict {
    let deny = |path: &str, message: String| Verdict { errors: vec![FieldError::new(path, message)], ..<_>::default() };
    let Some(kind) = new["kind"].as_str().and_then(Kind::named) else {
        return deny("kind", format!("this is not an object of {GROUP}"));
    };
    if let Err(error) = conversion::convert_json(&mut new, API_VERSION) {
        return deny("metadata", error.to_string());
    }
    let inputs = |object: &mut Value| (object["spec"].take(), !object["metadata"]["labels"][CONTROL_PLANE].is_null());
    let new = inputs(&mut new);
    let old = conversion::convert_json(&mut old, API_VERSION).ok().map(|()| inputs(&mut old));
    // Labels, finalizers and deletion must work on whatever is stored, even if it got in while we were down.
    if old.as_ref() == Some(&new) {
        return Verdict::default();
    }
    let old = old.map_or_default(|(spec, control_plane)| validation::spec(kind, spec, control_plane).spec);
    let validation::Checked { spec: new, mut errors } = validation::spec(kind, new.0, new.1);
    errors.extend(check_feature_gate(kind, &new, &old, gates));
    let warnings = if errors.is_empty() { warn_about_unpaced_taints(&new, &old) } else { Vec::new() };
    Verdict { errors, warnings }
}

fn check_feature_gate(kind: Kind, new: &Spec, old: &Spec, gates: FeatureGates) -> Vec<FieldError> {
    let path = |list: &str| format!("{}.{list}", kind.taints_parent().join("."));
    let mut errors = validation::gate(&new.taints, &old.taints, &path("taints"), gates);
    errors.extend(validation::gate(&new.absent_taints, &old.absent_taints, &path("absentTaints"), gates));
    errors.extend(validation::gate(&new.lift, &old.lift, &path("lift"), gates));
    errors
}

fn warn_about_unpaced_taints(new: &Spec, old: &Spec) -> Vec<String> {
    let warning = |taint: &MachineTaint| {
        let reason = if taint.key == OUT_OF_SERVICE {
            "this key is never paced"
        } else if new.rollout.strategy() == Strategy::Immediate {
            "the rollout is Immediate"
        } else {
            return None;
        };
        Some(format!("{taint} deletes Pods at once, regardless of their PodDisruptionBudgets: {reason}"))
    };
    let added = new.taints.iter().filter(|taint| taint.effect == Effect::NoExecute && !old.taints.contains(taint));
    added.filter_map(warning).collect()
}
