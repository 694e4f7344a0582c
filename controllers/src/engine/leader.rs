//! Connects the components that run only on the leader. Their state is derived from the cluster, so it is dropped with
//! the Lease.

use std::time::{Duration, Instant};

use taintsync_api::Kind;
use taintsync_core::{
    drain::EvictionOutcome,
    index::Affected,
    model::{Cause, Name, ObjectRef, Profile},
    reconcile::ReconcileContext,
};

use super::{
    admission_policy::{AdmissionPolicy, PolicyState},
    cache::{CacheChange, ClusterCache},
    context::{Context, Timer},
    event_queue::EventQueue,
    gauges::{Gauge, GaugeValues},
    next_step::ReconcileInputs,
    node_reconciler::NodeReconciler,
    object_writer::ObjectWriter,
    protocol::{Command, ConsistentRead, Now, Reply, ReportUpdate, RequestId},
    read_barrier::{ReadBarrier, Unblocked},
    status_writer::{StatusInputs, awaits_applied},
    watch_catch_up::WatchCatchUp,
    work_queue::Priority,
    workloads::Workloads,
};
use crate::client::CallError;

/// A change that affects at most this many Nodes is urgent.
const MAX_URGENT_NODES: usize = 2;
/// Watches fail and resume one by one. Writes wait this long for the others, so that statuses do not flap.
const OUTAGE_GRACE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Leader {
    read_barrier: ReadBarrier,
    admission_policy: AdmissionPolicy,
    reconciler: NodeReconciler,
    pub(super) workloads: Workloads,
    catch_up: WatchCatchUp,
    object_writer: ObjectWriter,
    event_queue: EventQueue,
    recovery: Recovery,
}

/// After an outage the Nodes may come from a restored etcd while the cached declarations do not. So Node writes wait
/// until the declarations are watched again too.
#[derive(Clone, Copy, Default)]
enum Recovery {
    #[default]
    Done,
    AwaitingNodes,
    AwaitingDeclarations {
        deadline: Instant,
    },
}

impl Leader {
    pub(super) fn new(cache: &ClusterCache, cx: &mut Context) -> Self {
        let mut leader = Self::default();
        leader.require_catch_up_for_all(cache, cx);
        leader.enqueue_all(cache, cx);
        leader
    }

    pub(super) fn handle_changes(&mut self, cache: &mut ClusterCache, cx: &mut Context) {
        for change in std::mem::take(&mut cache.index.changes) {
            self.handle_change(change, cache, cx);
        }
    }

    fn handle_change(&mut self, change: CacheChange, cache: &ClusterCache, cx: &mut Context) {
        self.workloads.handle_cluster_change(cx);
        match change {
            CacheChange::DeclarationUpserted { id, affected, has_new_generation, may_have_new_namespace_or_crd } => {
                if may_have_new_namespace_or_crd {
                    self.read_barrier.invalidate_uids(cx);
                }
                if has_new_generation {
                    self.require_catch_up(&id, cache, cx);
                    self.object_writer.handle_new_generation(&id);
                }
                self.object_writer.enqueue(&id, Priority::Bulk);
                self.enqueue_for_declaration(&id, &affected, cache, cx);
            }
            CacheChange::DeclarationDeleted(id, affected) => {
                self.read_barrier.uids.mark_possibly_deleted(cx.next_logical_time());
                self.catch_up.remove(&id);
                self.enqueue_for_declaration(&id, &affected, cache, cx);
                self.object_writer.remove(&id, cx);
                cx.commands.push(Command::Report(ReportUpdate::Withdraw(id)));
            }
            CacheChange::KindInvalidated(kind) => {
                self.read_barrier.reset(cx);
                self.object_writer.handle_relist(kind);
                self.require_catch_up_for_all(cache, cx);
                self.workloads.invalidate_pod_lists(cx);
            }
            CacheChange::NodeUpserted { name, affected, has_new_taint_state } => {
                let node = cache.index.node(&name);
                let external = node.filter(|node| !self.reconciler.is_result_of_own_write(node));
                if let Some(node) = external.filter(|_| has_new_taint_state) {
                    // Whoever changed them may have acted on declarations that we have not seen yet.
                    self.read_barrier.mark_stale(&name, cx.next_logical_time());
                    // The previous leader may have recorded an eviction, which must count before our own write ends.
                    if self.reconciler.is_writing(&name) {
                        self.workloads.load_drain_state(node, &cache.rules);
                    }
                }
                let is_drift = external.is_some() && self.reconciler.is_idle(&name);
                self.reconciler.enqueue(&name, if is_drift { Priority::Urgent } else { Priority::Bulk }, cx);
                self.enqueue_affected(&affected, Priority::Urgent, cache, cx);
            }
            CacheChange::NodeDeleted(name, affected) => {
                self.reconciler.remove(&name, cx);
                self.read_barrier.remove(&name);
                self.workloads.remove_node(&name, &cache.index, cx);
                self.enqueue_affected(&affected, Priority::Urgent, cache, cx);
            }
            CacheChange::NodesRelisted => {
                self.reconciler.handle_relist();
                self.catch_up.reset();
                self.require_catch_up_for_all(cache, cx);
                self.admission_policy.check_now();
                self.workloads.drop_caches(cx);
                self.enqueue_all(cache, cx);
            }
            CacheChange::WatchStateChanged => {
                self.handle_watch_state(cache, cx.now.instant);
                self.enqueue_all(cache, cx);
            }
            CacheChange::ClusterChanged => {
                if cache.find_write_blocker().is_some() {
                    self.workloads.drop_caches(cx);
                }
                self.enqueue_all(cache, cx);
            }
        }
    }

