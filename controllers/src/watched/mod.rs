//! The kinds that are watched in the management cluster, the one that stores the declarations. Everything that differs
//! between taintsync's API, Cluster API's and an embedder's is here or in `taintsync_core::decode`.

mod cached_object;
mod kind;
mod object;
mod observed_status;
mod query;
mod uids;

pub(crate) use self::{
    cached_object::{CachedObject, StatusSink},
    object::{KubeconfigSecret, Payload},
    query::{list_query, plan_queries},
};
pub use self::{
    kind::{ServedKind, WatchState, WatchedKind},
    object::WatchedObject,
    query::{Filter, Query},
    uids::FetchedUids,
};
