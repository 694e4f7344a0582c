//! The single reads that decisions ask for: the Pods on one Node, and a DaemonSet.

use std::{collections::BTreeMap, sync::Arc};

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_core::{
    index::{LookupError, LookupResult},
    model::{PodView, WorkloadView},
    support::{Backoff, TimerQueue},
};
use tracing::warn;

use super::subscriptions::{SLOW_THRESHOLD, Subject, Subscriptions, describe_delay};
use crate::engine::{
    context::Context,
    protocol::{Lookup, LookupResponse, Request, RequestId},
};

/// It leaves room for writes to Nodes.
const MAX_IN_FLIGHT: usize = 8;
/// How often a DaemonSet is read again. It is not watched.
const REFRESH_INTERVAL: TimeDelta = TimeDelta::seconds(3);

#[derive(Debug)]
pub(super) enum Value {
    Pods { pods: Vec<Arc<PodView>>, requested_at: DateTime<Utc>, received_at: DateTime<Utc> },
    DaemonSet(Option<Box<WorkloadView>>),
}

#[derive(Debug, Default)]
struct Entry {
    value: Option<Value>,
    request: Option<RequestId>,
    awaited_since: Option<DateTime<Utc>>,
    failure: Option<LookupError>,
    backoff: Backoff,
}

#[derive(Debug, Default)]
pub(super) struct Lookups {
    entries: BTreeMap<Lookup, Entry>,
    in_flight: BTreeMap<RequestId, (Lookup, DateTime<Utc>)>,
    send_at: TimerQueue<Lookup, DateTime<Utc>>,
    slow_at: TimerQueue<Lookup, DateTime<Utc>>,
}

impl Lookups {
    pub(super) fn get(&self, lookup: &Lookup) -> Option<&Value> {
        self.entries.get(lookup).filter(|entry| entry.failure.is_none())?.value.as_ref()
    }

    /// What a decision is told while it waits for `lookup`.
    pub(super) fn describe_wait(&self, lookup: &Lookup, now: DateTime<Utc>) -> LookupError {
        match self.entries.get(lookup) {
            Some(Entry { failure: Some(failure), .. }) => failure.about(lookup),
            entry => describe_delay(lookup, entry.and_then(|entry| entry.awaited_since), now),
        }
    }

    pub(super) fn request(&mut self, lookup: &Lookup, now: DateTime<Utc>) {
        let entry = self.entries.entry(lookup.clone()).or_default();
        if entry.awaited_since.is_none() {
            entry.awaited_since = Some(now);
            self.slow_at.set(lookup, Some(now + SLOW_THRESHOLD));
        }
        if entry.request.is_none() && !self.send_at.is_set(lookup) {
            self.send_at.set(lookup, Some(now));
        }
    }

    /// Drops the value of `lookup`, but accepts the reply to a request in flight.
    pub(super) fn invalidate(&mut self, lookup: &Lookup) {
        self.entries.get_mut(lookup).into_iter().for_each(|entry| entry.value = None);
    }

    pub(super) fn remove(&mut self, lookup: &Lookup) {
        self.entries.remove(lookup);
        self.send_at.set(lookup, None);
        self.slow_at.set(lookup, None);
    }

    /// The lookups that are due but not sent.
    pub(super) fn list_due(&self, now: DateTime<Utc>) -> impl Iterator<Item = &Lookup> {
        self.send_at.expired(now)
    }

    /// Sends the due lookups for which `may_send` holds. Returns when to call it again.
    pub(super) fn poll(
        &mut self,
        may_send: impl Fn(&Lookup) -> bool,
        subscriptions: &mut Subscriptions,
        now: DateTime<Utc>,
        cx: &mut Context,
    ) -> Option<DateTime<Utc>> {
        while let Some(lookup) = self.slow_at.pop_expired(now) {
            subscriptions.notify(&Subject::Lookup(lookup));
        }
        let free_count = MAX_IN_FLIGHT.saturating_sub(self.in_flight.len());
        for lookup in self.list_due(now).filter(|it| may_send(it)).take(free_count).cloned().collect::<Vec<_>>() {
            let id = cx.send_request(Request::Lookup(lookup.clone()));
            self.send_at.set(&lookup, None);
            self.entries.entry(lookup.clone()).or_default().request = Some(id);
            self.in_flight.insert(id, (lookup, now));
        }
        // What is due already waits for a reply.
        self.send_at.next_deadline().filter(|&time| now < time).into_iter().chain(self.slow_at.next_deadline()).min()
    }

    pub(super) fn handle_reply(
        &mut self,
        id: RequestId,
        result: LookupResult<LookupResponse>,
        subscriptions: &mut Subscriptions,
        now: DateTime<Utc>,
    ) {
        let Some((lookup, requested_at)) = self.in_flight.remove(&id) else { return };
        let Some(entry) = self.entries.get_mut(&lookup).filter(|entry| entry.request == Some(id)) else { return };
        entry.request = None;
        let value = match result {
            Ok(LookupResponse::Pods(pods)) => {
                Value::Pods { pods: pods.into_iter().map(Arc::new).collect(), requested_at, received_at: now }
            }
            Ok(LookupResponse::DaemonSet(view)) => {
                self.send_at.set(&lookup, Some(now + REFRESH_INTERVAL));
                // Its resourceVersion changes with its status, which no decision reads.
                Value::DaemonSet(view.map(|view| Box::new(WorkloadView { resource_version: 0, ..*view })))
            }
            Err(failure) => {
                warn!("{}", failure.about(&lookup));
                self.send_at.set(&lookup, Some(now + entry.backoff.next_delay(Backoff::MAX_READ_DELAY)));
                // Connections do drop, so one failure is only logged.
                let is_reported = entry.backoff.failure_count() > 1 || matches!(failure, LookupError::Forbidden(_));
                if is_reported && entry.failure.replace(failure.clone()) != Some(failure) {
                    subscriptions.notify(&Subject::Lookup(lookup));
                }
                return;
            }
        };
        let is_unchanged = entry.failure.is_none()
            && matches!((&entry.value, &value), (Some(Value::DaemonSet(old)), Value::DaemonSet(new)) if old == new);
        *entry = Entry { value: Some(value), ..Entry::default() };
        self.slow_at.set(&lookup, None);
        if !is_unchanged {
            subscriptions.notify(&Subject::Lookup(lookup));
        }
    }
}
