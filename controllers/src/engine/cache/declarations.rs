//! One cluster's declarations, updated by the watches and by consistent reads.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use taintsync_core::{
    decode::ClusterView,
    model::{Cause, FreezeCause, Name, ObjectRef, Scope},
};

use super::change::{CacheChange, TrackedIndex};
use crate::{
    client::{Listing, WatchEvent},
    watched::{CachedObject, Filter, Payload, Query, ServedKind, WatchState, WatchedKind, WatchedObject},
};

/// `clusterctl move` deletes objects one by one. For this long after it marks one, every deletion counts as a move.
const MOVE_DURATION: Duration = Duration::from_mins(5);

pub(crate) struct DeclarationCache {
    kinds: BTreeMap<WatchedKind, KindCache>,
    move_ends_at: Option<Instant>,
}

struct KindCache {
    state: WatchState,
    objects: HashMap<Name, CachedObject>,
    /// Only for `WatchedKind::Clusters`, which has at most one object per engine.
    cluster: Option<ClusterView>,
    /// The cache is complete up to this version. A consistent read can advance it, making older watch events obsolete.
    resource_version: u64,
    /// Objects that a consistent read found missing at a version after `resource_version`.
    tombstones: BTreeMap<Name, u64>,
}

impl DeclarationCache {
    pub(super) fn new(scope: &Scope, watches: impl IntoIterator<Item = (WatchedKind, WatchState)>) -> Self {
        let watches = watches
            .into_iter()
            .filter(|(kind, _)| scope.cluster_name.is_some() || !kind.is_only_for_workload_clusters());
        let kinds = watches.map(|(kind, state)| {
            let (objects, cluster, resource_version, tombstones) = <_>::default();
            (kind, KindCache { state, objects, cluster, resource_version, tombstones })
        });
        Self { kinds: kinds.collect(), move_ends_at: None }
    }

    pub(crate) fn is_listing(&self) -> bool {
        self.kinds.values().any(|cache| cache.state == WatchState::Listing)
    }

    /// The kinds that decisions depend on. A kubeconfig stays valid while its watch fails.
    fn decision_inputs(&self) -> impl Iterator<Item = &KindCache> {
        self.kinds.iter().filter(|(kind, _)| **kind != WatchedKind::Kubeconfigs).map(|(_, cache)| cache)
    }

    pub(crate) fn watch_failure(&self) -> Option<&FreezeCause> {
        self.decision_inputs()
            .find_map(|cache| if let WatchState::Failed(cause) = &cache.state { Some(cause) } else { None })
    }

    /// The kinds that are being watched, each with its number of objects.
    pub(crate) fn served_kinds(&self) -> impl Iterator<Item = (ServedKind, usize)> {
        self.decision_inputs().filter_map(|cache| Some((cache.served()?, cache.objects.len())))
    }

    pub(crate) fn resource_versions(&self) -> BTreeMap<WatchedKind, u64> {
        self.kinds.iter().map(|(kind, cache)| (*kind, cache.resource_version)).collect()
    }

    pub(crate) fn get(&self, id: &ObjectRef) -> Option<&CachedObject> {
        self.kinds.get(&WatchedKind::of(id))?.objects.get(&id.name)
    }

    /// Returns `None` unless the object's kind is being watched.
    pub(crate) fn served_kind(&self, id: &ObjectRef) -> Option<ServedKind> {
        self.kinds.get(&WatchedKind::of(id))?.served()
    }

    pub(crate) fn has_objects(&self, kind: WatchedKind) -> bool {
        self.kinds.get(&kind).is_some_and(|cache| !cache.objects.is_empty())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.kinds.values().all(|cache| cache.objects.is_empty())
    }

    pub(crate) fn cluster(&self) -> Option<&ClusterView> {
        self.kinds.get(&WatchedKind::Clusters)?.cluster.as_ref()
    }

    pub(crate) fn find_cluster_pause(&self, scope: &Scope) -> Option<Cause> {
        ClusterView::find_pause(self.kinds.get(&WatchedKind::Clusters)?.cluster.as_ref(), scope)
    }

    pub(crate) fn is_move_in_progress(&self, now: Instant) -> bool {
        Some(now) < self.move_ends_at
    }

    pub(crate) fn set_watch_state(&mut self, kind: WatchedKind, state: WatchState, index: &mut TrackedIndex) {
        let Some(cache) = self.kinds.get_mut(&kind) else { return };
        let old_state = std::mem::replace(&mut cache.state, state);
        if [&old_state, &cache.state].iter().any(|state| matches!(state, WatchState::Failed(_))) {
            index.changes.extend([CacheChange::KindInvalidated(kind), CacheChange::WatchStateChanged]);
        }
    }

    pub(crate) fn handle_event(
        &mut self,
        kind: WatchedKind,
        event: WatchEvent<WatchedObject>,
        index: &mut TrackedIndex,
        now: Instant,
    ) {
        let Some(cache) = self.kinds.get_mut(&kind) else { return };
        let objects = match event {
            // It applies even if it is older than the cache: after a restore of etcd, versions start lower.
            WatchEvent::Listed(listing) => {
                cache.resource_version = listing.resource_version;
                cache.tombstones.clear();
                index.changes.push(CacheChange::KindInvalidated(kind));
                cache.remove_unlisted(&listing.items, u64::MAX, index);
                listing.items
            }
            WatchEvent::Upserted(object) if cache.try_advance_version(object.resource_version) => {
                let is_newer = cache.object_version(&object.name) < Some(object.resource_version);
                is_newer.then_some(object).into_iter().collect()
            }
            WatchEvent::Deleted(object) if cache.try_advance_version(object.resource_version) => {
                return cache.remove_object(&object.name, object.resource_version, index);
            }
            _ => return,
        };
        self.insert_objects(kind, objects, index, now);
    }

