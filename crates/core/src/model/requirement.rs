use serde::Deserialize;
use taintsync_api::validation;

/// An entry of `matchExpressions` or `matchFields`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub(super) struct Requirement {
    pub(super) key: String,
    operator: String,
    values: Box<[String]>,
}

impl Requirement {
    /// Older API servers accept a value that no label can have, such as `-1`. The scheduler then skips the whole term.
    pub(super) fn is_valid(&self) -> bool {
        self.values.iter().all(|value| validation::label(&self.key, value).is_ok())
    }

    pub(super) fn matches(&self, value: Option<&str>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.iter().any(|each| each == value));
        match (&*self.operator, value, &*self.values) {
            ("In", ..) => is_listed,
            ("NotIn", ..) => !is_listed,
            ("Exists", ..) => value.is_some(),
            ("DoesNotExist", ..) => value.is_none(),
            (operator, Some(value), [bound]) => compare_numbers(operator, value, bound),
            _ => false,
        }
    }
}

/// The operators `Gt` and `Lt`, which are false unless both operands are integers.
pub(super) fn compare_numbers(operator: &str, value: &str, bound: &str) -> bool {
    match (operator, value.parse::<i64>(), bound.parse::<i64>()) {
        ("Gt", Ok(value), Ok(bound)) => value > bound,
        ("Lt", Ok(value), Ok(bound)) => value < bound,
        _ => false,
    }
}
