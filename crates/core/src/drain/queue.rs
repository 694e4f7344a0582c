//! One queue of Nodes for each drain group, which enforces `maxEvictingNodes`.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};

use super::state::{DrainEstimate, DrainEvent, DrainState, QueuePosition};
use crate::{
    index::DrainGroup,
    model::{Name, Taint},
};

/// One Node's drains.
#[derive(Clone, Debug, Default)]
pub(super) struct QueueEntry {
    /// The oldest Node goes first, so that any two controllers choose alike.
    pub(super) created_at: DateTime<Utc>,
    pub(super) drains: Vec<TaintDrain>,
    /// The groups in which it counts towards the limit even if released: those of its annotation and its disruptions.
    pub(super) held_groups: BTreeSet<Name>,
}

#[derive(Clone, Debug)]
pub(super) struct TaintDrain {
    pub(super) taint: Taint,
    pub(super) groups: Vec<DrainGroup>,
    pub(super) state: DrainState,
    pub(super) pending_taint: PendingTaintState,
}

/// Whether a Node has the pending taint, or the declared one. Until then no drain starts in its groups: it may be first
/// in the queue, and an evicted Pod could be scheduled to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PendingTaintState {
    Done,
    Pending {
        since: DateTime<Utc>,
    },
    /// Other Nodes no longer wait for it.
    TimedOut,
}

#[derive(Debug, Default)]
struct GroupQueue {
    /// The Nodes that count towards the limit.
    holders: BTreeSet<Name>,
    queued: BTreeSet<(QueuePosition, DateTime<Utc>, Name)>,
    preparing: BTreeSet<Name>,
}

#[derive(Debug, Default)]
pub(super) struct DrainQueue {
    entries: BTreeMap<Name, QueueEntry>,
    groups: BTreeMap<Name, GroupQueue>,
    blocked: BTreeSet<Name>,
    changed_groups: BTreeSet<Name>,
}

/// A Node, and an index into its `drains`.
type DrainId = (Name, usize);

impl TaintDrain {
    pub(super) fn handle_event(&mut self, event: DrainEvent, now: DateTime<Utc>) {
        self.state = std::mem::take(&mut self.state).transition(event, now);
    }

    fn limit_in(&self, group: &Name) -> Option<usize> {
        self.groups.iter().find(|own| own.name == *group).map(|own| own.limit)
    }
}

impl DrainQueue {
    pub(super) fn is_active(&self, node: &str) -> bool {
        let is_active = |entry: &QueueEntry| entry.drains.iter().any(|drain| drain.state.is_active());
        self.entries.get(node).is_some_and(|entry| !entry.held_groups.is_empty() || is_active(entry))
    }

    /// Removes the entry of `node`, to be changed and inserted again.
    pub(super) fn remove(&mut self, node: &Name) -> QueueEntry {
        let entry = self.entries.remove(node).unwrap_or_default();
        self.update_indexes(node, &entry, Update::Remove);
        entry
    }

    pub(super) fn insert(&mut self, node: &Name, entry: QueueEntry) {
        if !entry.drains.is_empty() || !entry.held_groups.is_empty() {
            self.update_indexes(node, &entry, Update::Insert);
            self.entries.insert(node.clone(), entry);
        }
    }

    fn update_indexes(&mut self, node: &Name, entry: &QueueEntry, update: Update) {
        for group in &entry.held_groups {
            update.apply(&mut self.groups.entry(group.clone()).or_default().holders, node.clone());
            self.changed_groups.insert(group.clone());
        }
        for (drain, group) in entry.drains.iter().flat_map(|drain| drain.groups.iter().map(move |it| (drain, &it.name)))
        {
            let queue = self.groups.entry(group.clone()).or_default();
            match drain.state {
                DrainState::Queued(position) => {
                    update.apply(&mut queue.queued, (position, entry.created_at, node.clone()));
                }
                DrainState::Admitted | DrainState::Draining(_) => update.apply(&mut queue.holders, node.clone()),
                DrainState::Blocked => update.apply(&mut self.blocked, node.clone()),
                DrainState::Idle | DrainState::Reopened { .. } => {}
            }
            if let PendingTaintState::Pending { .. } = drain.pending_taint {
                update.apply(&mut queue.preparing, node.clone());
            }
            self.changed_groups.insert(group.clone());
        }
    }

    /// The Nodes whose state may depend on any change in the cluster.
    pub(super) fn list_nodes_to_recheck(&self) -> impl Iterator<Item = &Name> {
        let of_groups = self.groups.iter().flat_map(|(group, queue)| {
            let queued = self.find_stalled(group).map(|_| &queue.queued).into_iter().flatten();
            queue.holders.iter().chain(queued.map(|(.., node)| node))
        });
        self.blocked.iter().chain(of_groups)
    }

    /// Admits and releases Nodes until each group is at its limit. Returns the Nodes whose state has changed.
    pub(super) fn rebalance(&mut self, now: DateTime<Utc>) -> Vec<Name> {
        let mut changed = Vec::new();
        while let Some(group) = self.changed_groups.pop_first() {
            let to_release = self.find_surplus(&group).or_else(|| self.find_drain_to_preempt(&group));
            let change = to_release.map(|drain| (drain, DrainEvent::Yield));
            if let Some(((node, index), event)) = change.or_else(|| Some((self.find_next(&group)?, DrainEvent::Admit)))
            {
                // This marks the group as changed again.
                let mut entry = self.remove(&node);
                let drain = &mut entry.drains[index];
                // The write that starts its drain may be in flight, so it counts until its next decision.
                entry.held_groups.extend(drain.groups.iter().map(|group| group.name.clone()));
                drain.handle_event(event, now);
                self.insert(&node, entry);
                changed.push(node);
            } else if self.groups.get(&group).is_some_and(GroupQueue::is_empty) {
                self.groups.remove(&group);
            }
        }
        changed
    }

