//! What a drain stores on its Node. Each step is written before it is taken, so a restart or a failover skips no wait.
//!
//! A record that cannot be parsed counts as none.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use taintsync_api::{Effect, v1beta2::Strategy};

use crate::{
    index::PacedTaint,
    model::{ManagedNodeFields, Name, Names, PodView, Taint, Workload},
};

const VERSION: u8 = 2;
/// More than a Node has Pods. It bounds the work that a forged record can cause.
const MAX_ENTRIES: usize = 1024;
/// So many characters of a UID tell apart the Pods that one workload creates in one second.
const UID_SUFFIX_LENGTH: usize = 8;

/// The value of the drain annotation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct DrainRecord {
    /// The taints that the Node is draining for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) taints: Vec<DrainedTaint>,
    /// Whether the Node's cordon is ours.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) cordoned: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) disruptions: Vec<DisruptionRecord>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) backoffs: Vec<WorkloadBackoff>,
}

#[derive(Serialize, Deserialize)]
struct Versioned {
    v: u8,
    #[serde(flatten)]
    record: DrainRecord,
    #[serde(default, skip_serializing)]
    moving: Vec<DisruptionV1>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DrainedTaint {
    /// As `key=value:Effect`.
    pub(super) taint: String,
    /// Timed tolerations count from here.
    pub(super) since: DateTime<Utc>,
    pub(super) groups: Vec<Name>,
}

/// The eviction of a Ready Pod, from before it is requested until the Pod is replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DisruptionRecord {
    pub(super) workload: Workload,
    pub(super) pod: Name,
    pub(super) uid: Name,
    #[serde(flatten)]
    pub(super) rollouts: RolloutNames,
    #[serde(flatten)]
    pub(super) baseline: PodBaseline,
    /// How many Pods outside `baseline` must be available, if that is not one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) count: Option<usize>,
}

/// The rollouts that wait for a disruption, by both taint key and drain group, since an edit may rename either.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RolloutNames {
    keys: BTreeSet<String>,
    pub(super) groups: BTreeSet<Name>,
}

/// The Pods that existed at some time, without listing all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PodBaseline {
    /// It includes every Pod that was created before this second.
    before: DateTime<Utc>,
    /// It also includes these, each given by a suffix of its UID or by its name.
    also: BTreeSet<String>,
}

/// Keeps a workload from being evicted again after its replacement has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WorkloadBackoff {
    pub(super) workload: Workload,
    pub(super) cause: BackoffCause,
    pub(super) until: DateTime<Utc>,
    pub(super) failure_count: u32,
    /// An edit of the workload or of the declaration changes one of these, which ends the backoff.
    pub(super) revision: String,
    pub(super) declaration_hash: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum BackoffCause {
    /// It applies on every Node.
    Unschedulable,
    /// It applies on the Node that records it.
    Rescheduled,
}

/// Version 1 recorded no Pod, but waited until its controller had as many Ready Pods as before.
#[derive(Deserialize)]
struct DisruptionV1 {
    workload: Workload,
    #[serde(flatten)]
    rollouts: RolloutNames,
    /// The names of the Pods that were unready already.
    #[serde(default)]
    excused: BTreeSet<String>,
    #[serde(default)]
    missing: usize,
    replicas: Option<usize>,
}

impl From<DisruptionV1> for DisruptionRecord {
    fn from(DisruptionV1 { workload, rollouts, excused, missing, replicas }: DisruptionV1) -> Self {
        let count = replicas.unwrap_or(usize::MAX).saturating_sub(missing).saturating_sub(excused.len());
        let baseline = PodBaseline { before: DateTime::default(), also: excused };
        Self { workload, pod: "".into(), uid: "".into(), rollouts, baseline, count: Some(count) }
    }
}

impl DrainRecord {
    pub(super) fn read(managed: &ManagedNodeFields, names: &Names) -> Option<Self> {
        let Versioned { v, mut record, moving } = serde_json::from_str(managed.annotation(names.drain)?).ok()?;
        record.disruptions.extend(moving.into_iter().map(DisruptionRecord::from));
        let entry_count = record.disruptions.len() + record.backoffs.len();
        ((1..=VERSION).contains(&v) && entry_count <= MAX_ENTRIES).then_some(record)
    }

