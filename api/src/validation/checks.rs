use garde::Validate;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    cross_field,
    error::{self, FieldError},
    schema,
};
use crate::{
    gate::FeatureGates,
    kind::Kind,
    rules,
    spec::{Spec, Target},
    taint::{MAX_TAINTS, MachineTaint, Taints},
    v1beta2,
};

/// The decoded spec of an object, and its validation errors.
#[derive(Clone, Debug, PartialEq)]
pub struct Checked {
    /// The spec. If there are errors, rely only on its cluster name and its target.
    pub spec: Spec,
    /// Every error.
    pub errors: Vec<FieldError>,
}

/// Checks the `spec` of a v1beta2 object. `control_plane` says whether the object has the label
/// `cluster.x-k8s.io/control-plane`.
///
/// ```
/// use taintsync_api::{Kind, validation};
///
/// let spec = serde_json::json!({"taints": [{"key": "gpu", "effect": "noschedule", "propagation": "Always"}]});
/// let errors = validation::spec(Kind::Machine, spec, false).errors;
/// assert_eq!(errors[0].to_string(), r#"spec.taints[0].effect: "noschedule" is not known; did you mean NoSchedule?"#);
/// ```
pub fn spec(kind: Kind, mut spec: Value, control_plane: bool) -> Checked {
    let mut errors = schema::repair_spec(kind, &mut spec);
    let (mut spec, mut others) = match kind {
        Kind::Machine => decode_spec::<v1beta2::MachineSpec>(spec),
        Kind::MachineSet => decode_spec::<v1beta2::MachineSetSpec>(spec),
        Kind::MachineDeployment => decode_spec::<v1beta2::MachineDeploymentSpec>(spec),
        Kind::MachinePool => decode_spec::<v1beta2::MachinePoolSpec>(spec),
    };
    others.extend(cross_field::check_spec(kind, &spec, control_plane && kind == Kind::Machine));
    // A field of the wrong shape was given a placeholder, and errors about the placeholder would only confuse.
    error::drop_overlapping(&mut others, &errors);
    errors.append(&mut others);
    if errors.iter().any(FieldError::invalidates_target) {
        spec.target = Target::Unknown;
    }
    Checked { spec, errors }
}

/// Checks a taint list in an object of your own. `path` names its field, such as `spec.taints`; `control_plane`
/// allows the key `node-role.kubernetes.io/control-plane`.
pub fn taints(taints: &[MachineTaint], path: &str, control_plane: bool) -> Vec<FieldError> {
    let mut errors = validate_values(&Taints(taints.to_vec()), path);
    errors.extend(cross_field::check_taints(taints, path, control_plane));
    errors
}

/// Checks `taints`, `absentTaints`, `lift` and `rollout` in an object of your own. Each error's path starts with one of
/// those four names. `control_plane` is as for [`taints`].
pub fn lists(lists: &v1beta2::NodeTaints, rollout: v1beta2::Rollout, control_plane: bool) -> Vec<FieldError> {
    let mut errors = [validate_values(lists, ""), validate_values(&rollout, "rollout")].concat();
    let spec = Spec::new(None, Target::Unknown, lists.clone(), rollout);
    errors.extend(cross_field::check_lists(&spec, "", control_plane));
    errors
}

/// Decodes and validates a `rollout` outside of a spec. Each error's path starts with `rollout`.
pub(crate) fn decode_rollout(mut rollout: Value) -> Result<v1beta2::Rollout, Vec<FieldError>> {
    let mut errors = schema::repair_rollout(&mut rollout);
    let rollout: v1beta2::Rollout =
        serde_json::from_value(rollout).map_err(|error| vec![FieldError::new("rollout", error.to_string())])?;
    let mut value_errors = validate_values(&rollout, "rollout");
    error::drop_overlapping(&mut value_errors, &errors);
    errors.append(&mut value_errors);
    if errors.is_empty() { Ok(rollout) } else { Err(errors) }
}

