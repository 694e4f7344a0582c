//! The engine's inputs and outputs.

use std::{
    collections::BTreeSet,
    fmt,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use serde_json::Value;
use taintsync_core::{
    drain::{Eviction, EvictionOutcome},
    index::{LookupResult, WorkloadObject, WorkloadResource},
    model::{ManagedNodeFields, Name, NodeView, ObjectRef, PodView, Workload, WorkloadView},
    reconcile::patch::Precondition,
    status::DeclarationStatus,
};

use super::event::Event;
use crate::{
    client::{CallError, Listing, PatchKind, PatchOutcome, WatchEvent},
    watched::{FetchedUids, Query, ServedKind, WatchState, WatchedKind, WatchedObject},
};

/// One reading of both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For every timer and duration.
    pub instant: Instant,
    /// Only for timestamps that are stored, or compared with the API server's. It can step either way.
    pub wall: DateTime<Utc>,
}

impl Now {
    /// Returns when the wall clock reaches `time` if it does not step. A past `time` gives now.
    pub(super) fn to_instant(self, time: DateTime<Utc>) -> Option<Instant> {
        self.instant.checked_add((time - self.wall).to_std().unwrap_or_default())
    }
}

/// Pairs a reply with its request. IDs increase, so they also order requests against other events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaRole {
    Leader,
    Standby,
}

pub enum Input {
    Role(ReplicaRole),
    WatchState(WatchedKind, WatchState),
    /// This cluster's objects in the management cluster. Failures arrive as `WatchState`.
    Objects(WatchedKind, WatchEvent<WatchedObject>),
    /// The workload cluster's kubeconfig has changed, so the Node watch restarts.
    Reconnecting {
        has_kubeconfig: bool,
    },
    /// The kubeconfig is missing or unusable.
    ConnectFailed(String),
    Nodes(WatchEvent<NodeView>),
    Workloads(WatchTarget, WatchEvent<WorkloadObject>),
    Reply(RequestId, Reply),
}

#[derive(Debug, PartialEq)]
pub enum Command {
    /// Must be answered with an [`Input::Reply`].
    Request(RequestId, Request),
    /// List and watch each of these that is new, and stop all others. No further event of those may be delivered.
    SetWatches(BTreeSet<WatchTarget>),
    Report(ReportUpdate),
    Metric(Metric),
}

/// A Node patch, an eviction and an object patch must be sent at once, or be answered with [`Reply::NotSent`].
#[derive(Debug, PartialEq)]
pub enum Request {
    PatchNode {
        node: Box<NodeView>,
        update: ManagedNodeFields,
        precondition: Precondition,
    },
    Evict(Box<Eviction>),
    /// A merge patch of a declaration, which contains its expected resourceVersion.
    PatchObject {
        id: ObjectRef,
        served: ServedKind,
        kind: PatchKind,
        patch: Value,
    },
    /// List the Machines, then the other kinds at the same resourceVersion, then the UIDs of the namespace and `crds`.
    ConsistentRead {
        queries: Vec<Query>,
        crds: Option<Vec<WatchedKind>>,
    },
    /// Get the highest resourceVersion among the Nodes that match the label selector.
    MaxNodeVersion {
        selector: String,
    },
    /// A consistent read in the Nodes' cluster.
    Lookup(Lookup),
    /// Create the admission policy in the Nodes' cluster unless it exists.
    EnsurePolicy,
    CreateEvent(Event),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WatchTarget {
    Cluster(WorkloadResource),
    /// The Pods in its namespace that match `selector`.
    DaemonSetPods {
        daemon_set: Workload,
        selector: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lookup {
    /// The Pods that are bound to this Node or nominated for it.
    PodsOn(Name),
    DaemonSet(Workload),
}

impl fmt::Display for WatchTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster(resource) => write!(f, "the cluster's {}", resource.as_str()),
            Self::DaemonSetPods { daemon_set, .. } => write!(f, "the Pods of {daemon_set}"),
        }
    }
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PodsOn(node) => write!(f, "the Pods on Node {node}"),
            Self::DaemonSet(daemon_set) => daemon_set.fmt(f),
        }
    }
}

pub enum Reply {
    /// No permit was free. This arrives when one is, and the write is then decided again.
    NotSent,
    PatchNode(Result<PatchOutcome, CallError>),
    Evict(EvictionOutcome),
    /// The new resourceVersion.
    PatchObject(Result<u64, CallError>),
    ConsistentRead(Result<ConsistentRead, CallError>),
    /// 0 if no Node matches.
    MaxNodeVersion(Result<u64, CallError>),
    Lookup(LookupResult<LookupResponse>),
    /// Whether the policy already existed.
    EnsurePolicy(Result<bool, CallError>),
    CreateEvent(Result<(), CallError>),
}

pub struct ConsistentRead {
    pub listings: Vec<(Query, Listing<WatchedObject>)>,
    /// `None` if they were not requested.
    pub uids: Option<FetchedUids>,
}

#[derive(Debug)]
pub enum LookupResponse {
    Pods(Vec<PodView>),
    /// `None` if it does not exist.
    DaemonSet(Option<Box<WorkloadView>>),
}

/// The status of an embedder's object, which the embedder writes itself.
#[derive(Debug, PartialEq)]
pub enum ReportUpdate {
    Set { id: ObjectRef, uid: String, generation: i64, status: Box<DeclarationStatus>, are_nodes_listed: bool },
    Withdraw(ObjectRef),
    WithdrawAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// With the value of the `result` label.
    NodeWrite(&'static str),
    Eviction(&'static str),
    TaintRemoved,
    /// The time from seeing a change to having written the Node.
    Propagation(Duration),
}
