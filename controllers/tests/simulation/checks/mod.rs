//! The invariants.
//!
//! No controller can know of an edit made while its write is in flight. So a write is valid if it was valid at some
//! revision between the last one that the engine had fully observed and the one at which it is applied. That must be
//! the same revision for all kinds: a write that is valid only for a mix of revisions is a violation.

pub(crate) mod convergence;
mod drains;
pub(crate) mod evictions;
pub(crate) mod progress;
pub(crate) mod requests;
pub(crate) mod status;
mod taints;

use std::fmt;

use taintsync_api::Effect;

use crate::{
    model::{
        Time,
        node::Node,
        store::Revision,
        taint::{DRIVER, ONCE, STARTUP, TaintEdit},
    },
    oracle,
    simulation::Simulation,
};

/// The counters that the default seeds must increment many times.
pub(crate) const REQUIRED_EVENTS: [&str; 18] = [
    "event: a patch's precondition fails",
    "event: a taint is removed",
    "event: a one-time taint is set",
    "event: the startup taint is removed",
    "event: a taint is lifted",
    "event: a write keeps an orphan",
    "event: a drain starts",
    "event: a drain ends with its taint",
    "event: a Node is released with an open disruption",
    "event: a Node is cordoned for a drain",
    "event: a Pod is evicted",
    "event: a Pod is evicted within its PDB",
    "event: a PDB refuses an eviction",
    "event: an unready Pod is evicted",
    "event: a Pod is evicted during a Deployment update",
    "event: the leader changes during a disruption",
    "event: a rollout stays Blocked",
    "event: a generation is reported as Applied",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Invariant {
    ForeignTaintIsKept,
    DeclaredTaintIsKept,
    FrozenNodeKeepsItsTaints,
    OrphanIsKept,
    ManagedTaintStaysListed,
    DisruptiveTaintIsDeclared,
    StartupTaintIsRemovedLast,
    OneTimeTaintIsSetOnce,
    LiftConditionIsMet,
    TaintDeletesNoPod,
    TaintWaitsForPodDeletion,
    TaintWaitsForReplacement,
    ForeignCordonIsKept,
    DrainsAreLimited,
    ExcessDrainEnds,
    EvictionIsRequired,
    EvictionIsPartOfDrain,
    EvictedPodHasController,
    UnreadyPodIsAwaited,
    EvictedPodFitsElsewhere,
    AtMostOneOpenDisruption,
    LastAvailablePodIsKept,
    RolloutProgresses,
    BlockedCauseExists,
    AppliedIsNotEarly,
    OnlyLeaderSendsRequests,
    ClusterConverges,
    RequestsAreBounded,
    NothingPanics,
}

pub(crate) struct Violation {
    pub(crate) invariant: Invariant,
    pub(crate) detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.invariant, self.detail)
    }
}

/// The revisions that the engine had observed when it sent a request.
#[derive(Clone, Copy)]
pub(crate) struct ObservedRevisions {
    pub(crate) term: u64,
    /// Changes with the term and with each relist of the Nodes, which may be older than our own writes.
    pub(crate) node_list_id: u64,
    pub(crate) sent_at: Revision,
    pub(crate) sent_time: Time,
    pub(crate) kinds: [Revision; 4],
    pub(crate) nodes: Revision,
    /// The last patch of the request's Node that the server has acknowledged since the Nodes were listed, or 0.
    pub(crate) own_node_write: Revision,
    /// The last list or watch event that has covered the Pods on the request's Node, or 0.
    pub(crate) node_pods: Revision,
    // Each of these is `sent_at` if the engine has no such watch, so that nothing older justifies a request.
    pub(crate) pods: Revision,
    pub(crate) driver_pods: Revision,
    pub(crate) controllers: Revision,
}

impl ObservedRevisions {
    fn min_declaration_revision(self) -> Revision {
        self.kinds.into_iter().min().unwrap()
    }

    pub(crate) fn min_revision(self) -> Revision {
        self.min_declaration_revision().min(self.nodes)
    }
}

fn ensure(condition: bool, invariant: Invariant, detail: impl FnOnce() -> String) -> Result<(), Violation> {
    condition.ok_or_else(|| Violation { invariant, detail: detail() })
}

/// Checks a Node patch just before it is applied.
pub(crate) fn check_node_write(
    simulation: &mut Simulation,
    before: &Node,
    after: &Node,
    edits: &[TaintEdit],
    observed: ObservedRevisions,
) {
    simulation.record_check(taints::Write::new(&simulation.store, before, after, observed).check(edits));
    drains::check_write(simulation, before, after, edits, observed);
    count_events(simulation, before, after, edits);
}

fn count_events(simulation: &mut Simulation, before: &Node, after: &Node, edits: &[TaintEdit]) {
    let has_disruption = simulation.store.current().disruptions.iter().any(|each| each.eviction.node_uid == after.uid);
    let sets_no_execute =
        edits.iter().filter_map(TaintEdit::written_taint).any(|taint| taint.id.effect == Effect::NoExecute);
    match (before.is_draining(), after.is_draining()) {
        (false, true) => simulation.increment_counter("event: a drain starts"),
        (true, false) if sets_no_execute => simulation.increment_counter("event: a drain ends with its taint"),
        (true, false) if has_disruption => {
            simulation.increment_counter("event: a Node is released with an open disruption");
        }
        _ => {}
    }
    if before.cordon.is_none() && after.cordon.is_some() {
        simulation.increment_counter("event: a Node is cordoned for a drain");
    }
    for edit in edits {
        match (edit, edit.taint().id) {
            (TaintEdit::Remove(_), STARTUP) => simulation.increment_counter("event: the startup taint is removed"),
            (TaintEdit::Remove(_), DRIVER) => simulation.increment_counter("event: a taint is lifted"),
            (TaintEdit::Remove(_), taint_id) if before.is_managed_taint(taint_id) => {
                simulation.increment_counter("event: a taint is removed");
            }
            (TaintEdit::Add(_), ONCE | DRIVER) => simulation.increment_counter("event: a one-time taint is set"),
            _ => {}
        }
    }
    if after.taints.iter().any(|taint| oracle::is_orphan(simulation.store.current(), after, taint.id)) {
        simulation.increment_counter("event: a write keeps an orphan");
    }
}
