//! Which declarations select which Nodes.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use taintsync_api::{Effect, Kind};

use super::{
    declaration_index::DeclarationIndex,
    desired_state::{DesiredState, DrainPeers},
    provider_id_index::ProviderIdIndex,
    rollout_index::RolloutIndex,
};
use crate::{
    model::{Cause, Conventions, Declaration, FreezeCause, Name, NodeTarget, NodeView, ObjectRef, Provenance, TaintId},
    support::MultiMap,
};

/// What an update of the index may have affected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affected {
    /// Nodes whose desired state may differ.
    pub nodes: BTreeSet<Name>,
    /// Declarations whose status may differ.
    pub declarations: BTreeSet<ObjectRef>,
}

/// One cluster's Nodes and declarations.
///
/// A *former* declaration of a Node is one that its `declared-by` annotation names but that no longer selects it. The
/// Node may still have its taints. It may have been deleted, so it is identified by its `Kind/name`.
#[derive(Clone, Debug, Default)]
pub struct ClusterIndex {
    conventions: Conventions,
    nodes: HashMap<Name, Arc<NodeView>>,
    declarations: DeclarationIndex,
    pub(crate) provider_ids: ProviderIdIndex,
    rollouts: RolloutIndex,
    nodes_awaiting_provider_id: BTreeSet<Name>,
    declarations_by_node: HashMap<Name, Vec<ObjectRef>>,
    nodes_by_declaration: MultiMap<ObjectRef, Name>,
    former_declarations_by_node: HashMap<Name, Vec<String>>,
    nodes_by_former_declaration: MultiMap<String, Name>,
}

impl ClusterIndex {
    pub fn new(conventions: &Conventions) -> Self {
        Self { conventions: *conventions, ..Self::default() }
    }

    pub fn node(&self, name: &str) -> Option<&NodeView> {
        self.nodes.get(name).map(|node| &**node)
    }

    /// All Nodes, in arbitrary order.
    pub fn nodes(&self) -> impl Iterator<Item = &NodeView> {
        self.nodes.values().map(|node| &**node)
    }

    pub fn declarations(&self) -> &DeclarationIndex {
        &self.declarations
    }

    /// Returns false for a Node that is not Ready, is cordoned or draining, or is being deleted.
    pub(crate) fn accepts_pods(&self, node: &NodeView) -> bool {
        let is_draining = node.managed.has_taint(self.conventions.names.pending, Effect::NoSchedule);
        node.is_ready() && !node.is_deleted && !node.managed.is_cordoned && !is_draining
    }

