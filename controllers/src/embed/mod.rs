//! The documented API for embedders, which the crate root re-exports.

mod controller;
mod node_sync;
mod report;
mod reports;

pub use self::{
    controller::{Controller, StartError},
    node_sync::{NodeSync, SyncError, ignoring_heartbeats, node_by_provider_id, sync_node},
    report::Report,
    reports::{ObjectName, Reports},
};
