use std::collections::BTreeSet;

/// An error in one field.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct FieldError {
    /// The field, such as `spec.taints[0].key`.
    pub path: String,
    /// What is wrong, and how to fix it.
    pub message: String,
}

impl FieldError {
    /// An error at `path`.
    pub fn new(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { path: path.into(), message: message.into() }
    }

    fn is_within(&self, path: &str) -> bool {
        self.path.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    }

    /// Returns true if the error makes the selected Nodes unknown.
    pub(super) fn invalidates_target(&self) -> bool {
        let other_fields = ["spec.taints", "spec.absentTaints", "spec.lift", "spec.template", "spec.rollout"];
        !other_fields.iter().any(|path| self.is_within(path))
    }
}

/// Drops each of `others` whose path equals, contains or is contained in the path of one of `errors`.
pub(super) fn drop_overlapping(others: &mut Vec<FieldError>, errors: &[FieldError]) {
    let paths: BTreeSet<&str> = errors.iter().map(|error| error.path.as_str()).collect();
    let any_starts_with = |start: &str| paths.range(start..).next().is_some_and(|path| path.starts_with(start));
    others.retain(|FieldError { path, .. }| {
        let is_descendant = path.match_indices(['.', '[']).any(|(end, _)| paths.contains(&path[..end]));
        let is_ancestor = any_starts_with(&format!("{path}.")) || any_starts_with(&format!("{path}["));
        !(paths.contains(path.as_str()) || is_descendant || is_ancestor)
    });
}

/// The first few errors on one line, short enough for a condition or an Event.
pub fn summary(errors: &[FieldError]) -> String {
    const MAX_ERRORS: usize = 3;
    let mut parts: Vec<_> = errors.iter().take(MAX_ERRORS).map(ToString::to_string).collect();
    if errors.len() > MAX_ERRORS {
        parts.push(format!("and {} more", errors.len() - MAX_ERRORS));
    }
    parts.join("; ")
}
