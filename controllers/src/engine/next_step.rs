//! Turns core's [`Decision`] for a Node into the reconciler's next step.

use taintsync_core::{
    model::{Cause, Diagnostic, ManagedNodeFields, NodeView},
    reconcile::{AnnotationTrust, Decision, NodePhase, ReconcileContext, ReconcilePass, WriteRisk},
};

use super::{
    admission_policy::PolicyState, cache::ClusterCache, context::Context, node_state::NodeState,
    read_barrier::ReadBarrier, work_queue::Priority, workloads::Workloads,
};

pub(super) enum NextStep {
    /// The Node needs no write.
    Done,
    /// `Workloads` enqueues the Node when its lookup completes.
    AwaitLookup,
    AwaitConsistentRead,
    AwaitUids,
    Write(ManagedNodeFields, WriteRisk),
}

pub(super) struct ReconcileInputs<'a> {
    pub(super) cache: &'a ClusterCache,
    pub(super) context: ReconcileContext<'a>,
    pub(super) policy: PolicyState,
    pub(super) read_barrier: &'a mut ReadBarrier,
    pub(super) workloads: &'a mut Workloads,
}

impl ReconcileInputs<'_> {
    /// Calls `taintsync_core::reconcile::decide`, by way of `Workloads`, which supplies the Pods and the drain scheduler.
    pub(super) fn decide(
        &mut self,
        node: &NodeView,
        state: &mut NodeState,
        pass: ReconcilePass,
        cx: &Context,
    ) -> Decision {
        let (index, rules) = (&self.cache.index, self.context.rules);
        if self.cache.is_workload_cluster() && self.context.scope_uids.is_some() {
            state.record_observed_taints(node, &index.compute_desired_state(node), rules);
        }
        let trust = match self.policy {
            PolicyState::AlwaysPresent => AnnotationTrust::Trusted,
            PolicyState::Unchecked | PolicyState::WasMissing => AnnotationTrust::OnlyObserved(&state.observed_taints),
        };
        self.workloads.decide(index, node, &ReconcileContext { trust, pass, ..self.context }, cx)
    }

    /// Returns true if a harmful write or an eviction on `node` must wait for a consistent read.
    pub(super) fn needs_consistent_read(&self, node: &NodeView) -> bool {
        self.read_barrier.is_stale(&node.name) && self.context.cluster_freeze.is_none()
    }

    /// Takes the update out of `decision`.
    pub(super) fn choose_next_step(
        &mut self,
        node: &NodeView,
        state: &mut NodeState,
        decision: &mut Decision,
        cx: &Context,
    ) -> NextStep {
        let can_read = self.cache.declarations.watch_failure().is_none() && !self.read_barrier.is_failing();
        let has_stale_uids = self.read_barrier.uids.is_stale();
        // With stale UIDs in `declared-by`, a later deletion of the declaration would leave its taints as orphans.
        let declared_by = self.context.rules.conventions.names().declared_by;
        let records_stale_uids = |update: &ManagedNodeFields| {
            has_stale_uids && can_read && update.annotation(declared_by) != node.managed.annotation(declared_by)
        };
        // With stale UIDs, a taint that should be removed also looks like an orphan.
        let has_unverified_orphans = has_stale_uids && !decision.orphans.is_empty();
        if has_unverified_orphans && !can_read {
            decision.diagnostics.extend(self.context.cluster_freeze.cloned().map(Cause::Frozen).map(Diagnostic::from));
        }

        match decision.update.take() {
            Some(_) if decision.risk == WriteRisk::HarmfulIfStale && self.needs_consistent_read(node) => {
                // A joining Node gets its harmless taints first. The read would compete with that write.
                let is_joining = decision.phase == Some(NodePhase::New) && state.priority != Priority::Bulk;
                let provisional = if is_joining { self.decide_provisionally(node, state, cx) } else { None };
                match provisional.filter(|update| !records_stale_uids(update)) {
                    Some(update) => NextStep::Write(update, WriteRisk::Harmless),
                    None => NextStep::AwaitConsistentRead,
                }
            }
            Some(update) if records_stale_uids(&update) => NextStep::AwaitUids,
            Some(update) => NextStep::Write(update, decision.risk),
            None if decision.awaits_lookup => NextStep::AwaitLookup,
            None if has_unverified_orphans && can_read => NextStep::AwaitUids,
            None => NextStep::Done,
        }
    }

    fn decide_provisionally(
        &mut self,
        node: &NodeView,
        state: &mut NodeState,
        cx: &Context,
    ) -> Option<ManagedNodeFields> {
        // Only `declared-by` can record that the Node is still initializing after this write.
        self.context.scope_uids?;
        let Decision { update, risk, .. } = self.decide(node, state, ReconcilePass::Provisional, cx);
        update.filter(|update| risk == WriteRisk::Harmless && update.taints != node.managed.taints)
    }
}
