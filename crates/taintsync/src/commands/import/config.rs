//! The taints and the Node name in a config, independent of its tool.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use taintsync_api::{AbsentTaint, MAX_TAINTS, MachineTaint, Propagation, names::CONTROL_PLANE_ROLE, text};

use super::{field::Field, managed_elsewhere::find_exclusion_reason};
use crate::{
    manifest::{check_core_taint, is_template},
    output,
};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ImportTarget {
    Node(String),
    Label(String, String),
}

#[derive(Default)]
pub(super) struct ImportedTaints {
    pub(super) taints: Vec<MachineTaint>,
    pub(super) absent: Vec<AbsentTaint>,
}

pub(super) type ImportErrors = Vec<String>;

/// A setting that contains taints. A patch or a drop-in edits each independently.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TaintSetting {
    /// Talos's `machine.nodeTaints`, which it keeps on the Node.
    NodeTaints,
    Registered,
    Flag,
}

impl TaintSetting {
    fn propagation(self) -> Propagation {
        if self == Self::NodeTaints { Propagation::Always } else { Propagation::OnInitialization }
    }
}

#[derive(Clone)]
struct Entry {
    setting: TaintSetting,
    taint: MachineTaint,
    file: String,
}

#[derive(Clone, Default)]
pub(super) struct NodeNaming {
    pub(super) node: Option<String>,
    pub(super) host: Option<String>,
    /// Talos's `registerWithFQDN`.
    pub(super) keeps_domain: Option<bool>,
}

#[derive(Clone, Default)]
pub(super) struct Config {
    /// The file, or the part of one, that it comes from.
    pub(super) source: String,
    /// The object that it comes from, in a file with several configs that need not name their Nodes.
    pub(super) object: Option<String>,
    pub(super) naming: NodeNaming,
    pub(super) omits_control_plane_taint: bool,
    pub(super) errors: ImportErrors,
    entries: Vec<Entry>,
    /// What it removes when applied as a patch: one key, or a whole setting.
    removals: BTreeSet<(TaintSetting, Option<String>)>,
}

impl Config {
    pub(super) fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    pub(super) fn add_error(&mut self, field: &Field<'_>, message: impl Into<String>) {
        field.mark_read();
        self.errors.push(field.format_error(message));
    }

    /// Returns `None` if the name is empty or has an unexpanded variable.
    pub(super) fn parse_name(&mut self, field: &Field<'_>) -> Option<String> {
        field.mark_read();
        if field.is_set() && !field.value.is_string() {
            self.add_error(field, "must be a string; put it in quotes");
        }
        Some(field.get_str().trim().to_lowercase()).filter(|name| !name.is_empty() && !is_template(name))
    }

    pub(super) fn read_name(&mut self, field: &Field<'_>) {
        self.naming.node = self.parse_name(field).or(self.naming.node.take());
    }

    /// Reads `key=value:Effect`, or several with commas between them, from a part of the field's text.
    pub(super) fn read_text(&mut self, setting: TaintSetting, field: &Field<'_>, list: &str) {
        field.mark_read();
        if !field.value.is_string() {
            return self.add_error(field, "write each taint as text, such as \"key=value:NoSchedule\"");
        }
        match text::parse(list, setting.propagation()) {
            Ok(taints) => taints.iter().for_each(|taint| self.add(setting, field, &json!(taint))),
            Err(error) => self.add_error(field, error.to_string()),
        }
    }

    pub(super) fn read_registered(&mut self, list: &Field<'_>) {
        list.mark_read();
        if list.is_set() && !list.value.is_array() {
            return self.add_error(list, "must be a list");
        }
        for taint in list.list_items() {
            self.add(TaintSetting::Registered, &taint, taint.value);
        }
    }

    /// Reads `--register-with-taints` or `--hostname-override`. `text` is the flag's value, within `field`.
    pub(super) fn read_flag(&mut self, name: &str, field: &Field<'_>, text: &str) {
        match normalize_flag_name(name).as_str() {
            TAINTS_FLAG => self.read_text(TaintSetting::Flag, field, text),
            "hostname-override" if !text.is_empty() && !is_template(text) => {
                self.naming.node = Some(text.trim().to_lowercase());
            }
            _ => {}
        }
    }

    /// Reads a flag whose value is a field of its own: one text, or a list of them.
    pub(super) fn read_flag_field(&mut self, name: &str, values: &Field<'_>) {
        if normalize_flag_name(name) == TAINTS_FLAG {
            values.mark_read();
        }
        for value in values.list_items() {
            self.read_flag(name, &value, value.get_str());
        }
    }

    pub(super) fn add(&mut self, setting: TaintSetting, field: &Field<'_>, taint: &Value) {
        let taint = match check_core_taint(taint, &field.path, setting.propagation()) {
            Ok(taint) => taint,
            Err(errors) => return self.errors.extend(errors.into_iter().map(|error| field.locate_error(error))),
        };
        match find_exclusion_reason(&taint.key) {
            Some(reason) => output::print_note(&format!("{}: left out {}: {reason}", field.get_file_name(), taint.key)),
            None => self.push(Entry { setting, taint, file: field.get_file_name().into() }),
        }
    }

