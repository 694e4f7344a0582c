//! Decides the taints and annotations of one Node. Start at `decide`.

mod always;
mod attribution;
mod context;
mod decide;
mod node_phase;
pub mod node_predicate;
mod one_time;
mod outdated;
mod ownership;
pub mod patch;
mod provenance;
mod removals;
mod risk;
mod taint_diff;

pub use self::{
    attribution::attribute_edit,
    context::{AnnotationTrust, Decision, ReconcileContext, ReconcilePass},
    decide::decide,
    node_phase::NodePhase,
    ownership::OtherManagers,
    risk::WriteRisk,
};