    pub(super) fn list_groups(&self) -> impl Iterator<Item = &Name> {
        self.taints.iter().flat_map(|each| &each.groups)
    }

    /// Returns when the drain for `taint` started.
    pub(super) fn find_start(&self, taint: &Taint) -> Option<DateTime<Utc>> {
        let text = taint.to_string();
        self.taints.iter().find(|each| each.taint == text).map(|each| each.since)
    }
}

impl RolloutNames {
    pub(super) fn insert(&mut self, paced: &PacedTaint<'_>) {
        self.keys.insert(paced.desired.taint.key.clone());
        self.groups.extend(paced.groups.iter().map(|group| group.name.clone()));
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.keys.extend(other.keys);
        self.groups.extend(other.groups);
    }

    pub(super) fn shares_group(&self, paced: &PacedTaint<'_>) -> bool {
        paced.groups.iter().any(|group| self.groups.contains(&group.name))
    }

    /// Returns true if the rollout of `paced` waits for this disruption.
    pub(super) fn contains(&self, paced: &PacedTaint<'_>) -> bool {
        paced.rollout.strategy == Strategy::Paced
            && (self.keys.contains(&paced.desired.taint.key) || self.shares_group(paced))
    }
}

impl PodBaseline {
    pub(super) fn new(pods: &[&PodView]) -> Self {
        let mut baseline =
            Self { before: pods.iter().map(|pod| pod.created_at).max().unwrap_or_default(), ..Self::default() };
        for pod in pods {
            baseline.insert(pod);
        }
        baseline
    }

    pub(super) fn insert(&mut self, pod: &PodView) {
        if !self.contains(pod) {
            self.also.insert(get_uid_suffix(pod).into());
        }
    }

    pub(super) fn contains(&self, pod: &PodView) -> bool {
        pod.created_at < self.before || self.also.contains(get_uid_suffix(pod)) || self.also.contains(&*pod.name)
    }
}

fn get_uid_suffix(pod: &PodView) -> &str {
    pod.uid.get(pod.uid.len().saturating_sub(UID_SUFFIX_LENGTH)..).unwrap_or(&pod.uid)
}

/// Everything that drains put on a Node. The default removes all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DrainFields {
    /// The effects with which it has the pending taint.
    pub(super) pending: BTreeSet<Effect>,
    pub(super) needs_cordon: bool,
    pub(super) record: DrainRecord,
}

impl DrainFields {
    pub fn apply_to(&self, managed: &mut ManagedNodeFields, names: &Names) {
        managed.taints.retain(|taint| taint.key != names.pending || self.pending.contains(&taint.effect));
        for &effect in &self.pending {
            if !managed.has_taint(names.pending, effect) {
                managed.taints.push(Taint::new(names.pending, effect));
            }
        }
        // A cordon that someone else has set is never recorded as ours, and so never removed.
        let has_other_cordon = managed.is_cordoned && !DrainRecord::read(managed, names).is_some_and(|it| it.cordoned);
        managed.is_cordoned = self.needs_cordon || has_other_cordon;
        let record = DrainRecord { cordoned: self.needs_cordon && !has_other_cordon, ..self.record.clone() };
        let versioned =
            (record != DrainRecord::default()).then(|| Versioned { v: VERSION, record, moving: Vec::new() });
        managed.set_annotation(names.drain, versioned.and_then(|versioned| serde_json::to_string(&versioned).ok()));
    }

    pub(super) fn is_written(&self, managed: &ManagedNodeFields, names: &Names) -> bool {
        let mut update = managed.clone();
        self.apply_to(&mut update, names);
        update == *managed
    }
}

/// Returns true if the Node's annotation records a drain or an open disruption for `paced`.
pub fn has_drain_record(paced: &PacedTaint<'_>, managed: &ManagedNodeFields, names: &Names) -> bool {
    DrainRecord::read(managed, names).is_some_and(|record| {
        record.find_start(&paced.desired.taint.into()).is_some()
            || record.disruptions.iter().any(|disruption| disruption.rollouts.contains(paced))
    })
}
