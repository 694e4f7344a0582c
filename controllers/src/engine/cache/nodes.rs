//! Updates the index from the Node watch and from the replies to our own writes, and tracks the watch's progress.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use taintsync_core::model::{Cause, ManagedNodeFields, Name, NodeView, Scope};
use tracing::{info, warn};

use super::change::{CacheChange, TrackedIndex};
use crate::{
    client::{PatchOutcome, WatchEvent},
    engine::{context::LogicalTime, protocol::RequestId},
};

#[derive(Default)]
pub(crate) struct NodeCache {
    /// How messages name the cluster.
    cluster: String,
    has_kubeconfig: bool,
    is_listed: bool,
    failure: Option<Cause>,
    /// The resourceVersion of the latest watch event.
    watch_version: u64,
    /// Our writes that the watch has not delivered yet, by their resulting resourceVersion.
    undelivered_writes: BTreeMap<u64, RequestId>,
    /// The latest write that the watch has delivered. It has therefore delivered everything that happened before.
    last_delivered_write: RequestId,
}

impl NodeCache {
    pub(super) fn new(scope: &Scope) -> Self {
        let cluster = if scope.cluster_name.is_some() { format!("cluster {scope}") } else { "this cluster".into() };
        Self { cluster, ..Self::default() }
    }

    pub(crate) fn has_kubeconfig(&self) -> bool {
        self.has_kubeconfig
    }

    pub(crate) fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub(crate) fn failure(&self) -> Option<&Cause> {
        self.failure.as_ref()
    }

    pub(crate) fn has_reached_version(&self, resource_version: u64) -> bool {
        resource_version <= self.watch_version
    }

    pub(crate) fn has_delivered_write_after(&self, time: LogicalTime) -> bool {
        time < self.last_delivered_write
    }

    pub(crate) fn has_undelivered_write_after(&self, time: LogicalTime) -> bool {
        self.undelivered_writes.values().any(|id| time < *id)
    }

    /// The Nodes stay in the index, since a new kubeconfig is nearly always for the same cluster.
    pub(crate) fn handle_reconnect(&mut self, has_kubeconfig: bool, index: &mut TrackedIndex) {
        (self.has_kubeconfig, self.is_listed, self.failure) = (has_kubeconfig, false, None);
        index.changes.extend([CacheChange::NodesRelisted, CacheChange::WatchStateChanged]);
    }

    pub(crate) fn handle_event(&mut self, event: WatchEvent<NodeView>, index: &mut TrackedIndex) {
        match event {
            WatchEvent::Listed(listing) => {
                (self.is_listed, self.watch_version) = (true, listing.resource_version);
                self.undelivered_writes.clear();
                index.changes.push(CacheChange::NodesRelisted);
                replace_nodes(listing.items, index);
                self.set_failure(None, index);
            }
            // The index is ahead of the watch if we read the Node after a failed precondition.
            WatchEvent::Upserted(node) | WatchEvent::Deleted(node)
                if index.node(&node.name).is_some_and(|cached| node.resource_version < cached.resource_version) =>
            {
                self.advance_watch(node.resource_version);
            }
            WatchEvent::Upserted(node) => {
                self.advance_watch(node.resource_version);
                // An event from before our latest write has valid labels and conditions, but outdated managed fields.
                let newer = index.node(&node.name).filter(|cached| node.resource_version < cached.latest_version());
                insert_node(
                    newer.map(|cached| overlay_write(&node, cached, cached.latest_version())).unwrap_or(node),
                    index,
                );
            }
            WatchEvent::Deleted(node) => {
                self.advance_watch(node.resource_version);
                remove_node(&node.name, index);
            }
            WatchEvent::Failed(error) => self.set_failure(Some(error.to_string()), index),
            WatchEvent::Resumed => self.set_failure(None, index),
            WatchEvent::Expired => {}
        }
    }

    /// Applies the outcome of the write `id`, so that the next decision need not wait for the watch. `expected` is the
    /// Node that the write was decided on, with the written fields.
    pub(crate) fn apply_write(
        &mut self,
        id: RequestId,
        expected: NodeView,
        outcome: PatchOutcome,
        index: &mut TrackedIndex,
    ) {
        if let PatchOutcome::Written(resource_version) = outcome {
            self.undelivered_writes.insert(resource_version, id);
            self.advance_watch(self.watch_version);
        }
        // The watch may already have delivered the Node's deletion or its new registration.
        let Some(cached) = index.node(&expected.name).filter(|cached| cached.uid == expected.uid) else { return };
        let cached_version = cached.resource_version;
        match outcome {
            PatchOutcome::Written(resource_version) if cached_version < resource_version => {
                let affected = index.inner.insert_node(overlay_write(cached, &expected, resource_version));
                index.changes.push(CacheChange::NodeUpserted {
                    name: expected.name,
                    affected,
                    has_new_taint_state: false,
                });
            }
            // The first case includes a `current` with a lower version, after a restore of etcd.
            PatchOutcome::PreconditionFailed(Some(current))
                if cached_version == expected.resource_version || cached_version < current.resource_version =>
            {
                insert_node(current, index);
            }
            PatchOutcome::PreconditionFailed(None) => remove_node(&expected.name, index),
            PatchOutcome::Written(_) | PatchOutcome::PreconditionFailed(_) => {}
        }
    }

