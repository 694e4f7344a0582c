//! Why a Node differs from its declarations. Code matches on [`Cause`]; its message is only ever displayed.

use std::fmt;

use taintsync_api::{names::cluster_api::PAUSED, v1beta2::Reason};

use super::{
    metadata::Name,
    object_ref::{ObjectRef, Scope},
    taint::Taint,
};

/// A [`Cause`], and what it applies to on one Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub cause: Cause,
    /// `None` if it applies to the whole Node.
    pub taint: Option<Taint>,
    /// `None` if it applies to every declaration that selects the Node.
    pub declaration: Option<ObjectRef>,
}

/// Why Nodes are frozen. A frozen Node still gets taints that delete no Pod, but it loses no taint, has no value
/// changed, does not finish initializing and is not drained.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FreezeCause {
    #[error("{0} is invalid: {1}")]
    Invalid(ObjectRef, String),
    #[error("{0} is paused; edits wait until it is resumed")]
    Paused(ObjectRef),
    #[error("{0} is paused; edits wait until its annotation {PAUSED} is removed")]
    PausedByAnnotation(ObjectRef),
    #[error("{0} is being moved to another management cluster")]
    BeingMoved(ObjectRef),
    #[error("{0} is being deleted")]
    BeingDeleted(ObjectRef),
    /// The string names the namespace or the CRD.
    #[error("{0} is missing or being deleted, so no taint is removed")]
    ScopeDeleted(String),
    #[error("cannot watch {resource}: {error}")]
    WatchFailed { resource: String, error: String },
    #[error("cannot list the declarations: {0}")]
    ConsistentReadFailed(String),
    #[error("it has no providerID yet, and may belong to {0}")]
    NoProviderId(ObjectRef),
    #[error("it belongs to Cluster API, but no Machine or MachinePool has its providerID")]
    NoClusterApiMachine,
}

/// What the condition `TaintsApplied` reports. The variants are grouped by [`reason`](Self::reason).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// Reported on the declaration, or the cluster, that freezes its Nodes.
    #[error(transparent)]
    Frozen(FreezeCause),
    #[error("Node {0} is frozen: {1}")]
    NodeFrozen(Name, FreezeCause),

    /// `flag` is the command-line flag that would change it, unless the controller is embedded.
    #[error("only declarations in namespace {trusted} may taint this cluster's Nodes; move it there{}",
        flag.as_ref().map_or_default(|flag| format!(", or set {flag}")))]
    NamespaceNotTrusted { trusted: String, flag: Option<String> },
    #[error("it is for the workload cluster {cluster}, but the controller runs without {setting}")]
    WorkloadClustersDisabled { cluster: String, setting: &'static str },
    #[error("Nodes are not changed until the feature gate MachineTaintPropagation=true is set")]
    FeatureDisabled,

    #[error("there is no Cluster {0}, so nothing is written to it")]
    ClusterMissing(Scope),
    #[error("Cluster {0} is paused; unpause it to resume")]
    ClusterPaused(Scope),
    #[error("{0} is paused; unpause it to drain its Nodes")]
    DrainPaused(ObjectRef),

    #[error("cannot watch the Nodes of {cluster}: {error}")]
    NodeWatchFailed { cluster: String, error: String },
    #[error("cannot write Node {0}: {1}")]
    WriteFailed(Name, String),

    #[error("{} and {} both name Node {node}; delete one of them", machines[0], machines[1])]
    DuplicateMachine { node: Name, machines: [ObjectRef; 2] },
    #[error("Nodes {} and {} both have providerID {provider_id:?}; delete the stale one", nodes[0], nodes[1])]
    DuplicateProviderId { provider_id: String, nodes: [Name; 2] },
    #[error(transparent)]
    MachineWithoutNode(MissingNode),

    #[error("cannot write Node {0}: {1}")]
    WriteRefused(Name, String),
    #[error("the API server does not answer our write to Node {0}; an admission webhook may be hanging")]
    WriteTimedOut(Name),

    #[error(
        "Node {node} follows the declarations in {owner:?}; check which namespace this controller trusts, or to \
        adopt the Node and its managed taints, stop the other controller and run: kubectl annotate node {node} \
        {annotation}-"
    )]
    NodeOwnedByOther { node: Name, owner: String, annotation: &'static str },
    #[error("{manager} manages {taint} on Node {node}; change {}", manager.setting(taint))]
    TaintManagedByOther { node: Name, taint: Taint, manager: TaintManager },
    #[error("another controller manages {taint} on Node {node}, according to its annotation {annotation}")]
    TaintSharedWithOther { node: Name, taint: Taint, annotation: String },

    #[error(
        "something keeps undoing our writes to Node {0}; find it with: kubectl get node {0} -o yaml \
        --show-managed-fields"
    )]
    WriteConflict(Name),
    #[error("Node {0} keeps changing between our read and our write")]
    PreconditionKeepsFailing(Name),

    #[error("{winner} disagrees about {taint} and wins over {loser}; make them equal, or drop one")]
    Overridden { taint: Taint, winner: ObjectRef, loser: ObjectRef },
    #[error("{1} keeps {0} on Always, so it is never lifted; drop one of the two")]
    LiftOfAlwaysTaint(Taint, ObjectRef),
    #[error(transparent)]
    OverriddenByOrphan(Orphan),

    // `drain` renders the messages of these four.
    #[error("{0}")]
    DrainBlocked(String),
    #[error("{0}")]
    DrainWaiting(String),
    #[error("{0}")]
    DrainQueued(String),
    #[error("{0}")]
    DrainRequestInFlight(String),

    #[error("{0}")]
    Throttled(String),
    #[error("Node {node} keeps {taint} until it has {replacement}")]
    RemovalDeferred { node: Name, taint: Taint, replacement: Box<Taint> },
    #[error("Nodes are being written")]
    WriteInProgress,
    // These three are inferred from the Nodes by the `status` command.
    #[error("{0}")]
    TaintNotWritten(String),
    #[error("Node {0} has not finished its drain yet")]
    DrainNotFinished(Name),
    #[error("the annotation {1} of Node {0} is not written yet")]
    AnnotationNotWritten(Name, &'static str),

    // The rest are informational: the condition is True.
    #[error("")]
    InSync,
    #[error(transparent)]
    GroupWithoutNode(MissingNode),
    #[error("{1} exempts its Node from {0}")]
    Exempted(Taint, ObjectRef),
    #[error("one-time taint {1} was skipped on Node {0}, which was already in use")]
    OneTimeTaintSkipped(Name, Taint),
    #[error("Node {node} keeps {taint}: it waits for {}", unmet.join(", and for "))]
    AwaitingLift { node: Name, taint: Taint, unmet: Vec<String> },
    #[error(transparent)]
    Orphaned(Orphan),
}

