//! Requests to one API server.

mod collection;
mod error;
pub(crate) mod kubeconfig;
pub(crate) mod leadership;
pub(crate) mod lease;
mod list;
pub mod list_watch;
mod node_patch;
mod request;
mod retry_after;
pub mod workloads;

pub use self::{
    collection::Collection,
    error::CallError,
    list::Listing,
    list_watch::WatchEvent,
    node_patch::PatchOutcome,
    request::{ApiClient, PatchKind, configure_dedicated},
};
pub(crate) use self::{error::is_webhook_denial, node_patch::patch_node};
