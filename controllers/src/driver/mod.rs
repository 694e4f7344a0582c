//! The I/O around the engines. It decides nothing: it delivers their inputs and executes their commands.

mod cluster_task;
mod connection;
mod consistent_read;
mod kind_watch;
mod metrics;
mod readiness;
mod requests;
mod router;
mod shared;
mod supervisor;
mod workloads;

pub use self::readiness::Readiness;
pub(crate) use self::{metrics::Metrics, readiness::NODES_COMPONENT, router::run, shared::Shared};
