//! The caches that watches fill: the cluster's `PodIndex` during a rollout, and each awaited DaemonSet's Pods.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use taintsync_core::{
    index::{LookupError, LookupResult, PodIndex, WorkloadObject, WorkloadResource},
    support::TimerQueue,
};
use tracing::warn;

use super::subscriptions::{SLOW_THRESHOLD, Subject, Subscriptions, describe_delay};
use crate::{
    client::WatchEvent,
    engine::{
        context::Context,
        protocol::{Command, WatchTarget},
    },
};

/// How long the `PodIndex` is kept after its last use, since one rollout often follows another.
const LINGER_TIME: TimeDelta = TimeDelta::minutes(2);
pub(super) const ALL_PODS: WatchTarget = WatchTarget::Cluster(WorkloadResource::Pods);

#[derive(Debug)]
pub(super) struct Watch {
    /// Its first list started after this.
    pub(super) started_at: DateTime<Utc>,
    is_listed: bool,
    failure: Option<LookupError>,
    /// Unused for a `WatchTarget::Cluster`, which all share one index.
    pub(super) pods: PodIndex,
}

#[derive(Debug, Default)]
pub(super) struct Watches {
    running: BTreeMap<WatchTarget, Watch>,
    pub(super) pod_index: PodIndex,
    /// When the watches for `pod_index` stop, unless a decision reads it until then.
    index_expires_at: Option<DateTime<Utc>>,
    /// When a list counts as slow.
    slow_at: TimerQueue<WatchTarget, DateTime<Utc>>,
    has_changed: bool,
}

fn to_subject(target: &WatchTarget) -> Subject {
    if let WatchTarget::Cluster(_) = target { Subject::PodIndex } else { Subject::Watch(target.clone()) }
}

impl Watches {
    /// Returns the watch if it is current.
    pub(super) fn get(&self, target: &WatchTarget, now: DateTime<Utc>) -> LookupResult<&Watch> {
        match self.running.get(target) {
            Some(Watch { failure: Some(failure), .. }) => Err(failure.about(target)),
            Some(watch) if watch.is_listed => Ok(watch),
            watch => Err(describe_delay(target, watch.map(|watch| watch.started_at), now)),
        }
    }

    pub(super) fn get_pod_index(&self, now: DateTime<Utc>) -> LookupResult<&PodIndex> {
        let errors = WorkloadResource::ALL.into_iter().filter_map(|it| self.get(&WatchTarget::Cluster(it), now).err());
        errors.min_by_key(|error| !matches!(error, LookupError::Forbidden(_))).map_or(Ok(&self.pod_index), Err)
    }

    /// Returns true unless all Pods are listed, or listing them has failed.
    pub(super) fn lacks_pod_list(&self) -> bool {
        self.running.get(&ALL_PODS).is_none_or(|watch| !watch.is_listed && watch.failure.is_none())
    }

    pub(super) fn start(&mut self, target: &WatchTarget, now: DateTime<Utc>) {
        if !self.running.contains_key(target) {
            let watch = Watch { started_at: now, is_listed: false, failure: None, pods: PodIndex::default() };
            self.running.insert(target.clone(), watch);
            self.slow_at.set(target, Some(now + SLOW_THRESHOLD));
            self.has_changed = true;
        }
    }

    pub(super) fn start_pod_index(&mut self, now: DateTime<Utc>) {
        if self.index_expires_at.replace(now + LINGER_TIME).is_none() {
            for resource in WorkloadResource::ALL {
                self.start(&WatchTarget::Cluster(resource), now);
            }
        }
    }

    /// Starts and stops the watches. Returns when to call it again.
    pub(super) fn poll(
        &mut self,
        subscriptions: &mut Subscriptions,
        now: DateTime<Utc>,
        cx: &mut Context,
    ) -> Option<DateTime<Utc>> {
        let is_index_read = subscriptions.contains(&Subject::PodIndex);
        if !is_index_read && self.index_expires_at.take_if(|time| *time <= now).is_some() {
            self.pod_index = PodIndex::default();
        }
        let is_needed = |target: &WatchTarget| match to_subject(target) {
            Subject::PodIndex => self.index_expires_at.is_some(),
            subject => subscriptions.contains(&subject),
        };
        for (target, _) in self.running.extract_if(.., |target, _| !is_needed(target)) {
            self.slow_at.set(&target, None);
            self.has_changed = true;
        }
        if std::mem::take(&mut self.has_changed) {
            cx.commands.push(Command::SetWatches(self.running.keys().cloned().collect()));
        }
        while let Some(target) = self.slow_at.pop_expired(now) {
            subscriptions.notify(&to_subject(&target));
        }
        self.index_expires_at.filter(|_| !is_index_read).into_iter().chain(self.slow_at.next_deadline()).min()
    }

    pub(super) fn handle_event(
        &mut self,
        target: &WatchTarget,
        event: WatchEvent<WorkloadObject>,
        subscriptions: &mut Subscriptions,
    ) {
        let Some(watch) = self.running.get_mut(target) else { return };
        let (index, resource) = match target {
            WatchTarget::Cluster(resource) => (&mut self.pod_index, *resource),
            WatchTarget::DaemonSetPods { .. } => (&mut watch.pods, WorkloadResource::Pods),
        };
        let subject = to_subject(target);
        if let WatchEvent::Upserted(WorkloadObject::Pod(pod)) | WatchEvent::Deleted(WorkloadObject::Pod(pod)) = &event {
            // A nomination can move to another Node.
            for version in index.pod(pod.namespace(), &pod.name).into_iter().chain([pod]) {
                subscriptions.notify_node(&version.node, &subject);
            }
        }
        match event {
            WatchEvent::Upserted(object) => return index.insert(object),
            WatchEvent::Deleted(object) => return index.remove(&object),
            WatchEvent::Listed(listing) => {
                index.replace(resource, listing.items);
                watch.is_listed = true;
                self.slow_at.set(target, None);
            }
            WatchEvent::Failed(error) => {
                let failure = error.to_lookup_error(&format!("list and watch {}", resource.as_str()));
                if watch.failure.replace(failure.clone()).as_ref() == Some(&failure) {
                    return;
                }
                warn!("{}", failure.about(target));
            }
            WatchEvent::Resumed => watch.failure = None,
            // A list of all Pods can take a minute, during which no eviction may rest on the old one.
            WatchEvent::Expired => watch.is_listed = false,
        }
        subscriptions.notify(&subject);
    }
}
