//! Delays a harmful write until a consistent read has verified the cached declarations of its Node.
//!
//! Each kind has its own watch, and any of them may lag. A taint that looks undeclared may have moved to a kind that
//! lags, and a new Node may have a group that has not been delivered. So a change makes each Node that it affects
//! *stale*, until a consistent read that started after the change has returned. One read serves all waiting Nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use foldhash::HashMap;
use taintsync_core::{
    model::{FreezeCause, Name},
    support::Backoff,
};
use tracing::{debug, warn};

use super::{
    cache::{ClusterCache, DeclarationCache},
    context::{Context, LogicalTime, Timer},
    protocol::{ConsistentRead, Request, RequestId},
    uid_cache::UidCache,
    work_queue::Priority,
};
use crate::{
    client::{CallError, Listing},
    watched::{FetchedUids, Filter, Query, WatchedKind, WatchedObject, plan_queries},
};

/// A read for up to this many Nodes lists only their own Machines.
const MAX_NODES_PER_READ: usize = 8;
const MAX_CONCURRENT_READS: usize = 4;

#[derive(Default)]
pub(super) struct ReadBarrier {
    stale_since: HashMap<Name, LogicalTime>,
    /// The Nodes that wait for a read. The urgent ones get reads of their own, which need not list all Machines.
    urgent_waiters: BTreeSet<Name>,
    bulk_waiters: BTreeSet<Name>,
    uid_waiters: BTreeSet<Name>,
    reads: BTreeMap<RequestId, InFlightRead>,
    /// The latest completed read with `ReadScope::All`.
    last_full_read: RequestId,
    full_read_required_after: Option<LogicalTime>,
    /// During a stream of changes, full reads are spaced out to leave the server's time to the writes.
    next_full_read_at: Option<Instant>,
    pub(super) uids: UidCache,
    failure: Option<FreezeCause>,
    backoff: Backoff,
}

#[derive(Debug, PartialEq, Eq)]
enum ReadScope {
    /// With no Nodes, the read fetches only the UIDs.
    Nodes(Vec<Name>),
    All,
}

struct InFlightRead {
    scope: ReadScope,
    started_at: Instant,
    fetches_uids: bool,
    /// The cache's version of each kind when the read started.
    min_versions: BTreeMap<WatchedKind, u64>,
}

/// The Nodes to reconcile after a read.
pub(super) enum Unblocked {
    Nodes(Vec<Name>),
    /// The UIDs or the freeze have changed.
    All,
}

