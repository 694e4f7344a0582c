//! Visits every field of a document.

use std::{fmt::Write, ops::ControlFlow};

use serde_json::Value;

#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    /// Such as `spec.taints[0]`.
    pub(crate) path: &'a str,
    /// The field's own name; empty for an item and for the root.
    pub(crate) name: &'a str,
    pub(crate) value: &'a Value,
}

/// Visits `root` and its descendants in pre-order. `Break` skips the descendants of that value.
pub(crate) fn walk(root: &Value, mut visit: impl FnMut(Visit<'_>) -> ControlFlow<()>) {
    visit_recursively(&mut String::new(), "", root, &mut visit);
}

fn visit_recursively(
    path: &mut String,
    name: &str,
    value: &Value,
    visit: &mut impl FnMut(Visit<'_>) -> ControlFlow<()>,
) {
    if visit(Visit { path: path.trim_prefix('.'), name, value }).is_break() {
        return;
    }
    let length = path.len();
    for (name, child) in value.as_object().into_iter().flatten() {
        path.extend([".", name]);
        visit_recursively(path, name, child, visit);
        path.truncate(length);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        let _ = write!(path, "[{index}]");
        visit_recursively(path, "", item, visit);
        path.truncate(length);
    }
}