    fn handle_watch_state(&mut self, cache: &ClusterCache, now: Instant) {
        let deadline = now + OUTAGE_GRACE_PERIOD;
        self.recovery = match self.recovery {
            _ if cache.nodes.failure().is_some() => Recovery::AwaitingNodes,
            _ if cache.declarations.watch_failure().is_none() => Recovery::Done,
            Recovery::AwaitingNodes => Recovery::AwaitingDeclarations { deadline },
            unchanged => unchanged,
        };
        let has_failure = cache.nodes.failure().is_some() || cache.declarations.watch_failure().is_some();
        // A workload cluster that has never connected is reported at once.
        let has_connected = !cache.is_workload_cluster() || cache.nodes.is_listed();
        self.object_writer.paused_until = (has_failure && has_connected).then_some(deadline);
    }

    /// After a relist the cache may be older than the one on which a group's Nodes were counted.
    fn require_catch_up_for_all(&mut self, cache: &ClusterCache, cx: &mut Context) {
        for group in cache.index.declarations().groups() {
            self.require_catch_up(group, cache, cx);
        }
    }

    fn require_catch_up(&mut self, id: &ObjectRef, cache: &ClusterCache, cx: &mut Context) {
        if id.kind != Kind::Machine && cache.declarations.get(id).is_some_and(awaits_applied) {
            self.catch_up.require(id, cx.next_logical_time());
            self.object_writer.enqueue(id, Priority::Bulk);
        }
    }

    fn enqueue_for_declaration(&mut self, id: &ObjectRef, affected: &Affected, cache: &ClusterCache, cx: &mut Context) {
        // Nothing is affected if only the object's status has changed.
        if affected.declarations.is_empty() {
            return;
        }
        self.enqueue_template_children(id, cache);
        affected.nodes.iter().for_each(|name| self.reconciler.skip_backoff(name));
        let priority = if affected.nodes.len() <= MAX_URGENT_NODES { Priority::Urgent } else { Priority::Bulk };
        self.enqueue_affected(affected, priority, cache, cx);
    }

    fn enqueue_template_children(&mut self, id: &ObjectRef, cache: &ClusterCache) {
        let declarations = cache.index.declarations();
        let Some(group) = declarations.get(id).filter(|group| group.copied_taint_ids().is_some()) else { return };
        for child in declarations.children(group) {
            self.enqueue_template_children(&child.id, cache);
            self.object_writer.enqueue(&child.id, Priority::Bulk);
        }
    }