/// Why a declaration's target matches no Node. `hint` names the `spec` fields to check; an embedder's are not known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MissingNode {
    #[error("it selects no Nodes")]
    NoneSelected,
    #[error("it names no Node yet{hint}")]
    NoTarget { hint: &'static str },
    #[error("there is no Node {name}{hint}")]
    Name { name: String, hint: &'static str },
    #[error("no Node has providerID {0:?} yet")]
    ProviderId(String),
    #[error("no Node has providerID {expected:?}; Node {node} has {actual:?}, but they must match exactly")]
    SimilarProviderId { expected: String, node: Name, actual: String },
    #[error("Node {node} has providerID {actual:?}, not {expected:?}; both must match exactly")]
    OtherProviderId { expected: String, node: Name, actual: String },
}

/// A managed taint that is kept although nothing declares it, because its declaration was not deleted on purpose.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("Node {node} keeps the orphan {taint}: {}, or run: kubectl taint node {node} {}-", self.describe(), taint.id())]
pub struct Orphan {
    pub node: Name,
    pub taint: Taint,
    /// The declarations that it came from, as `Kind/name`. Empty if they are unknown.
    pub declared_by: Vec<String>,
}

impl Orphan {
    fn describe(&self) -> String {
        if self.declared_by.is_empty() {
            return "its declaration is unknown; declare it".into();
        }
        format!("{} was deleted with a namespace, a CRD or a move; restore that", self.declared_by.join(" and "))
    }
}

/// Another tool whose annotation on a Node lists a taint as its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaintManager {
    Talos,
    ClusterApi,
}

impl TaintManager {
    /// Where a user configures `taint` in that tool.
    fn setting(self, taint: &Taint) -> &'static str {
        match self {
            Self::Talos if taint.key == taintsync_api::names::CONTROL_PLANE_ROLE => {
                "cluster.allowSchedulingOnControlPlanes in its machine config (KubeNodeConfig from Talos 1.14)"
            }
            Self::Talos => "machine.nodeTaints in its machine config (KubeNodeConfig from Talos 1.14)",
            Self::ClusterApi => "spec.taints of its Machine in cluster.x-k8s.io",
        }
    }
}

impl fmt::Display for TaintManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Talos { "Talos" } else { "Cluster API" })
    }
}

