//! Computes a declaration's status from the diagnostics of its Nodes.

mod conditions;
mod progress;

pub use self::{
    conditions::{build_conditions, build_taints_applied, describe_unselected_node},
    progress::{DeclarationStatus, compute_status},
};
