//! What each Node's last decision read, and so when it must be decided again.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_core::{index::LookupError, model::Name, support::MultiMap};

use crate::engine::protocol::{Lookup, WatchTarget};

/// After so long without an answer, a Node's other changes are written without it.
pub(super) const SLOW_THRESHOLD: TimeDelta = TimeDelta::seconds(2);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Subject {
    /// All the watches that fill the cluster's `PodIndex`.
    PodIndex,
    Watch(WatchTarget),
    Lookup(Lookup),
}

#[derive(Debug, Default)]
pub(super) struct Subscriptions {
    /// Each Node's subjects, and since when it has read them.
    by_node: BTreeMap<Name, BTreeMap<Subject, DateTime<Utc>>>,
    by_subject: MultiMap<Subject, Name>,
    pub(super) to_decide: BTreeSet<Name>,
}

impl Subscriptions {
    pub(super) fn is_empty(&self) -> bool {
        self.by_node.is_empty()
    }

    pub(super) fn of_node(&self, node: &str) -> impl Iterator<Item = &Subject> {
        self.by_node.get(node).into_iter().flat_map(BTreeMap::keys)
    }

    pub(super) fn find_start(&self, node: &str, subject: &Subject) -> Option<DateTime<Utc>> {
        self.by_node.get(node)?.get(subject).copied()
    }

    pub(super) fn contains(&self, subject: &Subject) -> bool {
        self.by_subject.get(subject).next().is_some()
    }

    /// Replaces the subjects of `node`, and returns those that it no longer reads.
    pub(super) fn replace(&mut self, node: &Name, subjects: BTreeSet<Subject>, now: DateTime<Utc>) -> Vec<Subject> {
        let mut old = self.by_node.remove(node).unwrap_or_default();
        for subject in subjects {
            self.by_subject.insert(subject.clone(), node.clone());
            let since = old.remove(&subject).unwrap_or(now);
            self.by_node.entry(node.clone()).or_default().insert(subject, since);
        }
        for subject in old.keys() {
            self.by_subject.remove(subject, node);
        }
        old.into_keys().collect()
    }

    pub(super) fn notify(&mut self, subject: &Subject) {
        self.to_decide.extend(self.by_subject.get(subject).cloned());
    }

    pub(super) fn notify_node(&mut self, node: &Name, subject: &Subject) {
        self.to_decide.extend(self.find_start(node, subject).map(|_| node.clone()));
    }
}

/// What a decision is told about `what`, which has been awaited `since` then.
pub(super) fn describe_delay(
    what: impl std::fmt::Display,
    since: Option<DateTime<Utc>>,
    now: DateTime<Utc>,
) -> LookupError {
    if since.is_some_and(|since| now - since >= SLOW_THRESHOLD) {
        LookupError::Failed(format!("the API server is slow to return {what}"))
    } else {
        LookupError::Pending
    }
}