    fn list_drains<'a>(&'a self, node: &'a Name, group: &'a Name) -> impl Iterator<Item = (DrainId, &'a TaintDrain)> {
        let drains = self.entries.get(node).into_iter().flat_map(|entry| entry.drains.iter().enumerate());
        drains.filter(|(_, drain)| drain.limit_in(group).is_some()).map(|(index, drain)| ((node.clone(), index), drain))
    }

    fn list_active_drains<'a>(&'a self, group: &'a Name) -> impl Iterator<Item = (DrainId, &'a TaintDrain)> {
        let holders = self.groups.get(group).into_iter().flat_map(|queue| &queue.holders);
        holders.flat_map(|node| self.list_drains(node, group)).filter(|(_, drain)| drain.state.is_active())
    }

    /// The latest drain, if too many are active, as after a failover or when the limit is lowered.
    fn find_surplus(&self, group: &Name) -> Option<DrainId> {
        let node_count = self.list_active_drains(group).map(|((node, _), _)| node).collect::<BTreeSet<_>>().len();
        let surplus = self.list_active_drains(group).filter(|(_, drain)| drain.limit_in(group) < Some(node_count));
        let latest = surplus.max_by_key(|((node, _), drain)| {
            let started_at = drain.state.progress().map(|it| (it.unschedulable_since.is_none(), it.started_at));
            (started_at.is_none(), started_at, self.entries[node].created_at)
        });
        latest.map(|(id, _)| id)
    }

    pub(super) fn find_stalled(&self, group: &Name) -> Option<DrainId> {
        let is_stalled = |drain: &TaintDrain| drain.state.progress().is_some_and(|progress| progress.is_stalled);
        self.list_active_drains(group).find(|(_, drain)| is_stalled(drain)).map(|(id, _)| id)
    }

    /// A stalled drain, if only it keeps another Node from draining at once.
    fn find_drain_to_preempt(&self, group: &Name) -> Option<DrainId> {
        let (stalled, queue) = (self.find_stalled(group)?, self.groups.get(group)?);
        // A released Node is not counted, since its slot is about to be free.
        let active: BTreeSet<_> = self.list_active_drains(group).map(|((node, _), _)| node).collect();
        let candidates = queue
            .queued
            .iter()
            .filter(|(position, _, node)| position.estimate == DrainEstimate::Immediate && !active.contains(node));
        let mut drains = candidates.flat_map(|(.., node)| self.list_drains(node, group));
        let is_kept_waiting = drains.any(|((node, _), drain)| {
            drain.limit_in(group) == Some(active.len())
                && drain.groups.iter().all(|other| other.name == *group || self.has_free_slot(other, &node, &stalled.0))
        });
        is_kept_waiting.then_some(stalled)
    }

    fn find_next(&self, group: &Name) -> Option<DrainId> {
        let queue = self.groups.get(group).filter(|queue| queue.preparing.is_empty())?;
        let is_below_limit = |node: &&Name| {
            self.list_drains(node, group).any(|(_, drain)| drain.limit_in(group) > Some(queue.holders.len()))
        };
        // A draining Node needs no second slot for another taint of the same group.
        let nodes = queue.holders.iter().chain(queue.queued.iter().map(|(.., node)| node).take_while(is_below_limit));
        let is_next =
            |((node, _), drain): &(DrainId, &TaintDrain)| self.can_start(node, drain) && !self.must_yield(node, drain);
        nodes.flat_map(|node| self.list_drains(node, group)).find(is_next).map(|(id, _)| id)
    }

    fn can_start(&self, node: &Name, drain: &TaintDrain) -> bool {
        matches!(drain.state, DrainState::Queued(_))
            && drain.pending_taint == PendingTaintState::Done
            && drain.groups.iter().all(|group| self.has_free_slot(group, node, node))
    }

    /// Returns true if `drain` was moved to the end of the queue, and an earlier Node in any of its groups can start.
    /// Otherwise a preempted Node would take its slot back through a group in which it is alone.
    fn must_yield(&self, node: &Name, drain: &TaintDrain) -> bool {
        let DrainState::Queued(position) = drain.state else { return false };
        position.is_deferred()
            && drain.groups.iter().any(|group| {
                let queued = self.groups.get(&group.name).into_iter().flat_map(|queue| &queue.queued);
                let earlier = queued
                    .take_while(|(other_position, ..)| *other_position < position)
                    .filter(|(.., other)| other != node);
                earlier
                    .flat_map(|(.., other)| self.list_drains(other, &group.name))
                    .any(|((other, _), drain)| self.can_start(&other, drain))
            })
    }

    /// Returns true if `node` may drain in `group`, once the active drains of `leaving` are not counted.
    fn has_free_slot(&self, group: &DrainGroup, node: &Name, leaving: &Name) -> bool {
        let Some(queue) = self.groups.get(&group.name) else { return true };
        let is_active = |node| self.list_drains(node, &group.name).any(|(_, drain)| drain.state.is_active());
        let is_releasing = queue.holders.contains(node) && !is_active(node);
        let holder_count = queue.holders.len() - usize::from(is_active(leaving));
        queue.preparing.is_empty() && !is_releasing && holder_count < group.limit
    }
}

impl GroupQueue {
    fn is_empty(&self) -> bool {
        self.holders.is_empty() && self.queued.is_empty() && self.preparing.is_empty()
    }
}

#[derive(Clone, Copy)]
enum Update {
    Insert,
    Remove,
}

impl Update {
    fn apply<T: Ord>(self, set: &mut BTreeSet<T>, item: T) {
        match self {
            Self::Insert => set.insert(item),
            Self::Remove => set.remove(&item),
        };
    }
}
