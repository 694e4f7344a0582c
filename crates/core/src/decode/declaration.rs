//! Decodes the metadata that all APIs share, and dispatches the rest by [`Origin`].

use chrono::{DateTime, Utc};
use taintsync_api::{
    Kind,
    names::cluster_api::{DELETE_FOR_MOVE, PAUSED, REVISION},
    validation,
};

use super::{cluster_api, custom, native, object::RawObject};
use crate::model::{Declaration, DeclarationState, FreezeCause, Mode, NodeTarget, ObjectRef, Origin, Scope};

/// Returns what `object` declares, and for which cluster. An invalid object gives a frozen declaration.
pub fn decode_declaration(mode: Mode, origin: Origin, kind: Kind, object: &RawObject) -> (Scope, Declaration) {
    let metadata = &object.metadata;
    let id = ObjectRef { kind, origin, name: metadata.name.clone() };
    let owner = metadata.controller().and_then(|owner| {
        let owner_kind = Kind::named(&owner.kind).filter(|owner_kind| owner_kind.can_own(kind))?;
        let is_same_api = Origin::from_api_version(&owner.api_version) == Some(origin);
        is_same_api.then(|| ObjectRef { kind: owner_kind, origin, name: owner.name.clone() })
    });
    let state = if metadata.annotations.contains_key(DELETE_FOR_MOVE) {
        // clusterctl replaces all annotations with this one, which can look like dropping taints or unpausing.
        DeclarationState::Frozen(FreezeCause::BeingMoved(id.clone()))
    } else if metadata.annotations.contains_key(PAUSED) {
        DeclarationState::Frozen(FreezeCause::PausedByAnnotation(id.clone()))
    } else {
        DeclarationState::Active
    };
    let revision = metadata.annotations.get(REVISION).filter(|_| kind != Kind::Machine);
    let mut declaration = Declaration {
        created_at: metadata.created_at().unwrap_or(DateTime::<Utc>::MAX_UTC),
        owner,
        revision: revision.and_then(|revision| revision.parse().ok()),
        state,
        ..Declaration::new(id, NodeTarget::Unknown)
    };
    let spec = object.spec();
    let pointer = origin.custom_kind().map_or(Some("/clusterName"), |custom| custom.cluster_name);
    let cluster_name = pointer.and_then(|pointer| spec.pointer(pointer)?.as_str()).map(String::from);
    let errors = match origin {
        Origin::Taintsync => native::decode_spec(&mut declaration, object, spec),
        Origin::ClusterApi => cluster_api::decode_spec(&mut declaration, object, spec, mode),
        Origin::Custom(custom) => custom::decode_spec(&mut declaration, custom, object, &spec),
    };
    if !errors.is_empty() {
        let cause = FreezeCause::Invalid(declaration.id.clone(), validation::summary(&errors));
        declaration.state = DeclarationState::Frozen(cause);
    }
    (Scope { namespace: metadata.namespace.clone(), cluster_name }, declaration)
}