    pub(crate) fn apply_consistent_read(
        &mut self,
        query: &Query,
        listing: Listing<WatchedObject>,
        index: &mut TrackedIndex,
        now: Instant,
    ) {
        let (kind, Listing { resource_version, mut items }) = (query.served.kind, listing);
        let Some(cache) = self.kinds.get_mut(&kind).filter(|cache| cache.resource_version <= resource_version) else {
            return;
        };
        match &query.filter {
            Filter::All => cache.remove_unlisted(&items, resource_version, index),
            Filter::Name(name) if items.iter().all(|object| object.name != *name) => {
                let tombstone = cache.tombstones.entry(name.clone()).or_default();
                *tombstone = resource_version.max(*tombstone);
                cache.remove_object(name, resource_version, index);
            }
            Filter::Name(_) | Filter::MachinesOfPool(_) | Filter::MachinesOfNode { .. } => {}
        }
        // The list is correct as of its own version, even for an object that a restore of etcd has reverted.
        items.retain(|object| cache.object_version(&object.name) <= Some(resource_version) && !cache.contains(object));
        if query.filter == Filter::All {
            cache.try_advance_version(resource_version);
        }
        self.insert_objects(kind, items, index, now);
    }

    fn insert_objects(
        &mut self,
        kind: WatchedKind,
        objects: Vec<WatchedObject>,
        index: &mut TrackedIndex,
        now: Instant,
    ) {
        let Some(cache) = self.kinds.get_mut(&kind) else { return };
        for object in objects {
            match object.payload {
                Payload::Declaration(cached) => {
                    if cached.is_being_moved {
                        self.move_ends_at = Some(now + MOVE_DURATION);
                    }
                    cache.insert_declaration(*cached, index);
                }
                Payload::Cluster(cluster) => cache.set_cluster(Some(cluster), index),
                Payload::Kubeconfig(_) | Payload::Tombstone => {}
            }
        }
    }
}

impl KindCache {
    fn served(&self) -> Option<ServedKind> {
        if let WatchState::Watching(served) = self.state { Some(served) } else { None }
    }

    /// Returns false if the cache is already past `resource_version`.
    fn try_advance_version(&mut self, resource_version: u64) -> bool {
        self.resource_version = self.resource_version.max(resource_version);
        self.tombstones.retain(|_, deleted_at| resource_version <= *deleted_at);
        self.resource_version == resource_version
    }

    fn object_version(&self, name: &Name) -> Option<u64> {
        self.objects.get(name).map(|object| object.resource_version).or(self.tombstones.get(name).copied())
    }

    /// Compares the content too, because after a restore of etcd a resourceVersion is reused.
    fn contains(&self, object: &WatchedObject) -> bool {
        let (Payload::Declaration(new), Some(old)) = (&object.payload, self.objects.get(&object.name)) else {
            return false;
        };
        (old.resource_version, &old.uid, &old.declaration) == (new.resource_version, &new.uid, &new.declaration)
    }

    fn insert_declaration(&mut self, mut new: CachedObject, index: &mut TrackedIndex) {
        let id = new.declaration.id.clone();
        let old = self.objects.get(&id.name);
        let is_recreated = old.is_some_and(|old| old.uid != new.uid);
        // Most events change only the status. The index then keeps its `Arc`, so share that one.
        if let Some(old) = old.filter(|old| old.declaration == new.declaration) {
            new.declaration = old.declaration.clone();
        }
        index.changes.push(CacheChange::DeclarationUpserted {
            id: id.clone(),
            affected: index.inner.insert_declaration(new.declaration.clone()),
            has_new_generation: is_recreated || old.is_none_or(|old| old.generation != new.generation),
            may_have_new_namespace_or_crd: is_recreated || self.objects.is_empty(),
        });
        self.objects.insert(id.name, new);
    }

    fn remove_unlisted(&mut self, listed: &[WatchedObject], max_version: u64, index: &mut TrackedIndex) {
        if listed.is_empty() {
            self.set_cluster(None, index);
        }
        let listed: HashSet<_> = listed.iter().map(|object| &object.name).collect();
        let unlisted: BTreeSet<_> = self.objects.keys().filter(|name| !listed.contains(name)).cloned().collect();
        for name in unlisted {
            self.remove_object(&name, max_version, index);
        }
    }

    /// Does nothing if the cached object is newer than `max_version`.
    fn remove_object(&mut self, name: &Name, max_version: u64, index: &mut TrackedIndex) {
        self.set_cluster(None, index);
        if self.object_version(name) <= Some(max_version)
            && let Some(object) = self.objects.remove(name)
        {
            let id = &object.declaration.id;
            index.changes.push(CacheChange::DeclarationDeleted(id.clone(), index.inner.remove_declaration(id)));
        }
    }

    fn set_cluster(&mut self, cluster: Option<ClusterView>, index: &mut TrackedIndex) {
        if std::mem::replace(&mut self.cluster, cluster) != self.cluster {
            index.changes.push(CacheChange::ClusterChanged);
        }
    }
}