    /// Drops the Nodes of a cluster that is no longer watched.
    pub(crate) fn clear(&mut self, index: &mut TrackedIndex) {
        *self =
            Self { cluster: std::mem::take(&mut self.cluster), has_kubeconfig: self.has_kubeconfig, ..Self::default() };
        index.changes.extend([CacheChange::NodesRelisted, CacheChange::WatchStateChanged]);
        replace_nodes(Vec::new(), index);
    }

    pub(crate) fn set_failure(&mut self, error: Option<String>, index: &mut TrackedIndex) {
        let failure = error.map(|error| Cause::NodeWatchFailed { cluster: self.cluster.clone(), error });
        match &failure {
            unchanged if *unchanged == self.failure => return,
            Some(failure) => warn!("{failure}"),
            None => info!("watching the Nodes of {} again", self.cluster),
        }
        self.failure = failure;
        index.changes.push(CacheChange::WatchStateChanged);
    }

    fn advance_watch(&mut self, resource_version: u64) {
        self.watch_version = resource_version.max(self.watch_version);
        while let Some(write) = self.undelivered_writes.first_entry().filter(|write| *write.key() <= self.watch_version)
        {
            self.last_delivered_write = write.remove().max(self.last_delivered_write);
        }
    }
}

/// Returns `node` with the managed fields of `written`.
fn overlay_write(node: &NodeView, written: &NodeView, written_version: u64) -> NodeView {
    let managed = ManagedNodeFields::clone(&written.managed);
    NodeView { written_version: Some(written_version), ..node.with_managed_fields(managed) }
}

fn insert_node(node: NodeView, index: &mut TrackedIndex) {
    let name = node.name.clone();
    if index.node(&name).is_some_and(|old| old.uid != node.uid) {
        remove_node(&name, index);
    }
    let old = index.node(&name);
    let is_heartbeat = old.is_some_and(|old| old.has_same_inputs(&node));
    let has_new_taint_state = old.is_some_and(|old| old.managed != node.managed);
    let affected = index.inner.insert_node(node);
    if !is_heartbeat {
        index.changes.push(CacheChange::NodeUpserted { name, affected, has_new_taint_state });
    }
}

fn remove_node(name: &Name, index: &mut TrackedIndex) {
    index.changes.push(CacheChange::NodeDeleted(name.clone(), index.inner.remove_node(name)));
}

fn replace_nodes(nodes: Vec<NodeView>, index: &mut TrackedIndex) {
    let listed: HashSet<_> = nodes.iter().map(|node| &node.name).collect();
    let deleted: BTreeSet<_> =
        index.nodes().map(|node| &node.name).filter(|name| !listed.contains(name)).cloned().collect();
    for name in deleted {
        remove_node(&name, index);
    }
    // `NodesRelisted` enqueues every Node anyway. `NodeDeleted` stays, to reset a Node that has registered again.
    for node in nodes {
        insert_node(node, index);
        index.changes.pop_if(|change| matches!(change, CacheChange::NodeUpserted { .. }));
    }
}

#[cfg(test)]
mod tests {
    use taintsync_api::Effect;
    use taintsync_core::model::Taint;

    use super::*;

    #[test]
    fn an_event_from_before_our_write_updates_the_labels_but_not_the_taints() {
        let (mut cache, mut index) = (NodeCache::default(), TrackedIndex::default());
        let node = NodeView { name: "a".into(), resource_version: 1, ..NodeView::default() };
        cache.handle_event(WatchEvent::Upserted(node.clone()), &mut index);
        let taints = vec![Taint::new("gpu", Effect::NoSchedule)];
        let written = node.with_managed_fields(ManagedNodeFields { taints, ..<_>::default() });
        cache.apply_write(RequestId(1), written.clone(), PatchOutcome::Written(3), &mut index);

        let relabeled = NodeView { resource_version: 2, labels: [("pool".into(), "p".into())].into(), ..node };
        cache.handle_event(WatchEvent::Upserted(relabeled.clone()), &mut index);
        assert_eq!(
            index.node("a"),
            Some(&NodeView { managed: written.managed, written_version: Some(3), ..relabeled })
        );
    }
}
