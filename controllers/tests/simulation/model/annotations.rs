//! Parses the Node annotations, by the formats in docs/api.md.

use taintsync_api::names;

use super::{node::Node, taint::TaintId};

/// One declaration in `declared-by`.
pub(crate) struct ProvenanceEntry<'a> {
    /// `Kind/name`.
    pub(crate) name: &'a str,
    pub(crate) uid_chain: &'a str,
}

fn contains_taint_id(list: &str, taint_id: TaintId) -> bool {
    list.split(',').any(|entry| entry.rsplit_once(':') == Some((taint_id.key, taint_id.effect.as_str())))
}

impl Node {
    /// Returns true if the annotation `key`, a list of taint IDs, has `taint_id`.
    pub(crate) fn lists_taint_id(&self, key: &str, taint_id: TaintId) -> bool {
        self.annotations.get(key).is_some_and(|list| contains_taint_id(list, taint_id))
    }

    pub(crate) fn is_managed_taint(&self, taint_id: TaintId) -> bool {
        self.lists_taint_id(names::MANAGED_TAINTS, taint_id)
    }

    /// Returns the tokens of `declared-by`, each split at `=`. A damaged annotation has none.
    fn split_provenance(&self) -> impl Iterator<Item = (&str, &str)> {
        let text = self.annotations.get(names::DECLARED_BY).and_then(|text| text.strip_prefix("v1 "));
        text.into_iter().flat_map(|text| text.split(' ')).map(|token| token.split_once('=').unwrap_or((token, "")))
    }

    /// Returns true if `declared-by` has the declaration `name`.
    pub(crate) fn has_provenance_entry(&self, name: &str) -> bool {
        self.split_provenance().any(|(head, _)| head.split_once('@').is_some_and(|(listed, _)| listed == name))
    }

    /// Returns the entries to which `declared-by` attributes `taint_id`.
    pub(crate) fn list_declarers(&self, taint_id: TaintId) -> impl Iterator<Item = ProvenanceEntry<'_>> {
        self.split_provenance().filter_map(move |(head, list)| {
            let (name, uid_chain) = head.split_once('@')?;
            let is_listed =
                if list == "*" { self.is_managed_taint(taint_id) } else { contains_taint_id(list, taint_id) };
            is_listed.then_some(ProvenanceEntry { name, uid_chain })
        })
    }

    /// Returns true if `declared-by` records that `taint_id` overrides an `absentTaints` entry.
    pub(crate) fn is_overriding_taint(&self, taint_id: TaintId) -> bool {
        self.split_provenance().any(|(head, list)| head == "winners" && contains_taint_id(list, taint_id))
    }
}