    /// The Nodes that the declaration `id` selects, sorted by name.
    pub fn selected_nodes(&self, id: &ObjectRef) -> impl DoubleEndedIterator<Item = &Name> + use<'_> {
        self.nodes_by_declaration.get(id)
    }

    /// The Nodes for which `id` is a former declaration.
    pub fn former_nodes(&self, id: &ObjectRef) -> impl DoubleEndedIterator<Item = &Name> + use<'_> {
        self.nodes_by_former_declaration.get(&id.to_string())
    }

    pub fn selecting_declarations(&self, node: &str) -> &[ObjectRef] {
        self.declarations_by_node.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn former_declarations(&self, node: &str) -> &[String] {
        self.former_declarations_by_node.get(node).map_or(&[], Vec::as_slice)
    }

    /// Returns true if `group`, or one of its Machines, names a Node that is not in the index.
    pub fn has_missing_node(&self, group: &Declaration) -> bool {
        let has_missing_node = |child: &Declaration| match child.id.kind {
            Kind::Machine => self.selected_nodes(&child.id).next().is_none(),
            _ => self.has_missing_node(child),
        };
        self.provider_ids.find_unmatched(&group.id).next().is_some()
            || self.declarations.children(group).any(has_missing_node)
    }

    pub fn compute_desired_state(&self, node: &NodeView) -> DesiredState<'_> {
        let declarations = &self.declarations;
        let selecting: Vec<_> =
            self.selecting_declarations(&node.name).iter().filter_map(|id| declarations.get(id)).collect();
        let machine = selecting.iter().find(|each| each.id.kind == Kind::Machine);
        let former = self.former_declarations(&node.name).iter();
        let awaits_machine = machine.is_none() && node.awaits_provider_id();
        let possible_owner = awaits_machine.then(|| self.provider_ids.find_possible_owner(node)).flatten();
        DesiredState {
            former_declarations: former.filter_map(|name| declarations.find_by_name(name)).collect(),
            is_outdated: machine.map_or(Some(false), |machine| declarations.is_outdated(machine)),
            ambiguity: self.find_ambiguity(node, &selecting),
            freeze_if_initialized: declarations.find_unknown_target(),
            freeze_if_new: possible_owner.cloned().map(FreezeCause::NoProviderId),
            ..DesiredState::merge(
                selecting,
                |declaration| match declaration.target {
                    // A template that is copied into the Machines reaches the Node through its Machine.
                    NodeTarget::Members(_) if declaration.copied_taint_ids().is_some() => Vec::new(),
                    _ => declarations.resolve_taints(declaration),
                },
                |declaration, taint_id| self.find_drain_peers(declaration, taint_id),
            )
        }
    }

    /// A MachineDeployment and its MachineSets form one drain group.
    fn find_drain_peers<'a>(&'a self, declaration: &'a Declaration, taint_id: TaintId<'_>) -> Option<DrainPeers<'a>> {
        let group = declaration.drain_group(taint_id)?;
        let Some(deployment) = self.declarations.find_deployment(declaration) else {
            let peers = self.rollouts.find_most_cautious(&group, taint_id).filter_map(|id| self.declarations.get(id));
            return Some(DrainPeers { declarations: peers.collect(), group });
        };
        let sets = self.declarations.of_kind(Kind::MachineSet).filter(|set| deployment.has_member(set));
        let declarations = sets.chain([deployment]).filter(|each| each.declares(taint_id)).collect();
        Some(DrainPeers { group: deployment.drain_group(taint_id)?, declarations })
    }

    fn find_ambiguity(&self, node: &NodeView, selecting: &[&Declaration]) -> Option<Cause> {
        let are_duplicates = |pair: &&[&Declaration; 2]| {
            pair.iter().all(|each| each.id.kind == Kind::Machine && each.target.matches(node))
                && pair[0].id.origin == pair[1].id.origin
        };
        if let Some(pair) = selecting.array_windows().find(are_duplicates) {
            return Some(Cause::DuplicateMachine {
                node: node.name.clone(),
                machines: pair.map(|each| each.id.clone()),
            });
        }
        let selects_by_provider_id = |each: &&Declaration| {
            matches!(each.target, NodeTarget::Node { name: None, .. } | NodeTarget::ProviderIds(_))
        };
        let provider_id = node.provider_id.as_ref().filter(|_| selecting.iter().any(selects_by_provider_id))?;
        let mut nodes = self.provider_ids.find_nodes(provider_id).cloned();
        Some(Cause::DuplicateProviderId { nodes: [nodes.next()?, nodes.next()?], provider_id: provider_id.clone() })
    }

    /// Adds or replaces a Node.
    pub fn insert_node(&mut self, node: NodeView) -> Affected {
        let (mut affected, name) = (Affected::default(), node.name.clone());
        let old = self.nodes.remove(&name);
        let declared_by = self.conventions.names.declared_by;
        let has_new_identity = old.as_ref().is_none_or(|old| !old.has_same_identity(&node));
        let has_new_labels = old.as_ref().is_none_or(|old| old.labels != node.labels);
        let has_new_provenance =
            old.as_ref().is_none_or(|old| old.managed.annotation(declared_by) != node.managed.annotation(declared_by));
        if has_new_labels {
            // Even if no known declaration is affected, one that the watch has not delivered may select the Node.
            affected.nodes.insert(name.clone());
        }
        if has_new_identity {
            self.replace_node_identity(old.as_deref(), Some(&node), &mut affected);
        }
        if node.awaits_provider_id() {
            self.nodes_awaiting_provider_id.insert(name.clone());
        } else {
            self.nodes_awaiting_provider_id.remove(&name);
        }
        self.nodes.insert(name.clone(), node.into());
        if has_new_identity || has_new_labels || has_new_provenance {
            self.update_selection(&name, &mut affected);
        }
        affected
    }

    pub fn remove_node(&mut self, name: &Name) -> Affected {
        let mut affected = Affected::default();
        if let Some(old) = self.nodes.remove(name) {
            self.nodes_awaiting_provider_id.remove(name);
            self.replace_node_identity(Some(&old), None, &mut affected);
            self.update_selection(name, &mut affected);
        }
        affected
    }

    fn replace_node_identity(&mut self, old: Option<&NodeView>, new: Option<&NodeView>, affected: &mut Affected) {
        self.update_provider_ids(affected, |provider_ids| {
            old.inspect(|old| provider_ids.remove_node(old));
            new.inspect(|new| provider_ids.insert_node(new));
        });
        for node in old.into_iter().chain(new) {
            affected.nodes.insert(node.name.clone());
            // Nodes that share its providerID become, or stop being, ambiguous.
            affected.nodes.extend(node.provider_id.iter().flat_map(|id| self.provider_ids.find_nodes(id)).cloned());
            affected.declarations.extend(self.provider_ids.find_declarations(node).cloned());
        }
    }

    /// A Node without a providerID is frozen while any declared providerID is unmatched, since it may get that one.
    fn update_provider_ids(&mut self, affected: &mut Affected, update: impl FnOnce(&mut ProviderIdIndex)) {
        let had_unmatched = self.provider_ids.has_unmatched();
        update(&mut self.provider_ids);
        if had_unmatched != self.provider_ids.has_unmatched() {
            affected.nodes.extend(self.nodes_awaiting_provider_id.iter().cloned());
        }
    }

    /// Adds or replaces a declaration.
    pub fn insert_declaration(&mut self, declaration: Arc<Declaration>) -> Affected {
        self.replace_declaration(&declaration.id.clone(), Some(declaration).as_ref())
    }

    pub fn remove_declaration(&mut self, id: &ObjectRef) -> Affected {
        self.replace_declaration(id, None)
    }

    fn replace_declaration(&mut self, id: &ObjectRef, replacement: Option<&Arc<Declaration>>) -> Affected {
        let mut affected = Affected::default();
        let replaced = self.declarations.get_shared(id);
        if replaced.as_ref() == replacement {
            return affected;
        }
        let (old, new) = (replaced.as_deref(), replacement.map(Arc::as_ref));
        let versions = || old.into_iter().chain(new);
        let previous_nodes: BTreeSet<_> = self.selected_nodes(id).chain(self.former_nodes(id)).cloned().collect();
        affected.declarations.insert(id.clone());
        if old.zip(new).is_none_or(|(old, new)| !old.differs_only_in_nodes(new)) {
            affected.nodes.clone_from(&previous_nodes);
        }
        if versions().any(|declaration| declaration.target == NodeTarget::Unknown) {
            affected.nodes.extend(self.nodes.keys().cloned());
        }
        // A rollout applies to the Nodes of the whole drain group.
        let mut drain_peers = self.rollouts.replace(old, new);
        let draining =
            versions().filter(|each| each.taints.iter().any(|taint| each.drain_group(taint.into()).is_some()));
        drain_peers.extend(draining.filter_map(|each| Some(self.declarations.find_deployment(each)?.id.clone())));
        affected.nodes.extend(drain_peers.iter().flat_map(|peer| self.selected_nodes(peer)).cloned());

        self.declarations.replace(id, replacement.cloned());
        if old.zip(new).is_some_and(|(old, new)| old.has_same_selection(new)) {
            return affected;
        }
        self.update_provider_ids(&mut affected, |provider_ids| {
            old.inspect(|old| provider_ids.remove_declaration(old));
            new.inspect(|new| provider_ids.insert_declaration(new));
        });
        for declaration in versions() {
            if let NodeTarget::Node { name: Some(name), .. } = &declaration.target {
                affected.nodes.extend(self.nodes_awaiting_provider_id.get(name.as_str()).cloned());
            }
        }
        let mut nodes = previous_nodes;
        nodes.extend(new.into_iter().flat_map(|new| self.find_candidate_nodes(new)));
        for name in nodes {
            self.update_selection(&name, &mut affected);
        }
        affected
    }

    /// Recomputes the selecting and the former declarations of the Node `name`.
    fn update_selection(&mut self, name: &Name, affected: &mut Affected) {
        let (selecting, former) = self.nodes.get(name).map_or_default(|node| self.find_declarations(node));
        let previous = self.declarations_by_node.remove(name).unwrap_or_default();
        if previous != selecting {
            affected.nodes.insert(name.clone());
            affected.declarations.extend(previous.iter().chain(&selecting).cloned());
            for id in &previous {
                self.nodes_by_declaration.remove(id, name);
            }
            for id in &selecting {
                self.nodes_by_declaration.insert(id.clone(), name.clone());
            }
        }
        if !selecting.is_empty() {
            self.declarations_by_node.insert(name.clone(), selecting);
        }
        for declaration in self.former_declarations_by_node.remove(name).unwrap_or_default() {
            affected.declarations.extend(self.declarations.find_by_name(&declaration).map(|each| each.id.clone()));
            self.nodes_by_former_declaration.remove(&declaration, name);
        }
        for declaration in &former {
            self.nodes_by_former_declaration.insert(declaration.clone(), name.clone());
        }
        if !former.is_empty() {
            self.former_declarations_by_node.insert(name.clone(), former);
        }
    }

    /// Returns the selecting and the former declarations of `node`.
    fn find_declarations(&self, node: &NodeView) -> (Vec<ObjectRef>, Vec<String>) {
        let declarations = &self.declarations;
        let naming = self.provider_ids.find_declarations(node).filter_map(|id| declarations.get(id));
        let mut selecting = Vec::new();
        for direct in naming.chain(declarations.of_kind(Kind::MachinePool)).filter(|each| each.target.matches(node)) {
            selecting.push(direct);
            if direct.id.kind == Kind::Machine {
                let sets = declarations.find_parents(direct, Kind::MachineSet);
                let children = if sets.is_empty() { &[direct] } else { &sets[..] };
                selecting
                    .extend(children.iter().flat_map(|each| declarations.find_parents(each, Kind::MachineDeployment)));
                selecting.extend(sets);
            }
        }
        let mut former = Vec::new();
        let declared_by = node.managed.annotation(self.conventions.names.declared_by);
        for name in Provenance::parse_names(declared_by.unwrap_or_default()) {
            match declarations.find_by_name(name) {
                // A frozen declaration keeps the Nodes that it had, whatever its selector is now.
                Some(recorded) if recorded.is_frozen() => selecting.push(recorded),
                Some(recorded) if selecting.iter().any(|each| each.id == recorded.id) => {}
                _ => former.push(name.to_owned()),
            }
        }
        let mut ids: Vec<_> = selecting.iter().map(|declaration| declaration.id.clone()).collect();
        ids.sort();
        ids.dedup();
        (ids, former)
    }

    /// Returns a superset of the Nodes that `declaration` selects.
    fn find_candidate_nodes(&self, declaration: &Declaration) -> Vec<Name> {
        let get_name = |node: &NodeView| node.name.clone();
        match &declaration.target {
            NodeTarget::Node { name: Some(name), .. } => self.node(name).map(get_name).into_iter().collect(),
            target @ (NodeTarget::Node { .. } | NodeTarget::ProviderIds(_)) => {
                target.provider_ids().flat_map(|id| self.provider_ids.find_nodes(id)).cloned().collect()
            }
            target @ NodeTarget::Nodes(_) => self.nodes().filter(|node| target.matches(node)).map(get_name).collect(),
            NodeTarget::Members(_) | NodeTarget::Unknown => {
                let children = self.declarations.children(declaration);
                children.flat_map(|child| self.selected_nodes(&child.id)).cloned().collect()
            }
        }
    }
}
