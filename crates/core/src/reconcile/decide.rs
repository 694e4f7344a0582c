use super::{
    always,
    context::{Decision, ReconcileContext, ReconcilePass},
    node_phase::NodePhase,
    one_time, outdated, ownership,
    provenance::ProvenanceBuilder,
    removals, risk,
    risk::WriteRisk,
    taint_diff::TaintDiff,
};
use crate::{
    drain::{DrainFields, DrainPolicy},
    index::{DesiredState, WorkloadReader},
    model::{Cause, FreezeCause, ManagedNodeFields, NodeView, Profile, Rules, TaintSource},
};

/// Decides the taints and annotations of `node`. The controller, `plan`, `status` and `explain` all call this.
pub fn decide(
    node: &NodeView,
    desired: &DesiredState<'_>,
    context: &ReconcileContext<'_>,
    reader: &dyn WorkloadReader,
    drain_policy: &mut dyn DrainPolicy,
) -> Decision {
    let mut decision = if let Some(cause) = ownership::find_other_owner(node, context.rules) {
        Decision::from_cause(cause)
    } else if !is_managed(node, desired, context.rules) {
        Decision::default()
    } else if let Some(cause) = &desired.ambiguity {
        Decision { update: Some(without_drain_state(node, context.rules)), ..Decision::from_cause(cause.clone()) }
    } else {
        decide_managed_node(node, desired, context, reader, drain_policy)
    };
    decision.update.take_if(|update| *update == *node.managed);
    // While the cluster is frozen no consistent read can succeed, so `risk` stays `Harmless`. The freeze has removed
    // every harmful edit from `update`, except a Machine's own `Immediate` NoExecute taint.
    if let (Some(update), None) = (&decision.update, context.cluster_freeze) {
        let is_harmful = risk::has_harmful_edit(node, update, desired, context.rules)
            || (context.pass == ReconcilePass::Full
                && risk::discards_provenance_or_initialization(node, update, decision.phase, context.rules));
        decision.risk = if is_harmful { WriteRisk::HarmfulIfStale } else { WriteRisk::Harmless };
    }
    decision.diagnostics.extend_from_slice(&desired.conflicts);
    decision
}

fn is_managed(node: &NodeView, desired: &DesiredState<'_>, Rules { conventions, .. }: &Rules) -> bool {
    let has_annotation = node.managed.annotation(conventions.names.managed_taints).is_some();
    if desired.declarations.is_empty() {
        // Cluster API does not clean up a Node whose Machine is deleted.
        return has_annotation && conventions.profile != Profile::ClusterApi;
    }
    has_annotation
        || conventions.has_startup_taint(node)
        || desired.declarations.iter().any(|declaration| declaration.taint_source != TaintSource::Unspecified)
}

fn decide_managed_node(
    node: &NodeView,
    desired: &DesiredState<'_>,
    context: &ReconcileContext<'_>,
    reader: &dyn WorkloadReader,
    drain_policy: &mut dyn DrainPolicy,
) -> Decision {
    let (rules, conventions) = (context.rules, &context.rules.conventions);
    let provenance = ProvenanceBuilder::new(node, desired, context);
    let phase = NodePhase::of(node, provenance.previous(), rules, context.now);

    // The freezes that mean that some of the Node's declarations may be unknown.
    let by_phase =
        if phase <= NodePhase::Joining { desired.freeze_if_new.as_ref() } else { desired.freeze_if_initialized };
    let no_machine = lacks_cluster_api_machine(node, desired, rules).then_some(&FreezeCause::NoClusterApiMachine);
    let incomplete = [context.cluster_freeze, by_phase, no_machine];
    let by_declaration = desired.declarations.iter().filter_map(|declaration| declaration.freeze_cause());
    let freeze = by_declaration.chain(incomplete.into_iter().flatten()).min_by_key(|cause| cause.reason());
    if !rules.gates.machine_taint_propagation {
        return decide_with_gate_off(node, desired, rules, freeze);
    }

    // A frozen new Node is not written, since that would end its initialization. But without a startup taint it
    // accepts Pods, so one frozen declaration must not keep the others' taints off it. `joining` keeps it initializing.
    let can_join_frozen = !conventions.has_startup_taint(node)
        && context.scope_uids.is_some()
        && incomplete.iter().all(Option::is_none)
        && !desired.taints.is_empty();
    let decision = match freeze {
        Some(freeze) if phase == NodePhase::New && !can_join_frozen => {
            Decision::from_cause(Cause::NodeFrozen(node.name.clone(), freeze.clone()))
        }
        _ => diff_taints(TaintDiff::new(node, desired, context, phase, freeze, provenance, reader), drain_policy),
    };
    let window_end = rules.initialization_window_end(node);
    let expires_at = (phase.is_initializing() && context.now < window_end).then_some(window_end);
    Decision { phase: Some(phase), expires_at, ..decision }
}

