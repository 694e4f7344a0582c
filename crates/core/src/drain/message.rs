//! Why a Node is blocked, and what a drain waits for. A message offers the narrowest remedy first, and says so if one
//! would cause an outage.

use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};

use super::{
    placement::FitError,
    stateful_set::{AwaitedSibling, SiblingReason},
};
use crate::{
    index::LookupError,
    model::{Cause, Name, Pdb, PodView, Taint, Workload, WorkloadKind},
};

/// How many blocking Pods a message names.
const MAX_NAMED_PODS: usize = 3;

/// Why a Pod cannot be evicted. It displays as a phrase that follows the Pod's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Blocker {
    #[error("has no controller and would not be recreated")]
    NoController,
    #[error("would not be recreated, because {0} does not exist")]
    MissingController(Workload),
    #[error("has no PDB, and its controller, a {}, may not recreate it", .0.as_str())]
    UnknownController(WorkloadKind),
    #[error("opts out of eviction by its annotation {0}")]
    OptedOut(&'static str),
    #[error("has nowhere to go: {0}")]
    NoCapacity(FitError),
    #[error("has the claim {0}, which is being deleted, so no replacement could start")]
    ClaimDeleted(Name),
    #[error("would be recreated on the same Node, because the template of {0} has a nodeName")]
    PinnedTemplate(Workload),
    #[error("{0}")]
    StatefulSetSibling(AwaitedSibling),
    #[error("is selected by two PDBs, {0} and {1}, so the Eviction API refuses it")]
    TwoPdbs(Name, Name),
    #[error("is under the PDB {0}, which allows no eviction while it reports SyncFailed: {1}")]
    PdbSyncFailed(Name, Box<str>),
    #[error("is under the PDB {0}, which needs every Pod and so never allows an eviction")]
    PdbNeedsEveryPod(Name),
    #[error(
        "has a timed toleration, so its replacement could be scheduled to a tainted Node and deleted there regardless \
        of the PDB {0}"
    )]
    TimedToleration(Name),
    #[error("is not evicted again until {until}, because a replacement in {0} could not be scheduled", until = format_time(*.1))]
    ReplacementUnschedulable(Workload, DateTime<Utc>),
    #[error("is not evicted again until {until}, because a Pod of {0} was rescheduled to this Node", until = format_time(*.1))]
    RescheduledToSameNode(Workload, DateTime<Utc>),
}

impl Blocker {
    fn remedy(&self) -> &'static str {
        match self {
            Self::NoController | Self::MissingController(_) => {
                "give it a toleration, or accept its loss: delete it or match it in rollout.podRules with Evict"
            }
            Self::UnknownController(_) => {
                "give it a toleration or a PDB, or match it in rollout.podRules with Evict if its operator moves it"
            }
            Self::OptedOut(_) => "wait for it to end, add a toleration to the running Pod, or remove the annotation",
            Self::NoCapacity(FitError::NoMatchingNode) => {
                "add a matching Node or give it a toleration; only if an autoscaler would add one, set \
                 rollout.capacityCheck to Disabled, and each evicted Pod is down until that Node has joined"
            }
            Self::NoCapacity(_) => {
                "add capacity or give it a toleration; if an autoscaler adds Nodes for Pending Pods, set \
                 rollout.capacityCheck to Disabled, and each evicted Pod is down until its Node has joined"
            }
            Self::ClaimDeleted(_) => {
                "save its data first, since the claim is deleted with the Pod; then delete the Pod"
            }
            Self::PinnedTemplate(_) => "remove the nodeName, or give it a toleration",
            Self::StatefulSetSibling(_) => "repair that Pod",
            Self::TwoPdbs(..) => "let only one PDB select it",
            Self::PdbSyncFailed(..) => "give the PDB an integer minAvailable, or let it select only scalable workloads",
            Self::PdbNeedsEveryPod(_) => {
                "add a replica if the PDB has an integer minAvailable, or set rollout.cordon if an operator opens it for \
                 a cordoned Node; relaxing the PDB takes a Pod down while it moves"
            }
            Self::TimedToleration(_) => {
                "declare a NoSchedule taint too, which closes all its Nodes at once to Pods that do not tolerate it"
            }
            Self::ReplacementUnschedulable(..) => "add capacity, then edit the Pod template or the rollout to retry",
            Self::RescheduledToSameNode(..) => {
                "narrow its tolerations or give it a toleration for the taint; an edit of the template retries at once"
            }
        }
    }
}

impl fmt::Display for AwaitedSibling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason {
            SiblingReason::Predecessor => write!(f, "would not be recreated until Pod {} is available", self.name),
            SiblingReason::NewRevision => {
                write!(f, "would be recreated from the revision of Pod {}, which is not Ready", self.name)
            }
        }
    }
}

