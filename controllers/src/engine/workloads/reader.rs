//! Answers one decision's questions from the caches, and records what it asked.

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_core::{
    index::{LookupError, LookupResult, PodIndex, WorkloadReader, daemon_set_pods_among},
    model::{Name, PodView, Workload, WorkloadView},
};

use super::{
    lookups::{Lookups, Value},
    subscriptions::{Subject, Subscriptions},
    watches::{ALL_PODS, Watches},
};
use crate::engine::protocol::{Lookup, WatchTarget};

/// How old a list of Pods may be when a taint that would delete them is written.
const MAX_LIST_AGE: TimeDelta = TimeDelta::seconds(5);

pub(super) struct Reader<'a> {
    pub(super) watches: &'a Watches,
    pub(super) lookups: &'a Lookups,
    pub(super) subscriptions: &'a Subscriptions,
    /// A list that started before this proves nothing, since etcd may have been restored.
    pub(super) lists_valid_from: DateTime<Utc>,
    pub(super) now: DateTime<Utc>,
    pub(super) reads: RefCell<Reads>,
}

#[derive(Default)]
pub(super) struct Reads {
    pub(super) subjects: BTreeSet<Subject>,
    /// The lookups whose value was missing or too old.
    pub(super) missing: Vec<Lookup>,
}

impl Reader<'_> {
    fn subscribe(&self, subject: Subject) {
        self.reads.borrow_mut().subjects.insert(subject);
    }

    fn read_lookup(&self, lookup: &Lookup) -> Option<&Value> {
        self.subscribe(Subject::Lookup(lookup.clone()));
        self.lookups.get(lookup)
    }

    fn request_lookup(&self, lookup: Lookup) -> LookupError {
        let error = self.lookups.describe_wait(&lookup, self.now);
        self.reads.borrow_mut().missing.push(lookup);
        error
    }
}

impl WorkloadReader for Reader<'_> {
    fn pod_index(&self) -> LookupResult<&PodIndex> {
        self.subscribe(Subject::PodIndex);
        self.watches.get_pod_index(self.now)
    }

    fn cached_pods_on(&self, node: &Name) -> Option<&[Arc<PodView>]> {
        self.watches.get(&ALL_PODS, self.now).ok().map(|_| self.watches.pod_index.pods_on(node))
    }

    fn list_pods_on(&self, node: &Name, after: Option<DateTime<Utc>>) -> LookupResult<&[Arc<PodView>]> {
        let valid_from = after.unwrap_or_default().max(self.lists_valid_from);
        let is_fresh = |requested_at, as_of| valid_from <= requested_at && self.now - as_of <= MAX_LIST_AGE;
        // A list of all Pods has many pages, and shows the moment of the first.
        if self.watches.get(&ALL_PODS, self.now).is_ok_and(|watch| is_fresh(watch.started_at, watch.started_at)) {
            return Ok(self.watches.pod_index.pods_on(node));
        }
        let lookup = Lookup::PodsOn(node.clone());
        match self.read_lookup(&lookup) {
            Some(Value::Pods { pods, requested_at, received_at }) if is_fresh(*requested_at, *received_at) => Ok(pods),
            _ => Err(self.request_lookup(lookup)),
        }
    }

    fn daemon_set(&self, daemon_set: &Workload) -> LookupResult<Option<&WorkloadView>> {
        let lookup = Lookup::DaemonSet(daemon_set.clone());
        match self.read_lookup(&lookup) {
            Some(Value::DaemonSet(view)) => Ok(view.as_deref()),
            _ => Err(self.request_lookup(lookup)),
        }
    }

    fn daemon_set_pods(&self, daemon_set: &Workload, node: &Name) -> LookupResult<Vec<&PodView>> {
        let Some(view) = self.daemon_set(daemon_set)? else { return Ok(Vec::new()) };
        let target = WatchTarget::DaemonSetPods { daemon_set: daemon_set.clone(), selector: view.selector.to_string() };
        let waits_since = self.subscriptions.find_start(node, &Subject::Watch(target.clone())).unwrap_or(self.now);
        self.subscribe(Subject::Watch(target.clone()));
        let watch = self.watches.get(&target, self.now)?;
        let pods = daemon_set_pods_among(watch.pods.pods_on(node), daemon_set);
        // The Node may have been tainted because this Pod failed, which a lagging watch has not delivered. So a Pod that
        // was Ready before the Node began to wait counts only if a later list agrees.
        if watch.started_at < waits_since
            && pods.iter().any(|it| it.is_ready() && it.readiness_changed_at < waits_since)
        {
            return Ok(daemon_set_pods_among(self.list_pods_on(node, Some(waits_since))?, daemon_set));
        }
        Ok(pods)
    }
}
