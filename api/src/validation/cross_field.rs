//! Rules that span several fields. `rules` has the equivalent CEL.

use super::error::FieldError;
use crate::{
    hint,
    kind::Kind,
    names::CONTROL_PLANE_ROLE,
    reserved::CONTROL_PLANE_ONLY,
    rules::{ABSENT_AND_DECLARED, LIFTS_ALWAYS, ONE_POOL_TARGET},
    spec::{Spec, Target},
    taint::{MAX_TAINTS, MachineTaint, Propagation},
};

pub(super) fn check_spec(kind: Kind, spec: &Spec, control_plane: bool) -> Vec<FieldError> {
    let mut errors = check_lists(spec, &format!("{}.", kind.taints_parent().join(".")), control_plane);
    if kind == Kind::MachinePool && spec.target == Target::Unknown {
        errors.push(FieldError::new("spec.nodeSelector", ONE_POOL_TARGET));
    }
    errors
}

pub(super) fn check_lists(spec: &Spec, prefix: &str, control_plane: bool) -> Vec<FieldError> {
    let mut errors = check_taints(&spec.taints, &format!("{prefix}taints"), control_plane);
    for (index, absent) in spec.absent_taints.iter().enumerate().take(MAX_TAINTS) {
        if spec.taints.iter().any(|taint| absent.names(&taint.key, taint.effect)) {
            errors.push(FieldError::new(format!("{prefix}absentTaints[{index}]"), ABSENT_AND_DECLARED));
        }
    }
    let always = || spec.taints.iter().filter(|taint| taint.propagation == Propagation::Always);
    for (index, lift) in spec.lift.iter().enumerate().take(MAX_TAINTS) {
        if always().any(|taint| lift.names(&taint.key, taint.effect)) {
            errors.push(FieldError::new(format!("{prefix}lift[{index}]"), LIFTS_ALWAYS));
        }
    }
    errors
}

pub(super) fn check_taints(taints: &[MachineTaint], path: &str, control_plane: bool) -> Vec<FieldError> {
    let mut errors = Vec::new();
    // A longer list is refused for its length, and comparing all its pairs would be slow.
    for (index, taint) in taints.iter().enumerate().take(MAX_TAINTS) {
        if taint.key == CONTROL_PLANE_ROLE && !control_plane {
            errors.push(FieldError::new(format!("{path}[{index}].key"), CONTROL_PLANE_ONLY));
        }
        if let Some(first) = taints[..index].iter().position(|earlier| earlier.same_slot(taint)) {
            let (key, effect) = (hint::quote_truncated(&taint.key), taint.effect);
            let message = format!("key {key} with effect {effect} is also in {path}[{first}]; keep one of the two");
            errors.push(FieldError::new(format!("{path}[{index}]"), message));
        }
    }
    errors
}
