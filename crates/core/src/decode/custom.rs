//! An embedder's kinds.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::{Value, json};
use taintsync_api::{
    Kind,
    validation::{self, FieldError},
};

use super::{native::decode_target, object::RawObject};
use crate::{
    model::{
        CustomKind, Declaration, DeclarationState, DrainSettings, FreezeCause, NodeTarget, ObjectRef, Origin,
        OwnerReference,
    },
    support::get_panic_message,
};

pub(super) fn decode_spec(
    declaration: &mut Declaration,
    kind: &CustomKind,
    object: &RawObject,
    spec: &Value,
) -> Vec<FieldError> {
    let metadata = &object.metadata;
    let json = json!({
        "apiVersion": kind.api_version(),
        "kind": kind.kind,
        "metadata": {
            "name": metadata.name,
            "namespace": metadata.namespace,
            "uid": metadata.uid,
            "generation": metadata.generation,
            "labels": metadata.labels,
            "annotations": metadata.annotations,
            "deletionTimestamp": metadata.deletion_timestamp,
        },
        "spec": spec,
        "status": object.status(),
    });
    declaration.labels = metadata.labels.clone().into();
    declaration.owner = metadata.controller().and_then(|owner| resolve_owner(owner, kind));
    // This runs the embedder's code. A panic on one object must not end the watch of its kind.
    let declared = match catch_unwind(AssertUnwindSafe(|| (kind.decode)(json))) {
        Ok(Ok(declared)) => declared,
        Ok(Err(error)) => return vec![FieldError::new("its content", error.to_string())],
        Err(panic) => return vec![FieldError::new("declared() panicked", get_panic_message(&panic))],
    };

    let mut errors = validation::target(kind.role, declared.target.as_ref());
    if errors.is_empty() {
        declaration.target = declared.target.map_or(NodeTarget::Members(None), decode_target);
    }
    let is_control_plane = declared.is_control_plane && kind.role == Kind::Machine;
    errors.extend(validation::lists(&declared.lists, declared.rollout.clone(), is_control_plane));
    declaration.taints = declared.lists.taints.map_or_default(Vec::from);
    declaration.absent_taints = declared.lists.absent_taints;
    declaration.lift = declared.lists.lift;
    errors.extend(kind.names.validate_keys("taints", declaration.taints.iter().map(|taint| &taint.key)));
    errors.extend(kind.names.validate_keys("absentTaints", declaration.absent_taints.iter().map(|absent| &absent.key)));
    errors.extend(kind.names.validate_keys("lift", declaration.lift.iter().map(|lift| &lift.key)));

    declaration.drain = Some(DrainSettings::new(&declaration.id, declared.rollout));
    declaration.revision = declared.revision;
    if declared.is_paused {
        declaration.state = DeclarationState::Frozen(FreezeCause::Paused(declaration.id.clone()));
    }
    errors
}

fn resolve_owner(owner: &OwnerReference, owned_kind: &CustomKind) -> Option<ObjectRef> {
    let (group, _) = owner.api_version.split_once('/')?;
    let kind = owned_kind.owners.iter().find(|kind| kind.group == group && kind.kind == owner.kind)?;
    Some(ObjectRef { kind: kind.role, origin: Origin::Custom(kind), name: owner.name.clone() })
}
