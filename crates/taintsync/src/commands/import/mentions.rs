//! Finds taints that were not imported, so that none is dropped silently.

use std::ops::ControlFlow::{Break, Continue};

use serde_json::Value;
use taintsync_api::{hint, validation::FieldError};

use super::{
    field::{TrackedDocument, mentions_taints},
    k3s,
};
use crate::manifest::{ParsedFile, Visit, walk};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DocumentKind {
    Known,
    Unknown,
}

/// Stricter than `mentions_taints`, since the word alone may be part of any name in a script or path.
fn sets_taints(text: &str) -> bool {
    let text = text.to_lowercase().replace(['-', '_'], "");
    ["registerwithtaint", "nodetaint", " taint ", "taints:"].iter().any(|sign| text.contains(sign))
}

pub(super) fn mentions_taints_outside_comments(text: &str) -> bool {
    text.lines().any(|line| !line.trim_start().starts_with('#') && mentions_taints(line))
}

pub(super) fn find_syntax_error(contents: &ParsedFile) -> Option<String> {
    let error = contents.error.as_ref()?;
    mentions_taints_outside_comments(&contents.file.text.replace('\0', "")).then(|| error.to_string())
}

/// Returns an error for the first mention of taints in an unread value.
pub(super) fn find_unread_taints(tracked: &TrackedDocument<'_>, kind: DocumentKind) -> Option<String> {
    let mut found = None;
    walk(&tracked.document.value, |Visit { path, name, value }| {
        if found.is_some() || tracked.is_read(value) {
            return Break(());
        }
        let text = value.as_str().unwrap_or_default();
        // In a known config, a name with a slash is a label's, and a boolean is a feature gate.
        let is_setting = mentions_taints(name) && !name.contains('/') && !matches!(value, Value::Null | Value::Bool(_));
        let reason = if kind == DocumentKind::Unknown && (mentions_taints(name) || mentions_taints(text)) {
            describe_unknown_kind(tracked).into()
        } else if is_setting {
            describe_misplaced_field(tracked, name)
        } else if sets_taints(text) {
            "sets taints in a way that cannot be read; declare them by hand".into()
        } else {
            return Continue(());
        };
        found = Some(tracked.document.to_input_error(FieldError::new(path, reason)).to_string());
        Break(())
    });
    found
}

fn describe_unknown_kind(tracked: &TrackedDocument<'_>) -> &'static str {
    if tracked.document.get_str("apiVersion").starts_with("karpenter.sh/") {
        "leave a Karpenter NodePool's taints there: Karpenter must see them to choose a Node, and a startup taint \
         that is set twice can come back after its agent removed it"
    } else {
        "mentions taints, but this is no Talos, talhelper, k3s, RKE2, kubeadm or kubelet config"
    }
}

/// A field with the wrong spelling or indentation would otherwise look like a config with no taints.
fn describe_misplaced_field(tracked: &TrackedDocument<'_>, name: &str) -> String {
    let root = tracked.get_root();
    let hint = if root.get_path("machine").is_set() && name.eq_ignore_ascii_case("nodeTaints") {
        "did you mean machine.nodeTaints?".into()
    } else if k3s::is_config(&root) {
        hint::suggest_choice(name, &["node-taint", "kubelet-arg"])
    } else {
        "check its spelling and indentation, or declare its taints by hand".into()
    };
    format!("taints are not read from here; {hint}")
}