/// Validates `target` for a kind that acts as `role`. Without a target, the object selects what it owns.
#[doc(hidden)]
pub fn target(role: Kind, target: Option<&Target>) -> Vec<FieldError> {
    let is_group = role.can_own(Kind::Machine);
    let (is_supported, selector) = match target {
        Some(Target::Node { .. }) => (role == Kind::Machine, None),
        None => (is_group, None),
        Some(Target::Members(selector)) => (is_group, Some(selector)),
        Some(Target::Nodes(selector)) => (role == Kind::MachinePool, Some(selector)),
        Some(Target::ProviderIds(_)) => (role == Kind::MachinePool, None),
        Some(Target::Unknown) => return vec![FieldError::new("target", "its Nodes cannot be told")],
    };
    if !is_supported {
        return vec![FieldError::new("target", format!("a kind that acts as a {role} cannot find its Nodes this way"))];
    }
    let error = selector.and_then(|selector| rules::validate_selector(selector, &()).err());
    error.map(|error| FieldError::new("selector", error.message())).into_iter().collect()
}

/// Checks a change to a taint list in an object of your own, as an admission webhook should. `path` and
/// `control_plane` are as for [`taints`]. Pass an empty list for an absent field, and for `old` on creation.
///
/// A list that is unchanged or gone always passes, so that a stored object can still be labelled and deleted.
///
/// ```
/// use taintsync_api::{Effect, MachineTaint, validation};
///
/// let (list, off) = ([MachineTaint::always("gpu", Effect::NoSchedule)], "MachineTaintPropagation=false".parse()?);
/// assert_eq!(validation::taints_update(&list, &[], "spec.node.taints", false, off)[0].path, "spec.node.taints[0]");
/// assert_eq!(validation::taints_update(&[], &list, "spec.node.taints", false, off), []);
/// # Ok::<(), taintsync_api::GateError>(())
/// ```
pub fn taints_update(
    new: &[MachineTaint],
    old: &[MachineTaint],
    path: &str,
    control_plane: bool,
    gates: FeatureGates,
) -> Vec<FieldError> {
    if new.is_empty() || new == old {
        return Vec::new();
    }
    let mut errors = taints(new, path, control_plane);
    errors.extend(gate(new, old, path, gates));
    errors
}

/// Refuses each entry that an update adds to the list at `path`, or changes, while the feature gate is off. It suits
/// lists of [`AbsentTaint`](crate::AbsentTaint) and [`Lift`](crate::Lift) too; [`taints_update`] includes it.
pub fn gate<T: PartialEq>(new: &[T], old: &[T], path: &str, gates: FeatureGates) -> Vec<FieldError> {
    if gates.machine_taint_propagation {
        return Vec::new();
    }
    let message = "taints cannot be added or changed while the feature gate MachineTaintPropagation is off";
    let added = new.iter().enumerate().take(MAX_TAINTS).filter(|(_, entry)| !old.contains(entry));
    added.map(|(index, _)| FieldError::new(format!("{path}[{index}]"), message)).collect()
}

fn decode_spec<T: DeserializeOwned + Validate<Context = ()> + Into<Spec>>(spec: Value) -> (Spec, Vec<FieldError>) {
    match serde_json::from_value::<T>(spec) {
        Ok(typed) => {
            let errors = validate_values(&typed, "spec");
            (typed.into(), errors)
        }
        Err(error) => (Spec::default(), vec![FieldError::new("spec", error.to_string())]),
    }
}

fn validate_values(object: &impl Validate<Context = ()>, root: &str) -> Vec<FieldError> {
    let Err(report) = object.validate() else { return Vec::new() };
    report.iter().map(|(path, error)| FieldError::new(to_json_path(root, &path.to_string()), error.message())).collect()
}

/// garde names fields as Rust does, flattened ones included.
fn to_json_path(root: &str, rust_path: &str) -> String {
    let mut path = root.to_owned();
    for field in rust_path.split('.').filter(|field| !matches!(*field, "" | "group" | "node")) {
        if !field.starts_with('[') && !path.is_empty() {
            path.push('.');
        }
        for (position, word) in field.split('_').enumerate() {
            let capitals = match (position, word) {
                (0, _) => 0,
                (_, "id") => 2,
                _ => 1,
            };
            path.push_str(&word[..capitals].to_uppercase());
            path.push_str(&word[capitals..]);
        }
    }
    path
}
