//! The interface between a Node's decision and the drain.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use taintsync_api::Effect;

use super::annotation::DrainFields;
use crate::{
    index::{DesiredState, LookupResult, PacedTaint, WorkloadReader},
    model::{Cause, Diagnostic, Names, NodeView, PodRole, PodView, Rules, Taint},
};

#[derive(Clone, Copy, Debug)]
pub struct DrainRequest<'a> {
    pub node: &'a NodeView,
    pub desired: &'a DesiredState<'a>,
    pub rules: &'a Rules,
    pub now: DateTime<Utc>,
    /// The paced `Always` taints that the Node does not have with their value.
    pub missing: &'a [&'a PacedTaint<'a>],
    pub is_initializing: bool,
    /// A frozen Node gets no paced taint and loses no Pod.
    pub freeze: Option<&'a Cause>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DrainDecision {
    /// The missing taints that this write may set.
    pub ready_taints: Vec<Taint>,
    pub fields: DrainFields,
    pub diagnostics: Vec<Diagnostic>,
    /// Whether to write nothing yet, because a pending lookup may save a write.
    pub awaits_lookup: bool,
}

/// Decides when paced taints may be set.
pub trait DrainPolicy {
    /// A second call gives the same decision, whether or not the first was written.
    fn decide_drain(&mut self, request: &DrainRequest<'_>, reader: &dyn WorkloadReader) -> DrainDecision;
}

/// Sets every taint at once, unless the Node is frozen. That is the state in which a rollout ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoDrain;

impl DrainPolicy for NoDrain {
    fn decide_drain(&mut self, request: &DrainRequest<'_>, _: &dyn WorkloadReader) -> DrainDecision {
        let mut decision = DrainDecision::default();
        for paced in request.missing {
            match request.freeze {
                Some(cause) => decision.diagnostics.extend(request.desired.diagnose(paced.desired, cause)),
                None => decision.ready_taints.push(paced.desired.taint.into()),
            }
        }
        if request.freeze.is_some() && request.has_pending_taint() {
            decision.fields.pending.insert(Effect::PreferNoSchedule);
        }
        decision
    }
}

impl DrainRequest<'_> {
    pub(super) fn names(&self) -> &'static Names {
        self.rules.conventions.names()
    }

    pub(super) fn has_pending_taint(&self) -> bool {
        self.node.managed.has_taint_key(self.names().pending)
    }
}

/// Returns true if `taint` would delete a Pod on `node`. False always rests on a fresh list.
pub fn needs_drain(
    node: &NodeView,
    taint: &Taint,
    is_initializing: bool,
    reader: &dyn WorkloadReader,
) -> LookupResult<bool> {
    // No Pod depends on the DaemonSet Pods of a new Node, or of one that is not Ready.
    let ignores_daemons = is_initializing || !node.is_ready();
    let is_affected = |pod: &Arc<PodView>| {
        pod.is_active() && pod.is_deleted_by(taint) && !(ignores_daemons && pod.role == PodRole::Daemon)
    };
    Ok(reader.cached_pods_on(&node.name).is_some_and(|pods| pods.iter().any(is_affected))
        || reader.list_pods_on(&node.name, None)?.iter().any(is_affected))
}
