use chrono::{DateTime, Utc};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use taintsync_api::{
    names::{GROUP, RECONCILING, STALLED, TAINTS_APPLIED},
    v1beta2::Reason,
};

use crate::{
    model::{Cause, Problem, Rules},
    support::time,
};

/// The API server rejects a condition with a longer message.
const MAX_MESSAGE_BYTES: usize = 4096;

pub fn build_taints_applied(
    Problem { reason, message, .. }: &Problem,
    generation: i64,
    now: DateTime<Utc>,
) -> Condition {
    Condition {
        type_: TAINTS_APPLIED.into(),
        status: if *reason == Reason::Applied { "True" } else { "False" }.into(),
        reason: reason.to_string(),
        message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
        observed_generation: Some(generation),
        last_transition_time: time::to_kubernetes(now),
    }
}

/// Returns `TaintsApplied`, and unless that is True also kstatus's `Reconciling` or `Stalled`.
pub fn build_conditions(cause: &Cause, generation: i64, now: DateTime<Utc>) -> Vec<Condition> {
    let taints_applied = build_taints_applied(&cause.into(), generation, now);
    if cause.reason() == Reason::Applied {
        return vec![taints_applied];
    }
    let type_ = if cause.is_stalled() { STALLED } else { RECONCILING }.into();
    let kstatus = Condition { type_, status: "True".into(), ..taints_applied.clone() };
    vec![taints_applied, kstatus]
}

/// Returns the message for a Node that has the startup taint and that no declaration in `namespace` selects.
pub fn describe_unselected_node(rules: &Rules, namespace: &str) -> String {
    let names = rules.conventions.names;
    if names.domain == GROUP {
        format!("the startup taint stays until a Machine or MachinePool in namespace {namespace} selects this Node")
    } else {
        format!("the taint {} stays until an object in namespace {namespace} selects this Node", names.startup)
    }
}
