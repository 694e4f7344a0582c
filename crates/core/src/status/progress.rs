use taintsync_api::{
    Kind, Propagation,
    v1beta2::{DeclaredTaint, Reason},
};

use crate::{
    index::ClusterIndex,
    model::{Cause, Declaration, Diagnostic, MissingNode, Name, NodeTarget, Rules},
};

/// How many blocked Nodes a message describes.
const MAX_BLOCKED_MESSAGES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclarationStatus {
    /// What `TaintsApplied` reports.
    pub cause: Cause,
    pub node_count: usize,
    pub up_to_date_count: usize,
    /// For a Machine, its Node.
    pub node: Option<Name>,
    /// For a Machine, every taint that is declared for its Node.
    pub taints: Vec<DeclaredTaint>,
}

/// Computes the status of `declaration`. `cluster_cause` applies to all of the cluster's declarations.
pub fn compute_status<'a, D: IntoIterator<Item = &'a Diagnostic>>(
    index: &ClusterIndex,
    declaration: &Declaration,
    rules: &Rules,
    cluster_cause: Option<&Cause>,
    get_node_diagnostics: impl Fn(&Name) -> D,
) -> DeclarationStatus {
    let id = &declaration.id;
    let is_machine = id.kind == Kind::Machine;
    // A Machine's condition includes every diagnostic of its Node, except a `Conflict` between other declarations.
    let is_included = |Diagnostic { cause, declaration, .. }: &&Diagnostic| {
        declaration.as_ref().is_none_or(|other| other == id || (is_machine && cause.reason() != Reason::Conflict))
    };
    let frozen = declaration.freeze_cause().cloned().map(Cause::Frozen);
    let is_gate_off = declaration.declares_anything() && !rules.gates.machine_taint_propagation;
    let own_causes = [cluster_cause, frozen.as_ref(), is_gate_off.then_some(&Cause::FeatureDisabled)];
    let own_cause = Cause::most_severe(own_causes.into_iter().flatten());
    let missing_node = find_missing_node(index, declaration).map(if is_machine {
        Cause::MachineWithoutNode
    } else {
        Cause::GroupWithoutNode
    });

    let (mut node_count, mut up_to_date_count) = (0, 0);
    let mut causes: Vec<_> = own_cause.into_iter().chain(&missing_node).collect();
    for name in index.selected_nodes(id) {
        let diagnostics = get_node_diagnostics(name).into_iter().filter(is_included);
        let node_cause = Cause::most_severe(diagnostics.map(|diagnostic| &diagnostic.cause));
        let is_up_to_date = match own_cause {
            None => node_cause.is_none_or(|cause| cause.reason() == Reason::Applied),
            Some(cause) => cause.reason() == Reason::Paused && has_always_taints(index, name, declaration),
        };
        node_count += 1;
        up_to_date_count += usize::from(is_up_to_date);
        causes.extend(node_cause);
    }
    // It is not `Applied` while a Node that it no longer selects may still have its taints.
    for name in index.former_nodes(id) {
        let diagnostics = get_node_diagnostics(name).into_iter().filter(|each| each.declaration.is_none());
        causes.extend(Cause::most_severe(diagnostics.map(|diagnostic| &diagnostic.cause)));
    }
    let cause = match Cause::most_severe(causes.iter().copied()) {
        Some(Cause::DrainBlocked(_)) => merge_blocked_causes(causes),
        cause => cause.cloned().unwrap_or(Cause::InSync),
    };

    let node = index.selected_nodes(id).next().filter(|_| is_machine).and_then(|name| index.node(name));
    let desired = node.map(|node| index.compute_desired_state(node)).filter(|desired| desired.ambiguity.is_none());
    let taints = desired.iter().flat_map(|desired| &desired.taints).map(|desired| DeclaredTaint {
        key: desired.taint.key.clone(),
        value: desired.taint.value.clone(),
        effect: desired.taint.effect,
        propagation: desired.taint.propagation,
        from: desired.source.id.to_string(),
    });
    let node = desired.as_ref().and(node).map(|node| node.name.clone());
    DeclarationStatus { cause, node_count, up_to_date_count, node, taints: taints.collect() }
}

fn has_always_taints(index: &ClusterIndex, node: &str, declaration: &Declaration) -> bool {
    let mut always = declaration.taints.iter().filter(|taint| taint.propagation == Propagation::Always);
    index.node(node).is_some_and(|node| always.all(|taint| node.managed.has_declared_taint(taint)))
}

/// Each blocked Node needs its own remedy, so the message describes several.
fn merge_blocked_causes(mut causes: Vec<&Cause>) -> Cause {
    causes.retain(|cause| cause.reason() == Reason::Blocked);
    causes.dedup();
    let mut messages: Vec<_> = causes.iter().take(MAX_BLOCKED_MESSAGES).map(ToString::to_string).collect();
    let omitted_count = causes.len() - messages.len();
    messages.extend((omitted_count > 0).then(|| format!("Blocked too: {omitted_count} more")));
    Cause::DrainBlocked(messages.join(". "))
}

fn find_missing_node(index: &ClusterIndex, declaration: &Declaration) -> Option<MissingNode> {
    let has_nodes = index.selected_nodes(&declaration.id).next().is_some();
    let find_similar = |expected: &String| {
        let (node, actual) = index.provider_ids.find_similar_node(expected)?.clone();
        Some(MissingNode::SimilarProviderId { expected: expected.clone(), node, actual })
    };
    let NodeTarget::Node { name, provider_id } = &declaration.target else {
        let similar = index.provider_ids.find_unmatched(&declaration.id).find_map(find_similar);
        return similar.or((!has_nodes).then_some(MissingNode::NoneSelected));
    };
    let has_known_fields = declaration.id.origin.custom_kind().is_none();
    let to_hint = |hint| if has_known_fields { hint } else { "" };
    Some(match (name, provider_id) {
        _ if has_nodes => return None,
        (Some(name), _) => match index.node(name) {
            Some(node) => MissingNode::OtherProviderId {
                expected: provider_id.clone().unwrap_or_default(),
                node: node.name.clone(),
                actual: node.provider_id.clone().unwrap_or_default(),
            },
            None => MissingNode::Name {
                name: name.clone(),
                hint: to_hint("; check spec.nodeName, or wait for it to register"),
            },
        },
        (None, Some(id)) => find_similar(id).unwrap_or_else(|| MissingNode::ProviderId(id.clone())),
        (None, None) => MissingNode::NoTarget { hint: to_hint("; set spec.providerID or spec.nodeName") },
    })
}
