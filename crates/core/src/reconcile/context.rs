//! The input and the output of [`decide`](super::decide()).

use chrono::{DateTime, Utc};

use super::{node_phase::NodePhase, risk::WriteRisk};
use crate::model::{Cause, Diagnostic, FreezeCause, ManagedNodeFields, Orphan, Rules, ScopeUids, Taint};

/// What a decision depends on besides the Node, its declarations and its Pods.
#[derive(Clone, Copy, Debug)]
pub struct ReconcileContext<'a> {
    pub rules: &'a Rules,
    /// Wall-clock time, to compare with the timestamps on the Node.
    pub now: DateTime<Utc>,
    /// Freezes every Node of the cluster.
    pub cluster_freeze: Option<&'a FreezeCause>,
    /// With `None`, `declared-by` is neither read nor written, and no taint is an orphan.
    pub scope_uids: Option<&'a ScopeUids>,
    pub trust: AnnotationTrust<'a>,
    /// While `clusterctl move` runs, a deleted declaration has only moved, so its taints become orphans.
    pub is_move_in_progress: bool,
    pub pass: ReconcilePass,
}

/// Whether an entry of the managed-taints annotation is enough to remove a taint.
#[derive(Clone, Copy, Debug)]
pub enum AnnotationTrust<'a> {
    Trusted,
    /// A kubelet can forge the annotation, so only these taints, which we have seen declared, may be removed.
    OnlyObserved(&'a [Taint]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReconcilePass {
    Full,
    /// Only adds the taints that are safe for a new Node before a consistent read of its declarations.
    Provisional,
}

impl<'a> ReconcileContext<'a> {
    pub fn new(rules: &'a Rules, now: DateTime<Utc>) -> Self {
        let (trust, pass) = (AnnotationTrust::Trusted, ReconcilePass::Full);
        Self { rules, now, cluster_freeze: None, scope_uids: None, trust, is_move_in_progress: false, pass }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    /// The new taints and annotations, or `None` if the Node is not to be written.
    pub update: Option<ManagedNodeFields>,
    pub risk: WriteRisk,
    /// `None` if the Node is not reconciled: it is not ours, it is ambiguous, or the feature gate is off.
    pub phase: Option<NodePhase>,
    /// Nothing can be decided until a pending [`WorkloadReader`](crate::index::WorkloadReader) lookup completes.
    pub awaits_lookup: bool,
    /// How the Node still differs from its declarations once `update` is written.
    pub diagnostics: Vec<Diagnostic>,
    pub orphans: Vec<Orphan>,
    /// When the oldest one-time taint will have been on the Node for longer than the initialization window.
    pub overdue_at: Option<DateTime<Utc>>,
    /// When the decision changes even if no object does.
    pub expires_at: Option<DateTime<Utc>>,
}

impl Decision {
    pub(super) fn from_cause(cause: Cause) -> Self {
        Self { diagnostics: vec![cause.into()], ..Self::default() }
    }

    pub fn is_initializing(&self) -> bool {
        self.phase.is_some_and(NodePhase::is_initializing)
    }
}
