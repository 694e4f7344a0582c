//! Our annotations on Cluster API's objects, in `beside` mode.

use std::collections::BTreeMap;

use taintsync_api::{
    MAX_TAINTS, MachineTaint, Propagation, names, text,
    v1beta2::Rollout,
    validation::{self, FieldError},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AnnotatedTaints {
    /// `None` if the object has neither taints annotation.
    pub taints: Option<Vec<MachineTaint>>,
    pub rollout: Rollout,
    pub errors: Vec<FieldError>,
}

/// `is_control_plane` allows the key `node-role.kubernetes.io/control-plane`.
pub fn decode_annotations(annotations: &BTreeMap<String, String>, is_control_plane: bool) -> AnnotatedTaints {
    let to_error = |name: &str, message: String| FieldError::new(format!("metadata.annotations.{name}"), message);
    let mut decoded = AnnotatedTaints::default();
    for (name, propagation) in
        [(names::TAINTS_ANNOTATION, Propagation::Always), (names::ONE_TIME_ANNOTATION, Propagation::OnInitialization)]
    {
        let Some(list) = annotations.get(name) else { continue };
        let taints = decoded.taints.get_or_insert_default();
        match text::parse(list, propagation) {
            Ok(parsed) if parsed.is_empty() => {}
            Ok(parsed) => {
                // One entry too many is enough for the list to be rejected, and validating thousands would be slow.
                taints.extend(parsed.into_iter().take(MAX_TAINTS + 1));
                // The two lists are validated as one, since a taint cannot be in both.
                for error in validation::taints(taints, "entry ", is_control_plane) {
                    let message = error.to_string();
                    if decoded.errors.iter().all(|earlier| earlier.message != message) {
                        decoded.errors.push(to_error(name, message));
                    }
                }
            }
            Err(error) => decoded.errors.push(to_error(name, error.to_string())),
        }
    }
    match annotations.get(names::ROLLOUT_ANNOTATION).map(|text| text.parse::<Rollout>()) {
        Some(Ok(rollout)) => decoded.rollout = rollout,
        Some(Err(hint)) => decoded.errors.push(to_error(names::ROLLOUT_ANNOTATION, hint.to_string())),
        None => {}
    }
    decoded
}
