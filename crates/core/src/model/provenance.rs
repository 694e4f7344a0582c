//! The `declared-by` annotation: which declarations select a Node, and which managed taints each of them declares.
//!
//! ```text
//! v1 Machine/a@1a2b3c4d.5e6f7a8b=gpu:NoSchedule MachinePool/p@1a2b3c4d.9c0d1e2f=*
//! ```
//!
//! The UID chain after `@` has the UIDs of the namespace and the CRDs that the declaration depends on. If one of them
//! no longer exists, the declaration was deleted with it, and its taints are kept as orphans.

use std::{borrow::Cow, collections::BTreeMap};

use taintsync_api::Kind;

use super::{
    conventions::Names, declaration::Declaration, node::ManagedNodeFields, object_ref::Origin, taint::TaintId,
    taint_id_list,
};

const FORMAT_VERSION: &str = "v1";
/// A placeholder in a UID chain that matches no UID.
const DELETED_UID: &str = "gone";

/// The current UIDs of the declarations' namespace and CRDs. One that is missing or being deleted has no UID here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScopeUids {
    pub namespace: Option<String>,
    pub crds: BTreeMap<(Origin, Kind), String>,
}

/// Eight hex digits are enough to detect that an object was recreated.
fn truncate_uid(uid: &str) -> &str {
    &uid[..uid.floor_char_boundary(8)]
}

impl ScopeUids {
    /// Returns the UID chain of `declaration`: the namespace, its own CRD, and the CRDs of the members among
    /// `selecting` through which it selects the Node.
    pub(crate) fn build_chain(&self, declaration: &Declaration, selecting: &[&Declaration]) -> String {
        let id = &declaration.id;
        let is_member = |other: &&&Declaration| {
            id.kind != Kind::MachinePool && other.id.kind < id.kind && other.id.origin.is_same_api(id.origin)
        };
        let mut kinds: Vec<_> = selecting.iter().filter(is_member).map(|each| (each.id.origin, each.id.kind)).collect();
        kinds.push((id.origin, id.kind));
        kinds.dedup();
        let uids = [self.namespace.as_ref()].into_iter().chain(kinds.iter().map(|kind| self.crds.get(kind)));
        uids.map(|uid| uid.map_or(DELETED_UID, |uid| truncate_uid(uid))).collect::<Vec<_>>().join(".")
    }

    /// Returns true if every UID of `uid_chain` still exists.
    pub(crate) fn contains_chain(&self, uid_chain: &str) -> bool {
        let exists = |uid| self.namespace.iter().chain(self.crds.values()).any(|current| truncate_uid(current) == uid);
        uid_chain.split('.').all(exists)
    }
}

/// One declaration in the annotation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProvenanceEntry<'a> {
    /// `Kind/name`.
    pub name: Cow<'a, str>,
    pub uid_chain: Cow<'a, str>,
    /// The managed taints that it declares.
    pub taint_ids: Vec<TaintId<'a>>,
}

impl<'a> ProvenanceEntry<'a> {
    /// The name for a taint whose declaration is unknown. No declaration has it.
    pub(crate) const UNKNOWN: &'static str = "unknown";

    /// An entry that marks `taint_id` as an orphan, whatever the current UIDs are.
    pub(crate) fn for_orphan(name: Cow<'a, str>, taint_id: TaintId<'a>) -> Self {
        Self { name, uid_chain: DELETED_UID.into(), taint_ids: vec![taint_id] }
    }

    pub(crate) fn with_only(&self, taint_id: TaintId<'a>) -> Self {
        Self { name: self.name.clone(), uid_chain: self.uid_chain.clone(), taint_ids: vec![taint_id] }
    }

    /// Appends the additional UIDs of a longer chain, as when a MachineSet has adopted the Node's Machine.
    pub(crate) fn extend_chain(&mut self, uid_chain: &str) {
        let recorded: Vec<_> = self.uid_chain.split('.').collect();
        if uid_chain.split('.').count() > recorded.len() {
            let additional = uid_chain.split('.').filter(|uid| !recorded.contains(uid));
            self.uid_chain = recorded.iter().copied().chain(additional).collect::<Vec<_>>().join(".").into();
        }
    }

    pub(crate) fn is_superset_of(&self, other: &ProvenanceEntry<'_>) -> bool {
        self.name == other.name
            && self.uid_chain == other.uid_chain
            && other.taint_ids.iter().all(|taint_id| self.taint_ids.contains(taint_id))
    }

