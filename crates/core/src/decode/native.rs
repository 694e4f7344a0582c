//! The four kinds of `taintsync.dev`.

use kube::core::Selector;
use serde_json::Value;
use taintsync_api::{
    Target,
    names::cluster_api::CONTROL_PLANE,
    validation::{self, FieldError},
};

use super::object::RawObject;
use crate::model::{Declaration, DrainSettings, NodeTarget};

pub(super) fn decode_spec(declaration: &mut Declaration, object: &RawObject, spec: Value) -> Vec<FieldError> {
    let (kind, labels) = (declaration.id.kind, &object.metadata.labels);
    let validation::Checked { spec, errors } = validation::spec(kind, spec, labels.contains_key(CONTROL_PLANE));
    declaration.target = decode_target(spec.target);
    declaration.labels = labels.clone().into();
    declaration.taints = spec.taints;
    declaration.taints.shrink_to_fit();
    declaration.absent_taints = spec.absent_taints;
    declaration.lift = spec.lift;
    declaration.drain = Some(DrainSettings::new(&declaration.id, spec.rollout));
    errors
}

pub(super) fn decode_target(target: Target) -> NodeTarget {
    let target = match target {
        Target::Node { name, provider_id } => Ok(NodeTarget::Node { name, provider_id }),
        Target::Members(selector) => Selector::try_from(selector).map(|selector| NodeTarget::Members(Some(selector))),
        Target::Nodes(selector) => Selector::try_from(selector).map(NodeTarget::Nodes),
        Target::ProviderIds(ids) => Ok(NodeTarget::ProviderIds(ids.into_iter().collect())),
        Target::Unknown => Ok(NodeTarget::Unknown),
    };
    // A selector that passed validation always converts.
    target.unwrap_or(NodeTarget::Unknown)
}
