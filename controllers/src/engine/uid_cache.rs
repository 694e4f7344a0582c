//! The UIDs of the namespace and the CRDs. Deleting one deletes its declarations, whose taints must then stay.

use taintsync_core::model::{FreezeCause, ScopeUids};

use super::{context::LogicalTime, protocol::RequestId};
use crate::watched::FetchedUids;

#[derive(Default)]
pub(super) struct UidCache {
    /// `None` until the first fetch.
    uids: Option<ScopeUids>,
    /// Set while the namespace or a CRD is missing or being deleted.
    pub(super) freeze_cause: Option<FreezeCause>,
    possibly_deleted_at: LogicalTime,
    possibly_recreated_at: LogicalTime,
    /// The latest request that fetched them.
    fetched_by: RequestId,
}

impl UidCache {
    pub(super) fn get(&self) -> Option<&ScopeUids> {
        self.uids.as_ref()
    }

    /// The next consistent read then fetches them too, so no taint is removed before that.
    pub(super) fn mark_possibly_deleted(&mut self, time: LogicalTime) {
        self.possibly_deleted_at = time;
    }

    /// In addition, they are [stale](Self::is_stale) until then.
    pub(super) fn mark_possibly_recreated(&mut self, time: LogicalTime) {
        (self.possibly_recreated_at, self.possibly_deleted_at) = (time, time);
    }

    /// Returns true if the UIDs may be older than a cached declaration.
    pub(super) fn is_stale(&self) -> bool {
        self.fetched_by < self.possibly_recreated_at
    }

    pub(super) fn needs_fetch(&self) -> bool {
        self.fetched_by <= self.possibly_deleted_at || self.freeze_cause.is_some()
    }

    /// Stores the result of the request `id`, and returns true if it replaced different UIDs.
    pub(super) fn update(&mut self, id: RequestId, fetched: FetchedUids, namespace: &str) -> bool {
        if id < self.fetched_by {
            return false;
        }
        let missing = match fetched.namespace {
            None => Some(format!("namespace {namespace}")),
            Some(_) => fetched.crds.iter().find(|(_, uid)| uid.is_none()).map(|(kind, _)| format!("the CRD {kind}")),
        };
        (self.freeze_cause, self.fetched_by) = (missing.map(FreezeCause::ScopeDeleted), id);
        self.uids.replace(fetched.into()).is_some_and(|old| Some(old) != self.uids)
    }
}
