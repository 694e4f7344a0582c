use std::ops::Deref;

use taintsync_core::{
    index::{Affected, ClusterIndex},
    model::{Name, ObjectRef},
};

use crate::watched::WatchedKind;

/// One update of the cache. `Leader::handle_change` turns it into work.
pub(crate) enum CacheChange {
    /// A declaration's object was created or updated, possibly only in its status.
    DeclarationUpserted {
        id: ObjectRef,
        affected: Affected,
        has_new_generation: bool,
        /// It is the first of its kind or has a new UID, as after its namespace or CRD was recreated.
        may_have_new_namespace_or_crd: bool,
    },
    DeclarationDeleted(ObjectRef, Affected),
    /// After a restore of etcd, anything known about this kind before may be wrong.
    KindInvalidated(WatchedKind),
    /// A Node was created, or updated in a field that decisions read.
    NodeUpserted {
        name: Name,
        affected: Affected,
        has_new_taint_state: bool,
    },
    NodeDeleted(Name, Affected),
    /// The Nodes were listed again, or are no longer watched.
    NodesRelisted,
    /// A watch has failed or resumed.
    WatchStateChanged,
    /// Cluster API's `Cluster` was created, deleted, paused, unpaused or relabeled.
    ClusterChanged,
}

/// The index, and the changes to the cache that have not been dispatched yet.
#[derive(Default)]
pub(crate) struct TrackedIndex {
    pub(super) inner: ClusterIndex,
    pub(crate) changes: Vec<CacheChange>,
}

impl Deref for TrackedIndex {
    type Target = ClusterIndex;

    fn deref(&self) -> &ClusterIndex {
        &self.inner
    }
}
