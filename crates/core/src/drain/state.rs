//! The state of one Node's drain for one taint.
//!
//! ```text
//!  Idle, Blocked --Eligible--> Queued --Admit--> Admitted --Eligible--> Draining --Pods replaced--> the taint is set
//!      ^                         ^                                       |  |  |
//!      |                         +-----------------Yield-----------------+  |  +--DaemonSetPodDeleted--> Reopened
//!      +------------------------------------Suspend, Block------------------+
//! ```
//!
//! Every transition out of `Draining` is a release: the Node accepts Pods again. There is no state after the taint.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};

use super::annotation::PodBaseline;
use crate::{
    model::{Name, Workload},
    support::time,
};

/// How long a Node is reopened for a DaemonSet's new Pod.
const REOPEN_TIMEOUT: TimeDelta = TimeDelta::minutes(1);

#[derive(Clone, Debug, Default)]
pub(super) enum DrainState {
    /// It is not in the queue, for a reason other than its Pods: it is frozen or not Ready, or a lookup is pending.
    #[default]
    Idle,
    /// A Pod cannot be moved. Changes elsewhere can end that, so it is checked again after them.
    Blocked,
    Queued(QueuePosition),
    /// It has one of `maxEvictingNodes`, and starts unless its next decision finds a blocker.
    Admitted,
    Draining(Box<Progress>),
    /// Released until a DaemonSet's new Pod is bound.
    Reopened {
        daemon_set: Workload,
        until: DateTime<Utc>,
    },
}

pub(super) enum DrainEvent {
    Eligible(DrainEstimate),
    Suspend,
    Block,
    Admit,
    /// Another Node goes first.
    Yield,
    DaemonSetPodDeleted(Workload),
}

/// How soon a queued Node could finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DrainEstimate {
    /// Its Pods fit elsewhere and could be evicted at once. Checked only while another drain is stalled.
    Immediate,
    Unchecked,
    Delayed,
    /// It has a `WaitCompleted` Pod.
    AwaitsCompletion,
}

/// The lowest is admitted first, and among equals the oldest Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueuePosition {
    awaits_completion: bool,
    /// A slot that a stalled drain has yielded must go to a Node that can use it.
    may_stall: bool,
    yielded_at: Option<DateTime<Utc>>,
    pub(super) estimate: DrainEstimate,
}

/// What a drain has observed. Only `started_at` survives a restart; without the rest, it waits longer or starts again.
#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    pub(super) started_at: DateTime<Utc>,
    /// When the Node was first seen with its NoSchedule taint or cordon.
    pub(super) unschedulable_since: Option<DateTime<Utc>>,
    pub(super) progressed_at: DateTime<Utc>,
    /// Whether it would yield to a Node that could drain at once.
    pub(super) is_stalled: bool,
    /// The UIDs of the Pods that are not yet gone and replaced.
    pub(super) remaining: BTreeSet<Name>,
    /// The DaemonSets whose new Pod only our NoSchedule taint would keep out.
    pub(super) daemon_sets: BTreeSet<Workload>,
    /// The UIDs of operators' Pods that a PDB has selected alone.
    pub(super) pods_with_own_pdb: BTreeSet<Name>,
    /// Each workload's first eviction, and its Pods on the Node at that time.
    pub(super) first_evictions: BTreeMap<Workload, (DateTime<Utc>, PodBaseline)>,
}

impl Progress {
    /// Returns when `timeout` has passed without progress.
    pub(super) fn deadline(&self, timeout: TimeDelta) -> DateTime<Utc> {
        time::saturating_add(self.progressed_at, timeout)
    }
}

impl QueuePosition {
    /// Returns true if it has yielded or has a `WaitCompleted` Pod, and so comes after all other Nodes.
    pub(super) fn is_deferred(self) -> bool {
        self.awaits_completion || self.yielded_at.is_some()
    }
}

impl DrainState {
    #[must_use]
    pub(super) fn transition(self, event: DrainEvent, now: DateTime<Utc>) -> Self {
        match (self, event) {
            (_, DrainEvent::Suspend) => Self::Idle,
            (_, DrainEvent::Block) => Self::Blocked,
            (_, DrainEvent::Admit) => Self::Admitted,
            (_, DrainEvent::Yield) => Self::queued(DrainEstimate::Unchecked, Some(now)),
            (reopened @ Self::Reopened { .. }, DrainEvent::DaemonSetPodDeleted(_)) => reopened,
            (_, DrainEvent::DaemonSetPodDeleted(daemon_set)) => {
                Self::Reopened { daemon_set, until: now + REOPEN_TIMEOUT }
            }
            // The start is rounded up, so that no timed toleration is cut short.
            (Self::Admitted, DrainEvent::Eligible(_)) => {
                Self::draining(now.trunc_subsecs(0) + TimeDelta::seconds(1), now)
            }
            (draining @ Self::Draining(_), DrainEvent::Eligible(_)) => draining,
            (Self::Queued(position), DrainEvent::Eligible(estimate)) => Self::queued(estimate, position.yielded_at),
            (Self::Idle | Self::Blocked | Self::Reopened { .. }, DrainEvent::Eligible(estimate)) => {
                Self::queued(estimate, None)
            }
        }
    }

    /// Also resumes a drain that a Node's annotation records.
    pub(super) fn draining(started_at: DateTime<Utc>, now: DateTime<Utc>) -> Self {
        Self::Draining(Box::new(Progress { started_at, progressed_at: now, ..Progress::default() }))
    }

    fn queued(estimate: DrainEstimate, yielded_at: Option<DateTime<Utc>>) -> Self {
        Self::Queued(QueuePosition {
            awaits_completion: estimate == DrainEstimate::AwaitsCompletion,
            may_stall: estimate != DrainEstimate::Immediate,
            yielded_at,
            estimate,
        })
    }

    pub(super) fn progress(&self) -> Option<&Progress> {
        if let Self::Draining(progress) = self { Some(progress) } else { None }
    }

    /// Returns true if it counts towards `maxEvictingNodes`.
    pub(super) fn is_active(&self) -> bool {
        matches!(self, Self::Admitted | Self::Draining(_))
    }
}