    fn format(&self, managed_taints: &str) -> String {
        let Self { name, uid_chain, taint_ids } = self;
        match taint_id_list::format(taint_ids.iter().copied()) {
            list if list.is_empty() => format!("{name}@{uid_chain}"),
            list if list == managed_taints => format!("{name}@{uid_chain}=*"),
            list => format!("{name}@{uid_chain}={list}"),
        }
    }
}

/// The parsed annotation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Provenance<'a> {
    /// The declarations that select the Node, and those that left orphans on it.
    pub entries: Vec<ProvenanceEntry<'a>>,
    /// `joining`: the Node has had its first write, but has not finished initializing.
    pub is_joining: bool,
    /// `unsure=`: the one-time taints that an external manager may still overwrite.
    pub overwritable_taints: Vec<TaintId<'a>>,
    /// `winners=`: the managed taints that override another declaration's `absentTaints`.
    pub overriding_taints: Vec<TaintId<'a>>,
}

impl<'a> Provenance<'a> {
    /// Returns `None` if the annotation is missing or malformed.
    pub fn from_node(managed: &'a ManagedNodeFields, names: &Names) -> Option<Self> {
        let managed_taints = managed.annotation(names.managed_taints).unwrap_or_default();
        Self::parse(managed.annotation(names.declared_by)?, managed_taints)
    }

    /// `*` in `text` stands for all of `managed_taints`, the value of that annotation.
    pub fn parse(text: &'a str, managed_taints: &'a str) -> Option<Self> {
        let parse_strictly = |list: &'a str| {
            let taint_ids: Vec<_> = taint_id_list::parse(list).collect();
            (taint_ids.len() == list.split(',').count()).then_some(taint_ids)
        };
        let mut tokens = text.split(' ');
        if tokens.next()? != FORMAT_VERSION {
            return None;
        }
        let mut provenance = Self::default();
        for token in tokens {
            match token.split_once('=').map_or((token, None), |(head, list)| (head, Some(list))) {
                ("joining", None) => provenance.is_joining = true,
                ("unsure", Some(list)) => provenance.overwritable_taints = parse_strictly(list)?,
                ("winners", Some(list)) => provenance.overriding_taints = parse_strictly(list)?,
                (head, list) => {
                    let (name, uids) = head.split_once('@').filter(|(name, uids)| ![*name, *uids].contains(&""))?;
                    let taint_ids = match list {
                        None => Vec::new(),
                        Some("*") => taint_id_list::parse(managed_taints).collect(),
                        Some(list) => parse_strictly(list)?,
                    };
                    provenance.entries.push(ProvenanceEntry { name: name.into(), uid_chain: uids.into(), taint_ids });
                }
            }
        }
        Some(provenance)
    }

    /// Returns the `Kind/name` of each entry, without the cost of parsing its taints.
    pub(crate) fn parse_names(text: &str) -> impl Iterator<Item = &str> {
        text.split(' ').filter_map(|token| Some(token.split_once('@')?.0))
    }

    pub fn format(&self, managed_taints: &str) -> String {
        let mut tokens: Vec<_> = self.entries.iter().map(|entry| entry.format(managed_taints)).collect();
        tokens.sort_unstable();
        tokens.insert(0, FORMAT_VERSION.into());
        tokens.extend(self.is_joining.then(|| "joining".into()));
        for (keyword, taint_ids) in [("unsure", &self.overwritable_taints), ("winners", &self.overriding_taints)] {
            if !taint_ids.is_empty() {
                tokens.push(format!("{keyword}={}", taint_id_list::format(taint_ids.iter().copied())));
            }
        }
        tokens.join(" ")
    }

    pub fn entries_declaring(&self, taint_id: TaintId<'a>) -> impl Iterator<Item = &ProvenanceEntry<'a>> {
        self.entries.iter().filter(move |entry| entry.taint_ids.contains(&taint_id))
    }

    pub(crate) fn has_entry(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name == name)
    }

    /// Adds `new`, or its taints to the entry with the same name and UID chain.
    pub(crate) fn merge_entry(&mut self, mut new: ProvenanceEntry<'a>) {
        match self.entries.iter_mut().find(|old| (&old.name, &old.uid_chain) == (&new.name, &new.uid_chain)) {
            Some(old) => old.taint_ids.append(&mut new.taint_ids),
            None => self.entries.push(new),
        }
    }
}
