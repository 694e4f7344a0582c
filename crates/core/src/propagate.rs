//! Reconciles one Node with one list of taints, for an embedder's own reconciler.

use chrono::{DateTime, Utc};
use k8s_openapi::api::core::v1::Node;
use taintsync_api::{MachineTaint, v1beta2::Reason, validation};

use crate::{
    drain::NoDrain,
    index::{DesiredState, NoWorkloadReader},
    model::{Cause, Declaration, Edit, NodeView, Problem, Profile, Rules, TaintId},
    reconcile::{Decision, ReconcileContext, decide},
};

/// Why a Node could not be reconciled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PropagateError {
    /// The list fails validation.
    #[error("invalid taints: {}", validation::summary(.0))]
    Invalid(Vec<validation::FieldError>),
    /// The Node has a taint that Kubernetes itself would reject.
    #[error("cannot read the Node: {0}")]
    Node(#[from] serde_json::Error),
}

/// The result of reconciling a Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Synced {
    /// Whether the Node has changed. That includes its annotations, so it can be true while `edits` is empty.
    pub is_changed: bool,
    /// How the Node's taints changed.
    pub edits: Vec<Edit>,
    /// Why the Node still differs from the list, such as another owner or a disabled feature gate.
    pub problems: Vec<Problem>,
}

impl Synced {
    #[doc(hidden)]
    pub fn from_decision(node: &NodeView, decision: Decision) -> Self {
        let edits = decision.update.map(|update| Edit::between(&node.managed.taints, &update.taints));
        let problems =
            decision.diagnostics.into_iter().map(|each| Problem { taint: each.taint, ..(&each.cause).into() });
        Self { is_changed: edits.is_some(), edits: edits.unwrap_or_default(), problems: problems.collect() }
    }

    /// Whether the Node is as declared now.
    pub fn is_applied(&self) -> bool {
        self.problems.iter().all(|problem| problem.reason == Reason::Applied)
    }
}

/// Syncs a Node's taints and annotations with a Machine's list, in memory. Write the Node back, with its
/// resourceVersion, if the result [`is_changed`](Synced::is_changed). An empty list also releases the Node.
///
/// The Node is not drained: a NoExecute taint is set at once, and Kubernetes then deletes Pods regardless of PDBs.
pub fn propagate(
    node: &mut Node,
    taints: &[MachineTaint],
    rules: &Rules,
    now: DateTime<Utc>,
) -> Result<Synced, PropagateError> {
    let view = NodeView::try_from(&*node)?;
    let decision = decide_for_machine(&view, taints, rules, now)?;
    if let Some(update) = &decision.update {
        update.apply_to(node)?;
    }
    Ok(Synced::from_decision(&view, decision))
}

/// Decides for a Node whose only declaration is one Machine with `taints`.
#[doc(hidden)]
pub fn decide_for_machine(
    node: &NodeView,
    taints: &[MachineTaint],
    rules: &Rules,
    now: DateTime<Utc>,
) -> Result<Decision, PropagateError> {
    let names = rules.conventions.names;
    let mut errors = if taints.is_empty() { Vec::new() } else { validation::taints(taints, "taints", true) };
    if errors.is_empty() {
        errors = names.validate_keys("taints", taints.iter().map(|taint| &taint.key));
    }
    if !errors.is_empty() {
        return Err(PropagateError::Invalid(errors));
    }
    // A managed outdated-revision taint would be removed as undeclared, but `is_outdated: None` leaves it unchanged.
    let stays_outdated = !taints.is_empty()
        && node.managed.taint(TaintId::OUTDATED_REVISION).is_some()
        && node.managed.taint_ids_in(names.managed_taints).any(|id| id.key == TaintId::OUTDATED_REVISION.key);
    let machine = Declaration::machine(&node.name, taints.to_vec());
    let is_outdated = rules.is_outdated.or(stays_outdated.then_some(true));
    let desired = DesiredState { is_outdated, ..DesiredState::from_declarations([&machine]) };
    let decision = decide(node, &desired, &ReconcileContext::new(rules, now), &NoWorkloadReader, &mut NoDrain);
    Ok(if taints.is_empty() { release_ownership(node, decision, rules) } else { decision })
}

/// Decides for a Node whose Machine is deleted. Unlike an empty list, this does not initialize the Node.
#[doc(hidden)]
pub fn decide_release(node: &NodeView, rules: &Rules, now: DateTime<Utc>) -> Decision {
    if node.managed.annotation(rules.conventions.names.managed_taints).is_none() {
        return Decision::default();
    }
    // Cluster API does not write a Node without a Machine, so that profile needs an empty one.
    let machine =
        (rules.conventions.profile == Profile::ClusterApi).then(|| Declaration::machine(&node.name, Vec::new()));
    let desired = DesiredState::from_declarations(&machine);
    let decision = decide(node, &desired, &ReconcileContext::new(rules, now), &NoWorkloadReader, &mut NoDrain);
    release_ownership(node, decision, rules)
}

/// Removes our owner annotation if no managed taint is left.
fn release_ownership(node: &NodeView, mut decision: Decision, rules: &Rules) -> Decision {
    let names = rules.conventions.names;
    let mut update = decision.update.take().unwrap_or_else(|| (*node.managed).clone());
    let is_owner = rules.owner.is_some() && update.annotation(names.owner) == rules.owner.as_deref();
    let has_managed_taints = update.taint_ids_in(names.managed_taints).next().is_some();
    if !rules.gates.machine_taint_propagation {
        decision.diagnostics.extend((is_owner || has_managed_taints).then(|| Cause::FeatureDisabled.into()));
    } else if is_owner && !has_managed_taints {
        update.set_annotation(names.owner, None);
    }
    decision.update = (update != *node.managed).then_some(update);
    decision
}
