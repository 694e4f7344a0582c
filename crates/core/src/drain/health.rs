//! The Pods as a drain sees them: the cache, corrected by the evictions that its watch has not delivered.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};

use super::{annotation::PodBaseline, eviction::Evictions};
use crate::{
    index::PodIndex,
    model::{PodView, Workload},
    support::time,
};

/// A Pod that uses its whole grace period is killed at its deadline. Its volumes get this long to be unmounted.
const UNMOUNT_TIMEOUT: TimeDelta = TimeDelta::minutes(1);

#[derive(Clone, Copy)]
pub(super) struct PodHealth<'a> {
    pub(super) pods: &'a PodIndex,
    pub(super) evictions: &'a Evictions,
    pub(super) now: DateTime<Utc>,
}

impl<'a> PodHealth<'a> {
    pub(super) fn is_live(self, pod: &PodView) -> bool {
        pod.is_active() && !self.evictions.is_evicted(&pod.uid)
    }

    pub(super) fn list_live_pods(self, workload: &'a Workload) -> impl Iterator<Item = &'a PodView> {
        self.pods.pods_of(workload).map(Arc::as_ref).filter(move |pod| self.is_live(pod))
    }

    pub(super) fn take_baseline(self, workload: &'a Workload) -> PodBaseline {
        PodBaseline::new(&self.list_live_pods(workload).collect::<Vec<_>>())
    }

    /// Returns when `pod` of `workload` is or will be available, or `None` if it is not Ready.
    fn available_at(self, pod: &PodView, workload: &Workload) -> Option<DateTime<Utc>> {
        self.pods.controller(workload)?.available_at(pod)
    }

    /// When each Ready Pod of `workload` is or will be available.
    pub(super) fn list_availability_times(self, workload: &'a Workload) -> impl Iterator<Item = DateTime<Utc>> {
        self.list_live_pods(workload).filter_map(move |pod| self.available_at(pod, workload))
    }

    pub(super) fn is_available(self, pod: &PodView, workload: &Workload) -> bool {
        self.available_at(pod, workload).is_some_and(|time| time <= self.now)
    }

    /// Returns true until an evicted or terminating Pod is past its [`deletion_deadline`].
    pub(super) fn is_terminating(self, pod: &PodView) -> bool {
        deletion_deadline(pod).map_or_else(|| self.evictions.is_evicted(&pod.uid), |deadline| self.now < deadline)
    }
}

/// After this, a terminating Pod counts as gone, since a dead kubelet or a finalizer can keep it indefinitely.
pub(super) fn deletion_deadline(pod: &PodView) -> Option<DateTime<Utc>> {
    let unmount_time = if pod.claims.is_empty() { TimeDelta::zero() } else { UNMOUNT_TIMEOUT };
    pod.deletion_timestamp.map(|deadline| time::saturating_add(deadline, unmount_time))
}