    fn enqueue_affected(&mut self, affected: &Affected, priority: Priority, cache: &ClusterCache, cx: &mut Context) {
        affected.declarations.iter().for_each(|id| self.object_writer.enqueue(id, priority));
        let priority = if affected.nodes.len() <= MAX_URGENT_NODES { priority } else { Priority::Bulk };
        let changed_at = cx.next_logical_time();
        for name in affected.nodes.iter().filter(|name| cache.index.node(name).is_some()) {
            self.read_barrier.mark_stale(name, changed_at);
            self.reconciler.enqueue(name, priority, cx);
        }
    }

    fn enqueue_all(&mut self, cache: &ClusterCache, cx: &mut Context) {
        let nodes = cache.index.nodes().map(|node| node.name.clone()).collect();
        let declarations = cache.index.declarations().iter().map(|declaration| declaration.id.clone()).collect();
        self.enqueue_affected(&Affected { nodes, declarations }, Priority::Bulk, cache, cx);
    }

    pub(super) fn handle_reply(&mut self, id: RequestId, reply: Reply, cache: &mut ClusterCache, cx: &mut Context) {
        match reply {
            Reply::NotSent => {
                self.reconciler.cancel_write(id, cx);
                self.workloads.handle_eviction_reply(id, EvictionOutcome::NotSent, cx);
                self.object_writer.cancel_write(id, cx.now.instant);
            }
            Reply::PatchNode(result) => {
                if let Some((expected, outcome)) = self.reconciler.finish_write(id, result, cache, cx) {
                    cache.nodes.apply_write(id, expected, outcome, &mut cache.index);
                }
            }
            Reply::Evict(outcome) => self.workloads.handle_eviction_reply(id, outcome, cx),
            Reply::PatchObject(result) => self.object_writer.finish_write(id, result, cx),
            Reply::ConsistentRead(result) => self.handle_consistent_read(id, result, cache, cx),
            Reply::MaxNodeVersion(result) => self.catch_up.handle_reply(id, result, cx),
            Reply::Lookup(result) => self.workloads.handle_lookup_reply(id, result, cx),
            Reply::EnsurePolicy(result) => self.admission_policy.handle_reply(id, result, cx),
            Reply::CreateEvent(result) => self.event_queue.handle_reply(id, result, cx),
        }
    }

    fn handle_consistent_read(
        &mut self,
        id: RequestId,
        result: Result<ConsistentRead, CallError>,
        cache: &mut ClusterCache,
        cx: &mut Context,
    ) {
        let Some(result) = self.read_barrier.check_resource_versions(id, result, &cache.declarations) else { return };
        let result = result.map(|ConsistentRead { listings, uids }| {
            for (query, listing) in listings {
                cache.declarations.apply_consistent_read(&query, listing, &mut cache.index, cx.now.instant);
            }
            uids
        });
        // Whatever the read has changed makes its Nodes stale again, so this must precede `finish_read`.
        self.handle_changes(cache, cx);
        match self.read_barrier.finish_read(id, result, &cache.scope.namespace, cx) {
            Unblocked::Nodes(nodes) => nodes.iter().for_each(|name| self.reconciler.enqueue(name, Priority::Bulk, cx)),
            Unblocked::All => self.enqueue_all(cache, cx),
        }
    }

    pub(super) fn handle_timeouts(&mut self, cx: &mut Context) {
        while let Some(timer) = cx.timers.pop_expired(cx.now.instant) {
            match timer {
                Timer::Node(name) => self.reconciler.handle_timeout(&name, &mut self.workloads, cx),
                Timer::Object(id) => self.object_writer.enqueue(&id, Priority::Bulk),
                _ => {}
            }
        }
    }