/// Additions come first, because a taint is not removed while its replacement waits for a drain.
fn diff_taints(mut diff: TaintDiff<'_>, drain_policy: &mut dyn DrainPolicy) -> Decision {
    for &desired in &diff.desired.taints {
        if desired.is_always() {
            always::sync_taint(&mut diff, desired);
        } else {
            one_time::sync_taint(&mut diff, desired);
        }
    }
    let is_full_pass = diff.context.pass == ReconcilePass::Full;
    let drain_fields = is_full_pass.then(|| always::sync_paced_taints(&mut diff, drain_policy));
    if diff.decision.awaits_lookup {
        return diff.decision;
    }
    outdated::sync_managed_taint(&mut diff);
    removals::remove_undeclared_taints(&mut diff);
    if is_full_pass {
        removals::remove_absent_taints(&mut diff);
        removals::lift_taints(&mut diff);
        removals::remove_startup_taint(&mut diff);
    }
    let (is_complete, desired, rules) = (diff.is_complete(), diff.desired, diff.context.rules);
    let mut decision = diff.into_decision(drain_fields.as_ref());
    if let (Some(update), true) = (&mut decision.update, is_complete) {
        outdated::sync_cluster_api_taint(&mut update.taints, desired, rules);
    }
    decision
}

/// Declared taints are not changed, but a Node that has none to wait for still loses its startup taint.
fn decide_with_gate_off(
    node: &NodeView,
    desired: &DesiredState<'_>,
    rules: &Rules,
    freeze: Option<&FreezeCause>,
) -> Decision {
    let mut update = without_drain_state(node, rules);
    if freeze.is_none() && !desired.declarations.is_empty() {
        if desired.taints.is_empty() || rules.conventions.profile == Profile::ClusterApi {
            update.taints.retain(|taint| !rules.conventions.is_startup_taint(taint));
        }
        outdated::sync_cluster_api_taint(&mut update.taints, desired, rules);
    }
    let declares_anything = desired.declarations.iter().any(|declaration| declaration.declares_anything());
    let diagnostics = declares_anything.then(|| Cause::FeatureDisabled.into()).into_iter().collect();
    Decision { update: Some(update), diagnostics, ..Decision::default() }
}

fn without_drain_state(node: &NodeView, rules: &Rules) -> ManagedNodeFields {
    let mut managed = ManagedNodeFields::clone(&node.managed);
    DrainFields::default().apply_to(&mut managed, rules.conventions.names);
    managed
}

/// Returns true for a Node of Cluster API whose Machine does not exist yet, or is being moved or deleted.
fn lacks_cluster_api_machine(node: &NodeView, desired: &DesiredState<'_>, rules: &Rules) -> bool {
    rules.conventions.profile == Profile::BesideClusterApi
        && desired.declarations.iter().all(|declaration| declaration.external_manager.is_none())
        && (node.has_cluster_api_annotation || node.has_cluster_api_startup_taint())
}
