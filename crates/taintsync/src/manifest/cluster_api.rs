//! Validates the taints and taintsync's annotations in Cluster API objects.

use std::{
    collections::BTreeMap,
    ops::ControlFlow::{Break, Continue},
};

use serde::Deserialize;
use serde_json::Value;
use taintsync_api::{
    Kind, MAX_TAINTS, Propagation, conversion,
    names::cluster_api::{CONTROL_PLANE, GROUP},
    validation::FieldError,
};
use taintsync_core::decode;

use super::{
    native::{TAINT_ANNOTATIONS, check_string_values},
    taints::{check_core_taint, check_machine_taints, is_template},
    walk::{Visit, walk},
};

/// Larger than any valid list. Validating each entry of a longer one would be slow.
const MAX_ANNOTATION_SIZE: usize = 32 << 10;

pub(super) fn check_cluster_api_object(object: &Value) -> Vec<FieldError> {
    let (api_version, kind) = (object["apiVersion"].as_str().unwrap_or_default(), &object["kind"]);
    let mut object = object.clone();
    let mut errors = Vec::new();
    if let Some(kind) = kind.as_str().and_then(Kind::named)
        && api_version == format!("{GROUP}/v1beta1")
        && let Err(error) = conversion::restore_taints(kind, &mut object)
    {
        errors.push(FieldError::new("metadata.annotations", error.to_string()));
    }
    // Providers have `taints` fields with their own schemas.
    let has_machine_taints =
        api_version.starts_with(GROUP) || kind == "KubeadmControlPlane" || kind == "KubeadmControlPlaneTemplate";
    let is_control_plane = kind == "Machine" && !object["metadata"]["labels"][CONTROL_PLANE].is_null();
    walk(&object, |Visit { path, name, value }| {
        match name {
            "status" => {}
            "annotations" => errors.extend(check_annotations(value, path)),
            // Cluster variables and ClusterClass patches are free-form.
            "taints" if [".variables", ".patches"].iter().any(|free| path.contains(free)) => {}
            "taints" if path.ends_with(".nodeRegistration.taints") => errors.extend(check_kubeadm_taints(value, path)),
            "taints" if has_machine_taints => {
                let control_plane =
                    is_control_plane || path.contains(".controlPlane.") || path.contains(".machineTemplate.");
                errors.extend(check_machine_taints(value, path, control_plane));
            }
            _ => return Continue(()),
        }
        Break(())
    });
    errors
}

/// Skips entries with template variables, which cloud-init expands.
fn check_kubeadm_taints(list: &Value, path: &str) -> Vec<FieldError> {
    let entries = match list {
        Value::Null => return Vec::new(),
        Value::Array(entries) => entries.iter().enumerate(),
        _ => return vec![FieldError::new(path, "must be a list")],
    };
    let entries = entries.filter(|(_, taint)| !is_template(&taint.to_string()));
    let check = |(index, taint)| check_core_taint(taint, &format!("{path}[{index}]"), Propagation::OnInitialization);
    entries.map(check).filter_map(Result::err).flatten().collect()
}

fn check_annotations(annotations: &Value, path: &str) -> Vec<FieldError> {
    let own_annotations: Value =
        TAINT_ANNOTATIONS.into_iter().filter_map(|name| Some((name, annotations.get(name)?.clone()))).collect();
    let Ok(annotations) = BTreeMap::<String, String>::deserialize(&own_annotations) else {
        return check_string_values(&own_annotations, path);
    };
    if let Some((name, _)) = annotations.iter().find(|(_, text)| text.len() > MAX_ANNOTATION_SIZE) {
        let message = format!("is too long; it may have at most {MAX_TAINTS} taints");
        return vec![FieldError::new(format!("{path}.{name}"), message)];
    }
    // A template does not show whether its Machines belong to the control plane.
    let errors = decode::decode_annotations(&annotations, true).errors.into_iter();
    errors.map(|error| FieldError { path: error.path.replacen("metadata.annotations", path, 1), ..error }).collect()
}