impl ReadBarrier {
    /// Why every Node is frozen.
    pub(super) fn freeze_cause(&self) -> Option<&FreezeCause> {
        self.uids.freeze_cause.as_ref().or(self.failure.as_ref())
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn is_stale(&self, node: &str) -> bool {
        self.stale_since.contains_key(node)
    }

    pub(super) fn mark_stale(&mut self, node: &Name, changed_at: LogicalTime) {
        self.stale_since.insert(node.clone(), changed_at);
    }

    pub(super) fn invalidate_uids(&mut self, cx: &mut Context) {
        self.uids.mark_possibly_recreated(cx.next_logical_time());
        if self.failure.is_none() {
            self.backoff.skip_delay();
        }
    }

    /// Discards the reads in flight, since etcd may have been restored after they were served.
    pub(super) fn reset(&mut self, cx: &mut Context) {
        self.reads.clear();
        self.uids.mark_possibly_recreated(cx.next_logical_time());
        self.backoff.skip_delay();
    }

    /// Requests a read for `node`. [`Self::finish_read`] returns the Node once it is no longer stale.
    pub(super) fn wait_for_read(&mut self, node: &Name, priority: Priority) {
        let is_urgent =
            priority != Priority::Bulk && self.urgent_waiters.len() < MAX_NODES_PER_READ * MAX_CONCURRENT_READS;
        if is_urgent { &mut self.urgent_waiters } else { &mut self.bulk_waiters }.insert(node.clone());
    }

    pub(super) fn wait_for_uids(&mut self, node: &Name) {
        self.uid_waiters.insert(node.clone());
    }

    pub(super) fn cancel_wait(&mut self, node: &str) {
        self.urgent_waiters.remove(node);
        self.bulk_waiters.remove(node);
        self.uid_waiters.remove(node);
    }

    pub(super) fn remove(&mut self, node: &str) {
        self.stale_since.remove(node);
        self.cancel_wait(node);
    }

    /// Returns true if a read of all declarations that started after `time` has completed. Otherwise requests one.
    pub(super) fn ensure_full_read_after(&mut self, time: LogicalTime) -> bool {
        let is_done = time < self.last_full_read;
        if !is_done {
            self.full_read_required_after = self.full_read_required_after.max(Some(time));
        }
        is_done
    }

    pub(super) fn poll(&mut self, cache: &ClusterCache, cx: &mut Context) {
        let declarations = &cache.declarations;
        while declarations.watch_failure().is_none()
            && self.reads.len() < MAX_CONCURRENT_READS
            && cx.poll_deadline(&Timer::ReadBarrier, self.backoff.retry_at(cx.now.instant))
            && let Some(scope) = self.choose_next_read(cx)
        {
            let plan = |(served, object_count)| match &scope {
                ReadScope::All => vec![Query { served, filter: Filter::All }],
                ReadScope::Nodes(nodes) => {
                    plan_queries(served, object_count, nodes, &cache.index, &cache.rules.conventions)
                }
            };
            let queries: Vec<_> = declarations.served_kinds().flat_map(plan).collect();
            let kinds: Vec<_> = declarations.served_kinds().map(|(served, _)| served.kind).collect();
            let lists_all = queries.len() == kinds.len() && queries.iter().all(|query| query.filter == Filter::All);
            let read = InFlightRead {
                scope: if lists_all { ReadScope::All } else { scope },
                started_at: cx.now.instant,
                fetches_uids: self.uids.needs_fetch(),
                min_versions: declarations.resource_versions(),
            };
            let crds = read.fetches_uids.then_some(kinds);
            self.reads.insert(cx.send_request(Request::ConsistentRead { queries, crds }), read);
        }
    }

    fn choose_next_read(&self, cx: &mut Context) -> Option<ReadScope> {
        if self.freeze_cause().is_some() {
            // One read at a time probes whether the freeze can end.
            let scope = if self.is_failing() { ReadScope::All } else { ReadScope::Nodes(Vec::new()) };
            return self.reads.is_empty().then_some(scope);
        }
        let lacks_read = |node: &&Name| {
            let mut later_reads = self.reads.range(self.stale_since.get(*node).copied().unwrap_or_default()..);
            later_reads.all(|(_, read)| matches!(&read.scope, ReadScope::Nodes(nodes) if !nodes.contains(node)))
        };
        let has_many_waiters = self.bulk_waiters.len() > MAX_NODES_PER_READ;
        let mut nodes: Vec<_> =
            self.urgent_waiters.iter().filter(lacks_read).take(MAX_NODES_PER_READ).cloned().collect();
        if nodes.is_empty() && !has_many_waiters {
            nodes.extend(self.bulk_waiters.iter().filter(lacks_read).cloned());
        }
        let is_full_read_due = (has_many_waiters || self.full_read_required_after.is_some())
            && self.reads.values().all(|read| read.scope != ReadScope::All)
            && cx.poll_deadline(&Timer::ReadBarrier, self.next_full_read_at);
        let needs_uids = self.uids.needs_fetch() && self.reads.values().all(|read| !read.fetches_uids);
        // The last slot is reserved for a full read, which a stream of joining Nodes would otherwise starve.
        let is_last_slot = self.reads.len() + 1 == MAX_CONCURRENT_READS;
        if (nodes.is_empty() && !needs_uids) || (is_full_read_due && is_last_slot) {
            is_full_read_due.then_some(ReadScope::All)
        } else {
            Some(ReadScope::Nodes(nodes))
        }
    }

    /// Turns a `result` that is older than the cache into an error: etcd was restored, and a watch has not noticed yet.
    /// Returns `None` if the read `id` was discarded.
    pub(super) fn check_resource_versions(
        &self,
        id: RequestId,
        result: Result<ConsistentRead, CallError>,
        declarations: &DeclarationCache,
    ) -> Option<Result<ConsistentRead, CallError>> {
        let min_versions = &self.reads.get(&id)?.min_versions;
        let is_too_old = |(Query { served, filter }, listing): &(Query, Listing<WatchedObject>)| {
            // With several k3s servers on one database an empty list can be older, which matters only if we expect items.
            let expects_items =
                matches!(filter, Filter::Name(_)) || (*filter == Filter::All && declarations.has_objects(served.kind));
            Some(&listing.resource_version) < min_versions.get(&served.kind)
                && (expects_items || !listing.items.is_empty())
        };
        Some(result.and_then(|read| {
            if read.listings.iter().any(is_too_old) { Err(CallError::VersionDecreased) } else { Ok(read) }
        }))
    }

    /// Ends the read `id`, whose lists must already be in the cache.
    pub(super) fn finish_read(
        &mut self,
        id: RequestId,
        result: Result<Option<FetchedUids>, CallError>,
        namespace: &str,
        cx: &mut Context,
    ) -> Unblocked {
        let (mut nodes, mut have_uids_changed) = (Vec::new(), false);
        let Some(read) = self.reads.remove(&id) else { return Unblocked::Nodes(nodes) };
        let (old_freeze, retry_after) =
            (self.freeze_cause().cloned(), result.as_ref().err().map(CallError::retry_after));
        match result {
            Ok(uids) => {
                self.failure = None;
                have_uids_changed = uids.is_some_and(|uids| self.uids.update(id, uids, namespace));
                nodes = self.mark_fresh(id, read, cx.now.instant);
            }
            // Connections do drop, and a freeze would abort every drain. The waiting Nodes just stay stale.
            Err(error @ CallError::Connection(_)) if self.backoff.failure_count() == 0 => {
                debug!("cannot list the declarations: {error}");
            }
            Err(error) => self.failure = Some(FreezeCause::ConsistentReadFailed(error.to_string())),
        }
        if !self.uids.is_stale() {
            nodes.extend(std::mem::take(&mut self.uid_waiters));
        }
        if retry_after.is_some() || (self.freeze_cause().is_some() && !self.uids.is_stale()) {
            cx.record_failure(&mut self.backoff, Backoff::MAX_READ_DELAY, retry_after.unwrap_or_default());
        } else {
            self.backoff = Backoff::default();
        }
        if self.freeze_cause() != old_freeze.as_ref() {
            self.freeze_cause().inspect(|cause| warn!("{cause}"));
            return Unblocked::All;
        }
        if have_uids_changed { Unblocked::All } else { Unblocked::Nodes(nodes) }
    }

    /// Clears the Nodes of `read` that became stale before it started, and returns those that were waiting.
    fn mark_fresh(&mut self, id: RequestId, read: InFlightRead, now: Instant) -> Vec<Name> {
        let is_full_read = read.scope == ReadScope::All;
        let mut nodes = if let ReadScope::Nodes(nodes) = read.scope {
            for node in &nodes {
                if self.stale_since.get(node).is_some_and(|stale_since| *stale_since < id) {
                    self.stale_since.remove(node);
                }
            }
            nodes
        } else {
            self.stale_since.retain(|_, stale_since| id < *stale_since);
            self.last_full_read = id.max(self.last_full_read);
            self.full_read_required_after.take_if(|time| *time < id);
            self.urgent_waiters.iter().chain(&self.bulk_waiters).cloned().collect()
        };
        nodes.retain(|node| {
            !self.stale_since.contains_key(node) && (self.urgent_waiters.remove(node) || self.bulk_waiters.remove(node))
        });
        if is_full_read && self.bulk_waiters.len() > MAX_NODES_PER_READ {
            self.next_full_read_at = Some(now + ((now - read.started_at) * 4).min(Backoff::MAX_READ_DELAY));
        }
        nodes
    }
}

#[cfg(test)]
mod tests {
    use taintsync_api::Kind;
    use taintsync_core::model::{Origin, Scope};

