//! Field access that tracks which values have been read.

use std::{cell::RefCell, collections::HashSet, ptr};

use serde_json::Value;
use taintsync_api::validation::FieldError;

use crate::manifest::Document;

/// The unread values of a document must not mention taints.
pub(super) struct TrackedDocument<'a> {
    pub(super) document: &'a Document,
    read_values: RefCell<HashSet<*const Value>>,
}

impl<'a> TrackedDocument<'a> {
    pub(super) fn new(document: &'a Document) -> Self {
        Self { document, read_values: RefCell::default() }
    }

    pub(super) fn get_root(&'a self) -> Field<'a> {
        Field { tracked: self, path: String::new(), value: &self.document.value }
    }

    pub(super) fn is_read(&self, value: &Value) -> bool {
        self.read_values.borrow().contains(&ptr::from_ref(value))
    }
}

/// A value and its path. A missing field is null.
#[derive(Clone)]
pub(super) struct Field<'a> {
    tracked: &'a TrackedDocument<'a>,
    pub(super) path: String,
    pub(super) value: &'a Value,
}

impl<'a> Field<'a> {
    pub(super) fn get_path(&self, path: &str) -> Self {
        path.split('.').fold(self.clone(), |field, name| field.get_child(name))
    }

    pub(super) fn get_child(&self, name: &str) -> Self {
        let path = if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) };
        Self { tracked: self.tracked, path, value: &self.value[name] }
    }

    pub(super) fn list_children(&self) -> impl Iterator<Item = (&'a str, Self)> {
        self.value.as_object().into_iter().flatten().map(|(name, _)| (name.as_str(), self.get_child(name)))
    }

    /// The items of a list, none for null, or else the value itself.
    pub(super) fn list_items(&self) -> Vec<Self> {
        let item = |(index, value)| Self { tracked: self.tracked, path: format!("{}[{index}]", self.path), value };
        match self.value {
            Value::Null => Vec::new(),
            Value::Array(items) => items.iter().enumerate().map(item).collect(),
            _ => vec![self.clone()],
        }
    }

    pub(super) fn get_str(&self) -> &'a str {
        self.value.as_str().unwrap_or_default()
    }

    pub(super) fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// Includes the field's descendants.
    pub(super) fn mark_read(&self) {
        self.tracked.read_values.borrow_mut().insert(self.value);
    }

    pub(super) fn get_file_name(&self) -> &'a str {
        &self.tracked.document.file.name
    }

    pub(super) fn format_error(&self, message: impl Into<String>) -> String {
        self.locate_error(FieldError::new(&self.path, message))
    }

    pub(super) fn locate_error(&self, error: FieldError) -> String {
        self.tracked.document.to_input_error(error).to_string()
    }
}

pub(super) fn mentions_taints(text: &str) -> bool {
    text.to_lowercase().replace("taintsync", "").replace("certaint", "").contains("taint")
}
