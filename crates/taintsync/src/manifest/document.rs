//! A parsed document, and errors that point to a line of it.

use std::{cell::OnceCell, fmt, rc::Rc};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;
use serde_saphyr::Spanned;
use taintsync_api::validation::FieldError;

use super::{
    outline::{Outline, find_line},
    parser::reparse,
};

pub(crate) struct File {
    pub(crate) name: String,
    pub(crate) text: String,
    pub(super) document_count: usize,
    /// Computed lazily, since only errors need line numbers.
    pub(super) outlines: OnceCell<Vec<Spanned<Outline>>>,
}

pub(crate) struct Document {
    pub(crate) value: Value,
    pub(crate) file: Rc<File>,
    pub(super) index: usize,
    /// The path within the file's document number `index`, for an item of a list.
    pub(super) prefix: String,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct InputError {
    pub(super) file: String,
    pub(super) line: u64,
    pub(super) field: String,
    pub(super) message: String,
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, line, field, message } = self;
        write!(f, "{file}:{line}: {field}{}{message}", if field.is_empty() { "" } else { ": " })
    }
}

pub(crate) fn fail_on_errors(errors: &[InputError]) -> Result<()> {
    ensure!(errors.is_empty(), "{}", errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"));
    Ok(())
}

impl Document {
    pub(crate) fn to_input_error(&self, FieldError { path, message }: FieldError) -> InputError {
        let outlines = self.file.outlines.get_or_init(|| reparse(&self.file.text, self.file.document_count));
        let line = outlines.get(self.index).map_or(1, |outline| find_line(outline, &format!("{}.{path}", self.prefix)));
        InputError { file: self.file.name.clone(), line, field: path, message }
    }

    pub(crate) fn get_str(&self, field: &str) -> &str {
        self.value[field].as_str().unwrap_or_default()
    }

    pub(super) fn flatten_lists(mut self, documents: &mut Vec<Self>) {
        let (path, items) = if self.get_str("kind").ends_with("List") {
            (".items", &mut self.value["items"])
        } else {
            ("", &mut self.value)
        };
        let Value::Array(items) = items else { return documents.push(self) };
        for (index, value) in items.drain(..).enumerate() {
            let prefix = format!("{}{path}[{index}]", self.prefix);
            Self { value, file: self.file.clone(), index: self.index, prefix }.flatten_lists(documents);
        }
    }
}
