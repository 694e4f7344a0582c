//! Detects a competing writer that keeps undoing our writes to a Node, and backs off. Each taint has its own count, so
//! a conflict over one delays no other.

use std::{
    hash::{BuildHasher, Hash},
    time::{Duration, Instant},
};

use foldhash::fast::FixedState;
use taintsync_core::model::{Edit, ManagedNodeFields, Names};

/// How often the same change is written before the backoff starts.
const MAX_REPEATS_WITHOUT_DELAY: u32 = 8;
/// A change that has not been repeated for this long after its backoff is forgotten.
const EXPIRY: Duration = Duration::from_mins(1);

/// Our recent changes to one Node.
#[derive(Default)]
pub(crate) struct WriteHistory(Vec<RepeatedChange>);

struct RepeatedChange {
    change: ChangeHash,
    count: u32,
    written_at: Instant,
}

/// Hashes of what a write changes (one taint, or the annotations), and of the new value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ChangeHash {
    field: u64,
    value: u64,
}

impl ChangeHash {
    fn new(field: impl Hash, value: impl Hash) -> Self {
        let state = FixedState::default();
        Self { field: state.hash_one(field), value: state.hash_one(value) }
    }

    fn from_edit(edit: &Edit) -> Self {
        Self::new(edit.taint().id(), edit.sets().map(|taint| &taint.value))
    }

    /// The annotations count only if no taint changes.
    pub(crate) fn from_write(current: &ManagedNodeFields, update: &ManagedNodeFields, names: &Names) -> Vec<Self> {
        let edits = Edit::between(&current.taints, &update.taints);
        if !edits.is_empty() {
            return edits.iter().map(Self::from_edit).collect();
        }
        // A restarted drain has a new timestamp, but is the same change.
        let is_compared = |key: &str| key != names.drain || current.annotation(key).is_some();
        vec![Self::new((), update.annotations.iter().filter(|(key, _)| is_compared(key)).collect::<Vec<_>>())]
    }
}

impl WriteHistory {
    pub(crate) fn record_write(&mut self, changes: &[ChangeHash], now: Instant) {
        self.0.retain(|repeated| !repeated.is_expired(now));
        for &change in changes {
            match self.0.iter_mut().find(|repeated| repeated.change.field == change.field) {
                Some(repeated) if repeated.change == change => {
                    (repeated.count, repeated.written_at) = (repeated.count + 1, now);
                }
                // We wrote a different value, so this is not a repetition.
                Some(repeated) => *repeated = RepeatedChange { change, count: 1, written_at: now },
                None => self.0.push(RepeatedChange { change, count: 1, written_at: now }),
            }
        }
        self.0.shrink_to_fit();
    }

    /// Returns when a write of `changes` is allowed, or `None` if at least one of them is allowed now.
    pub(crate) fn retry_at(&self, changes: &[ChangeHash], now: Instant) -> Option<Instant> {
        let get_allowed_at = |change: &ChangeHash| {
            self.0.iter().find(|repeated| repeated.change == *change).map_or(now, RepeatedChange::next_allowed_at)
        };
        changes.iter().map(get_allowed_at).min().filter(|allowed_at| now < *allowed_at)
    }

    /// Reverts the backed-off taints in an `update` that also sets others. An update that removes a taint is not split,
    /// since a taint that it sets may be the replacement.
    pub(crate) fn omit_backed_off_taints(
        &self,
        current: &ManagedNodeFields,
        update: &mut ManagedNodeFields,
        now: Instant,
    ) {
        let edits = if self.0.is_empty() { Vec::new() } else { Edit::between(&current.taints, &update.taints) };
        let (backed_off, allowed): (Vec<_>, Vec<_>) =
            edits.iter().partition(|edit| self.retry_at(&[ChangeHash::from_edit(edit)], now).is_some());
        if allowed.is_empty() || edits.iter().any(|edit| edit.sets().is_none()) {
            return;
        }
        for taint_id in backed_off.into_iter().map(|edit| edit.taint().id()) {
            update.taints.retain(|taint| taint.id() != taint_id);
            update.taints.extend(current.taint(taint_id).cloned());
        }
    }

    pub(crate) fn is_expired(&self, now: Instant) -> bool {
        self.0.iter().all(|repeated| repeated.is_expired(now))
    }

    /// Returns true if one of `changes` was undone again after the backoff had started.
    pub(crate) fn has_conflict(&self, changes: &[ChangeHash]) -> bool {
        self.0.iter().any(|repeated| repeated.count > MAX_REPEATS_WITHOUT_DELAY && changes.contains(&repeated.change))
    }
}

impl RepeatedChange {
    fn is_expired(&self, now: Instant) -> bool {
        self.next_allowed_at() + EXPIRY <= now
    }

    fn next_allowed_at(&self) -> Instant {
        let excess = self.count.checked_sub(MAX_REPEATS_WITHOUT_DELAY);
        self.written_at + excess.map_or_default(|excess| Duration::from_secs(1 << excess.min(8)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_change_that_is_undone_is_backed_off() {
        let (now, mut history) = (Instant::now(), WriteHistory::default());
        let [undone, new_value, other] = [("a", 1), ("a", 2), ("b", 1)].map(|(key, value)| ChangeHash::new(key, value));
        for _ in 0..MAX_REPEATS_WITHOUT_DELAY {
            assert_eq!(history.retry_at(&[undone], now), None);
            history.record_write(&[undone], now);
        }
        assert_eq!(history.retry_at(&[undone], now), Some(now + Duration::from_secs(1)));
        assert_eq!(history.retry_at(&[undone, other], now), None);
        history.record_write(&[new_value], now);
        assert_eq!(history.retry_at(&[undone], now), None);
    }
}
