use std::collections::{BTreeMap, BTreeSet};

/// At most one deadline `T` for each key `K`. Keys with equal deadlines expire in key order.
#[derive(Clone, Debug)]
pub struct TimerQueue<K, T> {
    deadlines: BTreeMap<K, T>,
    queue: BTreeSet<(T, K)>,
}

impl<K, T> Default for TimerQueue<K, T> {
    fn default() -> Self {
        Self { deadlines: BTreeMap::new(), queue: BTreeSet::new() }
    }
}

impl<K: Ord + Clone, T: Ord + Copy> TimerQueue<K, T> {
    /// Replaces the deadline of `key`. `None` cancels the timer.
    pub fn set(&mut self, key: &K, deadline: Option<T>) {
        if let Some((key, old)) = self.deadlines.remove_entry(key) {
            self.queue.remove(&(old, key));
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert(key.clone(), deadline);
            self.queue.insert((deadline, key.clone()));
        }
    }

    pub fn is_set(&self, key: &K) -> bool {
        self.deadlines.contains_key(key)
    }

    pub fn next_deadline(&self) -> Option<T> {
        self.queue.first().map(|(deadline, _)| *deadline)
    }

    /// The keys whose deadline has passed, earliest first.
    pub fn expired(&self, now: T) -> impl Iterator<Item = &K> {
        self.queue.iter().take_while(move |(deadline, _)| *deadline <= now).map(|(_, key)| key)
    }

    pub fn pop_expired(&mut self, now: T) -> Option<K> {
        let key = self.expired(now).next()?.clone();
        self.set(&key, None);
        Some(key)
    }
}