    fn push(&mut self, entry: Entry) {
        let known = || self.entries.iter().filter(|known| known.setting == entry.setting);
        if known().any(|known| known.taint == entry.taint) {
            return;
        }
        if known().count() < MAX_TAINTS {
            self.entries.push(entry);
        } else {
            self.errors.push(format!("{}: a Node can be given at most {MAX_TAINTS} taints", entry.file));
        }
    }

    pub(super) fn clear(&mut self, setting: TaintSetting, key: Option<&str>) {
        self.entries.retain(|entry| entry.setting != setting || key.is_some_and(|key| key != entry.taint.key));
    }

    /// Like [`Self::clear`], but also applies to any config that this one patches.
    pub(super) fn remove(&mut self, setting: TaintSetting, key: Option<&str>) {
        self.clear(setting, key);
        self.removals.insert((setting, key.map(String::from)));
    }
}

impl Config {
    /// Applies `patch` as Talos does: its keys and flags replace existing ones.
    pub(super) fn patch(&mut self, patch: &Self) {
        self.entries.retain(|entry| !patch.removes(entry));
        for entry in &patch.entries {
            match entry.setting {
                TaintSetting::NodeTaints => self.clear(TaintSetting::NodeTaints, Some(&entry.taint.key)),
                TaintSetting::Flag => self.clear(TaintSetting::Flag, None),
                TaintSetting::Registered => {}
            }
        }
        patch.entries.iter().for_each(|entry| self.push(entry.clone()));
        let NodeNaming { node, host, keeps_domain } = patch.naming.clone();
        self.naming.node = node.or(self.naming.node.take());
        self.naming.host = host.or(self.naming.host.take());
        self.naming.keeps_domain = keeps_domain.or(self.naming.keeps_domain);
        // One error suffices to reject the Node; the patch's errors are reported separately.
        self.errors.extend(patch.errors.first().cloned());
    }

    /// File order may be arbitrary, so only an explicit removal in `later` drops a taint, with a note.
    pub(super) fn merge(&mut self, later: Self) {
        for Entry { taint, file, .. } in self.entries.extract_if(.., |entry| later.removes(entry)) {
            output::print_note(&format!("{}: removes {taint}, which {file} sets", later.source));
        }
        self.omits_control_plane_taint |= later.omits_control_plane_taint;
        self.errors.extend(later.errors);
        later.entries.into_iter().for_each(|entry| self.push(entry));
    }

    fn removes(&self, entry: &Entry) -> bool {
        [None, Some(entry.taint.key.clone())].into_iter().any(|key| self.removals.contains(&(entry.setting, key)))
    }

    pub(super) fn removes_taints(&self) -> bool {
        !self.removals.is_empty()
    }

    pub(super) fn would_remove_from(&self, other: &Self) -> bool {
        self.removes_taints() && other.entries.iter().any(|entry| self.removes(entry))
    }

    pub(super) fn taints(&self) -> impl Iterator<Item = &MachineTaint> {
        self.entries.iter().map(|entry| &entry.taint)
    }

    pub(super) fn has_taints(&self) -> bool {
        !self.entries.is_empty() || self.omits_control_plane_taint
    }

    pub(super) fn get_node_name(&self) -> Option<String> {
        let NodeNaming { node, host, keeps_domain } = &self.naming;
        node.clone().or_else(|| normalize_host_name(host.as_ref()?, *keeps_domain == Some(true)))
    }

    /// Fails if there is any error, since applying an incomplete list could remove a taint.
    pub(super) fn into_taints(mut self) -> Result<ImportedTaints, ImportErrors> {
        let (mut taints, mut registering) = (Vec::<MachineTaint>::new(), BTreeSet::new());
        // `NodeTaints` sorts first, so that a taint that is also registered becomes `Always`.
        self.entries.sort_by_key(|entry| entry.setting);
        for Entry { setting, taint, file } in self.entries {
            match taints.iter().find(|known| known.same_slot(&taint)) {
                Some(known) if known.propagation == taint.propagation && *known != taint => {
                    self.errors.push(format!("{file}: both {known} and {taint} are given for one Node; keep one"));
                }
                Some(_) => {}
                None => {
                    registering.extend((setting != TaintSetting::NodeTaints).then_some(file));
                    taints.push(taint);
                }
            }
        }
        if !self.errors.is_empty() {
            return Err(self.errors);
        }
        for file in registering {
            let hint = "make those that must stay Always";
            output::print_note(&format!("{file}: the kubelet's taints are imported as OnInitialization; {hint}"));
        }
        let absent =
            self.omits_control_plane_taint.then(|| AbsentTaint { key: CONTROL_PLANE_ROLE.into(), effect: None });
        Ok(ImportedTaints { taints, absent: absent.into_iter().collect() })
    }
}

pub(super) const TAINTS_FLAG: &str = "register-with-taints";

/// The kubelet takes `_` for `-` in a flag, and k3s lets one begin with `--` or end with `+` or `-`.
pub(super) fn normalize_flag_name(spelling: &str) -> String {
    spelling.trim().trim_matches(['-', '+']).replace('_', "-")
}

fn normalize_host_name(host: &str, keeps_domain: bool) -> Option<String> {
    let host = if keeps_domain { host } else { host.split('.').next()? };
    let mut name = host.replace('_', "-");
    name.retain(|letter| letter.is_ascii_alphanumeric() || "-.".contains(letter));
    Some(name.trim_matches(['-', '.']).to_owned()).filter(|name| !name.is_empty())
}