    use super::*;
    use crate::{engine::protocol::Command, settings::Settings, watched::WatchState};

    const POOLS: WatchedKind = WatchedKind::Declarations(Origin::Taintsync, Kind::MachinePool);

    fn build_empty_cache() -> ClusterCache {
        let to_watch = |kind: WatchedKind| (kind, WatchState::Watching(kind.versions().next().unwrap()));
        let watches = [WatchedKind::Declarations(Origin::Taintsync, Kind::Machine), POOLS].map(to_watch);
        ClusterCache::new(Settings::new("ns").into(), Scope { namespace: "ns".into(), cluster_name: None }, watches)
    }

    fn build_read(scope: ReadScope, min_version: u64) -> InFlightRead {
        InFlightRead {
            scope,
            started_at: Instant::now(),
            fetches_uids: true,
            min_versions: [(POOLS, min_version)].into(),
        }
    }

    #[test]
    fn joining_nodes_leave_the_last_slot_to_a_full_read() {
        let (mut barrier, mut cx) = (ReadBarrier::default(), Context::for_test());
        barrier.wait_for_read(&"joining".into(), Priority::Urgent);
        barrier.ensure_full_read_after(RequestId(1));
        for id in 1..MAX_CONCURRENT_READS as u64 {
            assert_eq!(barrier.choose_next_read(&mut cx), Some(ReadScope::Nodes(vec!["joining".into()])));
            barrier.reads.insert(RequestId(id), build_read(ReadScope::Nodes(Vec::new()), 0));
        }
        assert_eq!(barrier.choose_next_read(&mut cx), Some(ReadScope::All));
    }

    #[test]
    fn only_the_second_dropped_connection_freezes_the_nodes() {
        let (mut barrier, mut cx) = (ReadBarrier::default(), Context::for_test());
        for is_frozen in [false, true] {
            barrier.poll(&build_empty_cache(), &mut cx);
            let [Command::Request(id, _)] = std::mem::take(&mut cx.commands)[..] else { panic!("no read was started") };
            barrier.finish_read(id, Err(CallError::Connection("reset".into())), "ns", &mut cx);
            assert_eq!(barrier.freeze_cause().is_some(), is_frozen);
            cx.now.instant = barrier.backoff.retry_at(cx.now.instant).unwrap();
        }
    }

    #[test]
    fn an_older_list_is_rejected_unless_it_is_expected_to_be_empty() {
        let mut barrier = ReadBarrier::default();
        barrier.reads.insert(RequestId(1), build_read(ReadScope::All, 10));
        let by_name = || Filter::Name("p".into());
        for (filter, resource_version, is_rejected) in
            [(Filter::All, 9, false), (by_name(), 9, true), (by_name(), 10, false)]
        {
            let query = Query { served: POOLS.versions().next().unwrap(), filter };
            let read =
                ConsistentRead { listings: vec![(query, Listing { resource_version, items: Vec::new() })], uids: None };
            let result = barrier.check_resource_versions(RequestId(1), Ok(read), &build_empty_cache().declarations);
            assert_eq!(matches!(result, Some(Err(CallError::VersionDecreased))), is_rejected, "at {resource_version}");
        }
    }
}