pub(super) fn describe_blockers(node: &Name, taint: &Taint, blockers: &[(&PodView, Blocker)]) -> Cause {
    let named = &blockers[..blockers.len().min(MAX_NAMED_PODS)];
    let mut parts = Vec::new();
    for same_remedy in named.chunk_by(|(_, one), (_, other)| one.remedy() == other.remedy()) {
        let pods: Vec<_> = same_remedy.iter().map(|(pod, blocker)| format!("Pod {pod} {blocker}")).collect();
        parts.push(format!("{} (to continue, {})", pods.join("; "), same_remedy[0].1.remedy()));
    }
    parts.extend((named.len() < blockers.len()).then(|| format!("and {} more", blockers.len() - named.len())));
    Cause::DrainBlocked(format!("Node {node} cannot take {taint}: {}", parts.join("; ")))
}

/// What a Node waits for. It displays as a phrase that follows "waits for".
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Wait<'a> {
    #[error("{0}, but {1}")]
    Lookup(&'static str, LookupError),
    #[error("Pod {0} to complete, since it {1}; give it a toleration if it may stay")]
    Completion(&'a PodView, &'static str),
    #[error("Pod {0} to terminate")]
    Deletion(&'a PodView),
    #[error("the scheduler to bind Pod {0}, which is nominated for it")]
    Nomination(&'a PodView),
    #[error("the tolerationSeconds of Pod {0} to pass")]
    Toleration(&'a PodView, DateTime<Utc>),
    #[error("other Pods to be gone before it evicts Pod {0}")]
    EarlierStage(&'a PodView),
    #[error("Pod {0} to be Ready, or to have been unready for 5 minutes")]
    Readiness(&'a PodView),
    #[error("another Pod of {0} to be moved")]
    OtherDisruption(&'a Workload),
    #[error("another Pod of {1} to be available, since Pod {0} is its last")]
    LastAvailable(&'a PodView, &'a Workload),
    #[error("its StatefulSet, since Pod {0} {1}")]
    Sibling(&'a PodView, AwaitedSibling),
    #[error("capacity for Pod {0}: {1}")]
    Capacity(&'a PodView, FitError),
    #[error("{}", describe_pdb(.0, .1))]
    Pdb(&'a PodView, &'a Pdb),
    #[error("{}; {}", describe_pdb(.0, .1), suggest_for_pdb(.0))]
    RefusingPdb(&'a PodView, &'a Pdb),
    #[error("the eviction of Pod {0}")]
    Eviction(&'a PodView),
    #[error("the eviction of Pod {0}: {error}", error = .1.trim_end_matches('.'))]
    FailedEviction(&'a PodView, String),
    #[error("{0} to create a replacement")]
    Replacement(Workload),
    #[error("{0} to create a replacement, but {1}")]
    RefusedReplacement(Workload, String),
    #[error("Pod {0} of {1} to be available")]
    Availability(&'a PodView, Workload),
    #[error("Pod {pod}, a replacement in {workload} that cannot be scheduled: {}; add capacity or give it a toleration",
        pod.unschedulable.as_deref().unwrap_or_default().trim_end_matches('.'))]
    Scheduling { pod: &'a PodView, workload: Workload, severity: Severity },
    #[error("the volume {0} to be unmounted")]
    Volume(&'a str),
    #[error("the new Pod of {0} to be bound")]
    DaemonSetPod(Workload),
}

/// Of several waits, the first in this order is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Severity {
    /// Someone must act.
    Blocked,
    Failing,
    Normal,
    /// It follows from another wait.
    Consequence,
    /// A request is in flight.
    Transient,
}

impl Wait<'_> {
    pub(super) fn severity(&self) -> Severity {
        match self {
            Self::Lookup(_, LookupError::Forbidden(_)) | Self::Completion(..) | Self::RefusedReplacement(..) => {
                Severity::Blocked
            }
            Self::Lookup(_, LookupError::Failed(_)) | Self::RefusingPdb(..) | Self::FailedEviction(..) => {
                Severity::Failing
            }
            Self::Lookup(_, LookupError::Pending) | Self::Eviction(_) => Severity::Transient,
            Self::Scheduling { severity, .. } => *severity,
            Self::EarlierStage(_) | Self::OtherDisruption(_) | Self::Deletion(_) => Severity::Consequence,
            _ => Severity::Normal,
        }
    }

    /// `subject` is the start of the message, up to "waits for".
    pub(super) fn to_cause(&self, subject: fmt::Arguments<'_>) -> Cause {
        let message = format!("{subject} waits for {self}");
        match self.severity() {
            Severity::Blocked => Cause::DrainBlocked(message),
            Severity::Transient => Cause::DrainRequestInFlight(message),
            _ => Cause::DrainWaiting(message),
        }
    }
}

fn describe_pdb(pod: &PodView, Pdb { name, desired_healthy, current_healthy, .. }: &Pdb) -> String {
    format!(
        "the PDB {name} to allow the eviction of Pod {pod} (it needs {desired_healthy} healthy Pods, and has {current_healthy})"
    )
}

fn suggest_for_pdb(pod: &PodView) -> &'static str {
    if pod.is_ready() {
        "repair or add replicas, or set rollout.cordon if an operator opens the PDB only for a cordoned Node"
    } else {
        "the Pod is not Ready, so set the PDB's unhealthyPodEvictionPolicy to AlwaysAllow"
    }
}

fn format_time(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}
