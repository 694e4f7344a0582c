//! Matches Nodes with the declarations that name them, by providerID or by Node name.

use std::collections::BTreeSet;

use crate::{
    model::{Declaration, Name, NodeTarget, NodeView, ObjectRef},
    support::MultiMap,
};

/// providerIDs are indexed by their last path segment, in lower case, so that a typo can be reported with the Node
/// that was probably meant. Each entry has the full providerID.
#[derive(Clone, Debug, Default)]
pub(crate) struct ProviderIdIndex {
    nodes: MultiMap<String, (Name, String)>,
    /// The declarations that name a Node by providerID only.
    by_provider_id: MultiMap<String, (ObjectRef, String)>,
    /// The declarations that name a Node by name, with or without a providerID.
    by_node_name: MultiMap<String, ObjectRef>,
    /// The entries of `by_provider_id` that match no Node. A Machine that names no Node has an empty providerID.
    unmatched: BTreeSet<(ObjectRef, String)>,
}

impl ProviderIdIndex {
    pub(super) fn insert_node(&mut self, node: &NodeView) {
        let Some(provider_id) = &node.provider_id else { return };
        self.nodes.insert(to_key(provider_id), (node.name.clone(), provider_id.clone()));
        for entry in self.by_provider_id.get(&to_key(provider_id)).filter(|(_, declared)| declared == provider_id) {
            self.unmatched.remove(entry);
        }
    }

    pub(super) fn remove_node(&mut self, node: &NodeView) {
        let Some(provider_id) = &node.provider_id else { return };
        self.nodes.remove(&to_key(provider_id), &(node.name.clone(), provider_id.clone()));
        if self.find_nodes(provider_id).next().is_none() {
            let entries = self.by_provider_id.get(&to_key(provider_id));
            self.unmatched.extend(entries.filter(|(_, declared)| declared == provider_id).cloned());
        }
    }

    pub(super) fn insert_declaration(&mut self, Declaration { id, target, .. }: &Declaration) {
        match target {
            NodeTarget::Node { name: Some(name), .. } => return self.by_node_name.insert(name.clone(), id.clone()),
            NodeTarget::Node { provider_id: None, .. } => drop(self.unmatched.insert((id.clone(), String::new()))),
            _ => {}
        }
        for provider_id in target.provider_ids() {
            self.by_provider_id.insert(to_key(provider_id), (id.clone(), provider_id.clone()));
            if self.find_nodes(provider_id).next().is_none() {
                self.unmatched.insert((id.clone(), provider_id.clone()));
            }
        }
    }

    pub(super) fn remove_declaration(&mut self, Declaration { id, target, .. }: &Declaration) {
        if let NodeTarget::Node { name: Some(name), .. } = target {
            return self.by_node_name.remove(name, id);
        }
        self.unmatched.remove(&(id.clone(), String::new()));
        for provider_id in target.provider_ids() {
            let entry = (id.clone(), provider_id.clone());
            self.by_provider_id.remove(&to_key(provider_id), &entry);
            self.unmatched.remove(&entry);
        }
    }

    /// Returns the declarations that name `node`, or have a providerID similar to its own.
    pub(super) fn find_declarations<'a>(&'a self, node: &NodeView) -> impl Iterator<Item = &'a ObjectRef> + use<'a> {
        let by_provider_id = node.provider_id.as_deref().map(|id| self.by_provider_id.get(&to_key(id)));
        self.by_node_name.get::<str>(&node.name).chain(by_provider_id.into_iter().flatten().map(|(id, _)| id))
    }

    /// Returns a declaration that may select `node` once that has a providerID.
    pub(super) fn find_possible_owner(&self, node: &NodeView) -> Option<&ObjectRef> {
        self.by_node_name.get::<str>(&node.name).next().or(self.unmatched.first().map(|(id, _)| id))
    }

    pub(super) fn has_unmatched(&self) -> bool {
        !self.unmatched.is_empty()
    }

    /// Returns the providerIDs of the declaration `id` that no Node has.
    pub(crate) fn find_unmatched<'a>(&'a self, id: &'a ObjectRef) -> impl Iterator<Item = &'a String> {
        let entries = self.unmatched.range((id.clone(), String::new())..);
        entries.take_while(move |(other, _)| other == id).map(|(_, provider_id)| provider_id)
    }

    pub(super) fn find_nodes<'a>(&'a self, provider_id: &'a str) -> impl Iterator<Item = &'a Name> {
        self.nodes.get(&to_key(provider_id)).filter(move |(_, other)| other == provider_id).map(|(name, _)| name)
    }

    /// Returns a Node whose providerID differs from `provider_id` only in case or slashes, or else ends the same.
    pub(crate) fn find_similar_node(&self, provider_id: &str) -> Option<&(Name, String)> {
        let normalize = |id: &str| id.replace('/', "").to_lowercase();
        let similar = self.nodes.get(&to_key(provider_id)).filter(|(_, other)| other != provider_id);
        similar.min_by_key(|(_, other)| normalize(other) != normalize(provider_id))
    }
}

fn to_key(provider_id: &str) -> String {
    provider_id.rsplit('/').find(|segment| !segment.is_empty()).unwrap_or_default().to_lowercase()
}
