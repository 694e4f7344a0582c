//! Keeps a group from reporting `Applied` before the watches have delivered all of its Nodes.
//!
//! The Node and Machine watches can lag behind the group's, so the group may look done with only some members known.
//! The Node watch has caught up once it delivers a write that we sent after the group's edit. If there was no such
//! write, the Nodes are listed to learn which resourceVersion it must reach.

use std::collections::{BTreeMap, BTreeSet};

use taintsync_api::Kind;
use taintsync_core::{
    index::ClusterIndex,
    model::{Declaration, NodeTarget, ObjectRef},
    support::Backoff,
};
use tracing::warn;

use super::{
    cache::ClusterCache,
    context::{Context, LogicalTime, Timer},
    protocol::{Request, RequestId},
    read_barrier::ReadBarrier,
};
use crate::client::CallError;

const MAX_CONCURRENT_LISTS: usize = 4;

#[derive(Default)]
pub(super) struct WatchCatchUp {
    /// The groups whose Nodes may not all be known, and when we saw their edit.
    edited_at: BTreeMap<ObjectRef, LogicalTime>,
    /// Those of them that would otherwise report `Applied` now.
    checks: BTreeMap<ObjectRef, Check>,
    backoff: Backoff,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    Requested,
    /// Every Node that the group names is known. If one is deleted before the status is written, it may have
    /// registered again, and a list is needed after all.
    AllNamedNodesKnown,
    NeedsList,
    Listing(RequestId),
    AwaitingVersion(u64),
}

impl WatchCatchUp {
    pub(super) fn require(&mut self, group: &ObjectRef, edited_at: LogicalTime) {
        self.checks.remove(group);
        self.edited_at.insert(group.clone(), edited_at);
    }

    pub(super) fn remove(&mut self, group: &ObjectRef) {
        self.checks.remove(group);
        self.edited_at.remove(group);
    }

    /// Restarts every check, since etcd may have been restored after its list.
    pub(super) fn reset(&mut self) {
        self.checks.clear();
    }

    /// Returns true if all Nodes of `group` are known. Otherwise starts a check, and [`Self::poll`] returns the group later.
    pub(super) fn ensure_caught_up(&mut self, group: &Declaration, index: &ClusterIndex) -> bool {
        if self.edited_at.contains_key(&group.id) {
            match self.checks.entry(group.id.clone()).or_insert(Check::Requested) {
                Check::AllNamedNodesKnown if are_named_nodes_known(group, index) => self.remove(&group.id),
                check @ Check::AllNamedNodesKnown => *check = Check::NeedsList,
                _ => {}
            }
        }
        !self.edited_at.contains_key(&group.id)
    }

    /// Advances the checks, and returns the groups whose status can now be written.
    pub(super) fn poll(
        &mut self,
        cache: &ClusterCache,
        read_barrier: &mut ReadBarrier,
        cx: &mut Context,
    ) -> Vec<ObjectRef> {
        let get_list = |check: &Check| if let Check::Listing(id) = check { Some(*id) } else { None };
        let list_count = self.checks.values().filter_map(get_list).collect::<BTreeSet<_>>().len();
        let (mut ready, mut new_lists) = (Vec::new(), BTreeMap::new());
        self.checks.retain(|id, check| {
            let (Some(group), Some(&edited_at)) = (cache.index.declarations().get(id), self.edited_at.get(id)) else {
                return true;
            };
            // Any Machine may have become a member.
            if id.kind != Kind::MachinePool && !read_barrier.ensure_full_read_after(edited_at) {
                return true;
            }
            let has_caught_up = cache.nodes.has_delivered_write_after(edited_at)
                || matches!(*check, Check::AwaitingVersion(version) if cache.nodes.has_reached_version(version));
            match *check {
                _ if has_caught_up => {
                    self.edited_at.remove(id);
                    ready.push(id.clone());
                }
                Check::Requested if are_named_nodes_known(group, &cache.index) => {
                    *check = Check::AllNamedNodesKnown;
                    ready.push(id.clone());
                }
                Check::Requested | Check::NeedsList => {
                    let selector = if let NodeTarget::Nodes(selector) = &group.target {
                        selector.to_string()
                    } else {
                        String::new()
                    };
                    let may_list = (new_lists.contains_key(&selector)
                        || list_count + new_lists.len() < MAX_CONCURRENT_LISTS)
                        && !cache.nodes.has_undelivered_write_after(edited_at)
                        && cx.poll_deadline(&Timer::WatchCatchUp, self.backoff.retry_at(cx.now.instant));
                    let start_list =
                        |selector: &String| cx.send_request(Request::MaxNodeVersion { selector: selector.clone() });
                    *check = if may_list {
                        Check::Listing(*new_lists.entry(selector).or_insert_with_key(start_list))
                    } else {
                        Check::NeedsList
                    };
                }
                Check::AllNamedNodesKnown | Check::Listing(_) | Check::AwaitingVersion(_) => {}
            }
            !has_caught_up
        });
        ready
    }

    pub(super) fn handle_reply(&mut self, id: RequestId, result: Result<u64, CallError>, cx: &mut Context) {
        let mut waiting = self.checks.iter_mut().filter(|(_, check)| **check == Check::Listing(id)).peekable();
        let Some((group, _)) = waiting.peek() else { return };
        match &result {
            Ok(_) => self.backoff = Backoff::default(),
            Err(error) => {
                if self.backoff.failure_count() == 0 {
                    warn!("cannot list the Nodes of {group}: {error}");
                }
                cx.record_failure(&mut self.backoff, Backoff::MAX_READ_DELAY, error.retry_after());
            }
        }
        let next = result.map_or(Check::NeedsList, Check::AwaitingVersion);
        waiting.for_each(|(_, check)| *check = next);
    }
}

/// A group that names its Nodes needs no list once none is missing. That does not hold with `absentTaints`: only the
/// watch can show that someone has just set such a taint.
fn are_named_nodes_known(group: &Declaration, index: &ClusterIndex) -> bool {
    matches!(group.target, NodeTarget::Members(_) | NodeTarget::ProviderIds(_))
        && group.absent_taints.is_empty()
        && !index.has_missing_node(group)
}
