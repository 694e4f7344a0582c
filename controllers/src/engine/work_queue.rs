//! The order in which Nodes are written.
//!
//! Urgent Nodes come first. The rest wait in one lane per set of groups, and the lanes are served round-robin, so that
//! a large pool does not delay a small one.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use foldhash::HashMap;
use taintsync_core::model::{Name, ObjectRef};

/// Beyond this many, urgent Nodes are queued as bulk work.
pub(super) const MAX_URGENT_WRITES: usize = 16;

/// The highest priority sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// A joining or draining Node. It is never demoted, however many there are.
    Critical,
    /// A change to one or two objects, which a user is probably waiting for.
    Urgent,
    #[default]
    Bulk,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Urgent,
    /// The Nodes that exactly these groups select.
    Groups(Arc<[ObjectRef]>),
    /// The Nodes whose last write hung.
    Hung,
}

/// Where a Node is queued.
#[derive(Clone)]
pub(super) struct QueueEntry {
    pub(super) lane: Lane,
    /// Its lane as bulk work. It differs from `lane` only if that is `Urgent`.
    pub(super) bulk_lane: Lane,
}

#[derive(Default)]
pub(super) struct WorkQueue {
    /// A name whose entry has another lane, or that has none, is obsolete and skipped.
    lanes: BTreeMap<Lane, VecDeque<Name>>,
    entries: HashMap<Name, QueueEntry>,
    last_served: Option<Lane>,
}

impl WorkQueue {
    pub(super) fn push(&mut self, name: &Name, bulk_lane: Lane, priority: Priority) {
        let is_urgent = match priority {
            Priority::Critical => true,
            Priority::Urgent => self.lanes.get(&Lane::Urgent).map_or(0, VecDeque::len) < MAX_URGENT_WRITES,
            Priority::Bulk => false,
        };
        let lane = if is_urgent { Lane::Urgent } else { bulk_lane.clone() };
        if self.entries.get(name).is_some_and(|old| old.lane == lane || old.lane == Lane::Urgent) {
            return;
        }
        // Cloning the map's key shares one list of groups among all Nodes of the lane.
        let names = self.lanes.entry(lane);
        let lane = names.key().clone();
        let bulk_lane = if is_urgent { bulk_lane } else { lane.clone() };
        self.entries.insert(name.clone(), QueueEntry { lane, bulk_lane });
        names.or_default().push_back(name.clone());
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.entries.remove(name);
    }

    /// Returns the next Node from a lane for which `admits` is true.
    pub(super) fn pop(&mut self, admits: impl Fn(&Lane) -> bool) -> Option<(Name, QueueEntry)> {
        if self.entries.is_empty() {
            self.lanes.clear();
        }
        loop {
            let last = self.last_served.as_ref().unwrap_or(&Lane::Urgent);
            let after_last = self.lanes.range(last..).skip_while(|(lane, _)| *lane == last);
            let urgent_first = self.lanes.get_key_value(&Lane::Urgent).into_iter().chain(after_last);
            let lane =
                urgent_first.chain(self.lanes.range(..=last)).map(|(lane, _)| lane).find(|lane| admits(lane))?.clone();
            let names = self.lanes.get_mut(&lane)?;
            let name = names.pop_front()?;
            if names.is_empty() {
                self.lanes.remove(&lane);
            }
            if self.entries.get(&name).is_some_and(|entry| entry.lane == lane) {
                if lane != Lane::Urgent {
                    self.last_served = Some(lane);
                }
                return self.entries.remove_entry(&name);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn lane_count(&self) -> usize {
        self.lanes.len()
    }
}