    /// Starts every request that can start now, in order of urgency.
    pub(super) fn poll(&mut self, cache: &ClusterCache, is_watching_nodes: bool, cx: &mut Context) {
        if !cache.is_active() {
            return;
        }
        let blocker = cache.find_write_blocker();
        let may_write_nodes = blocker.is_none() && is_watching_nodes;
        if may_write_nodes && cache.nodes.is_listed() {
            self.poll_nodes(cache, cx);
        }
        if !may_write_nodes || cache.nodes.is_listed() {
            let cluster_cause = blocker.or_else(|| cache.declarations.watch_failure().cloned().map(Cause::Frozen));
            let (reconciler, catch_up) = (&self.reconciler, &mut self.catch_up);
            self.object_writer.poll(&mut StatusInputs { cache, reconciler, catch_up, cluster_cause }, cx);
        }
        if may_write_nodes {
            for id in self.catch_up.poll(cache, &mut self.read_barrier, cx) {
                self.object_writer.enqueue(&id, Priority::Urgent);
                cx.timers.set(&Timer::ObjectWriter, Some(cx.now.instant));
            }
            self.read_barrier.poll(cache, cx);
        }
        if self.reconciler.is_busy(cx.now.instant) || self.object_writer.is_busy() {
            self.event_queue.last_busy_at = Some(cx.now.instant);
        }
        self.event_queue.poll(cx);
    }

    fn poll_nodes(&mut self, cache: &ClusterCache, cx: &mut Context) {
        if let Recovery::AwaitingDeclarations { deadline } = self.recovery
            && !cx.poll_deadline(&Timer::Recovery, Some(deadline))
        {
            return;
        }
        let tracks_provenance = cache.rules.conventions.profile != Profile::ClusterApi;
        // In the management cluster, the policy is installed with the CRDs.
        let policy = if tracks_provenance && cache.is_workload_cluster() {
            self.admission_policy.poll(cx)
        } else {
            PolicyState::AlwaysPresent
        };
        let freeze = cache.declarations.watch_failure().or(self.read_barrier.freeze_cause()).cloned();
        let scope_uids = self.read_barrier.uids.get().cloned();
        if policy == PolicyState::Unchecked || (scope_uids.is_none() && freeze.is_none()) {
            return;
        }
        let context = ReconcileContext {
            cluster_freeze: freeze.as_ref(),
            scope_uids: scope_uids.as_ref().filter(|_| tracks_provenance),
            is_move_in_progress: cache.declarations.is_move_in_progress(cx.now.instant),
            ..ReconcileContext::new(&cache.rules, cx.now.wall)
        };
        let now = cx.now.instant;
        // Until the watch has delivered our write, it may not have delivered a label that deselects the Node.
        let may_evict = |name: &Name, read_barrier: &ReadBarrier, reconciler: &NodeReconciler| {
            freeze.is_none()
                && !read_barrier.is_stale(name)
                && reconciler.has_no_pending_write(name, now)
                && cache.index.node(name).is_some_and(|node| cache.nodes.has_reached_version(node.latest_version()))
        };
        for name in
            self.workloads.take_nodes_to_decide(|name| may_evict(name, &self.read_barrier, &self.reconciler), cx)
        {
            if cache.index.node(&name).is_some() {
                self.reconciler.enqueue(&name, Priority::Bulk, cx);
            }
        }
        let (read_barrier, workloads) = (&mut self.read_barrier, &mut self.workloads);
        self.reconciler.poll(&mut ReconcileInputs { cache, context, policy, read_barrier, workloads }, cx);

        for (name, priority) in std::mem::take(&mut self.reconciler.status_updates) {
            let former = cache.index.former_declarations(&name).iter();
            let former = former.filter_map(|name| Some(&cache.index.declarations().find_by_name(name)?.id));
            for id in cache.index.selecting_declarations(&name).iter().chain(former) {
                self.object_writer.enqueue(id, priority);
            }
        }
        // The drain scheduler must know every draining Node before it starts another.
        if self.reconciler.has_decided_all() {
            let capacity = self.reconciler.spare_capacity(cache, now);
            self.workloads.poll(|name| may_evict(name, &self.read_barrier, &self.reconciler), capacity, cx);
        }
        self.reconciler.update_timer(cx);
    }

    pub(super) fn is_idle(&self, now: Now) -> bool {
        !self.reconciler.is_busy(now.instant) && self.event_queue.is_idle()
    }

    pub(super) fn gauges(&self, cache: &ClusterCache) -> GaugeValues {
        let is_unreachable = cache.nodes.failure().is_some() && !cache.declarations.is_empty();
        self.reconciler.gauges + is_unreachable.then_some(Gauge::UnreachableClusters).into_iter().collect()
    }
}
