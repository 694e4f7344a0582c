//! Decodes taintsync's kinds, an embedder's and Cluster API's into one [`Declaration`](crate::model::Declaration), so
//! that no decision depends on which API an object came from.

mod annotations;
mod cluster_api;
mod custom;
mod declaration;
pub mod managed_fields;
mod native;
mod object;
mod pod;

pub use self::{
    annotations::{AnnotatedTaints, decode_annotations},
    cluster_api::ClusterView,
    declaration::decode_declaration,
    object::RawObject,
};