impl FreezeCause {
    pub fn reason(&self) -> Reason {
        #[cfg_attr(not(test), expect(clippy::enum_glob_use, reason = "the match is a table of all variants"))]
        use FreezeCause::*;
        match self {
            Invalid(..) => Reason::Invalid,
            Paused(_) | PausedByAnnotation(_) | BeingMoved(_) | BeingDeleted(_) | ScopeDeleted(_) => Reason::Paused,
            WatchFailed { .. } | ConsistentReadFailed(_) => Reason::ClusterUnreachable,
            NoProviderId(_) | NoClusterApiMachine => Reason::WaitingForNode,
        }
    }
}

impl Cause {
    pub fn reason(&self) -> Reason {
        #[cfg_attr(not(test), expect(clippy::enum_glob_use, reason = "the match is a table of all variants"))]
        use Cause::*;
        match self {
            Frozen(cause) | NodeFrozen(_, cause) => cause.reason(),
            NamespaceNotTrusted { .. } => Reason::NamespaceNotTrusted,
            FeatureDisabled => Reason::FeatureDisabled,
            ClusterMissing(_) | ClusterPaused(_) | DrainPaused(_) => Reason::Paused,
            WorkloadClustersDisabled { .. } | NodeWatchFailed { .. } | WriteFailed(..) => Reason::ClusterUnreachable,
            DuplicateMachine { .. } | DuplicateProviderId { .. } => Reason::AmbiguousNode,
            MachineWithoutNode(_) => Reason::WaitingForNode,
            WriteRefused(..) | WriteTimedOut(_) => Reason::WriteRefused,
            NodeOwnedByOther { .. } | TaintManagedByOther { .. } | TaintSharedWithOther { .. } => Reason::OwnedByOther,
            WriteConflict(_) | PreconditionKeepsFailing(_) => Reason::Contested,
            Overridden { .. } | LiftOfAlwaysTaint(..) | OverriddenByOrphan(_) => Reason::Conflict,
            DrainBlocked(_) => Reason::Blocked,
            DrainWaiting(_)
            | DrainQueued(_)
            | DrainRequestInFlight(_)
            | DrainNotFinished(_)
            | Throttled(_)
            | RemovalDeferred { .. }
            | WriteInProgress
            | TaintNotWritten(_)
            | AnnotationNotWritten(..) => Reason::RollingOut,
            InSync
            | GroupWithoutNode(_)
            | Exempted(..)
            | OneTimeTaintSkipped(..)
            | AwaitingLift { .. }
            | Orphaned(_) => Reason::Applied,
        }
    }

    /// Returns true if only an edit or a change of the controller's settings can resolve it.
    pub fn is_stalled(&self) -> bool {
        matches!(self, Self::WorkloadClustersDisabled { .. })
            || matches!(self.reason(), Reason::Invalid | Reason::NamespaceNotTrusted | Reason::FeatureDisabled)
    }

    /// Returns true if it normally ends within a request, and so is not worth a status write.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::WriteInProgress | Self::DrainRequestInFlight(_))
    }

    /// Returns the cause to report: the first by [`Reason`], and within a reason a root cause before its consequences.
    pub fn most_severe<'a>(causes: impl IntoIterator<Item = &'a Self>) -> Option<&'a Self> {
        causes.into_iter().min_by_key(|cause| {
            let is_consequence =
                matches!(cause, Self::DrainQueued(_) | Self::RemovalDeferred { .. } | Self::AnnotationNotWritten(..));
            (cause.reason(), cause.is_transient(), is_consequence)
        })
    }
}

impl From<Cause> for Diagnostic {
    fn from(cause: Cause) -> Self {
        Self { cause, taint: None, declaration: None }
    }
}

impl Diagnostic {
    /// A diagnostic for one taint, reported on `declaration` only, or on all if that is `None`.
    pub fn for_taint(cause: Cause, taint: impl Into<Taint>, declaration: Option<&ObjectRef>) -> Self {
        Self { cause, taint: Some(taint.into()), declaration: declaration.cloned() }
    }
}

/// Why a Node differs from its declarations, as a condition's reason and message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The reason of `TaintsApplied`. With `Applied` nothing is wrong, and the message is informational.
    pub reason: Reason,
    /// A message that names the object and says what to do.
    pub message: String,
    /// The taint that it applies to, or `None` for the whole Node.
    pub taint: Option<Taint>,
}

impl Problem {
    #[doc(hidden)]
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), taint: None }
    }

    /// Returns the problem to report: the first in the order of [`Reason`].
    pub fn first<'a>(problems: impl IntoIterator<Item = &'a Self>) -> Option<&'a Self> {
        problems.into_iter().min_by_key(|problem| problem.reason)
    }
}

#[doc(hidden)]
impl From<&Cause> for Problem {
    fn from(cause: &Cause) -> Self {
        Self::new(cause.reason(), cause.to_string())
    }
}
