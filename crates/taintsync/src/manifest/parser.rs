//! Parses YAML, with size limits for the whole input.

use std::{cell::Cell, rc::Rc};

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{Error, Options, budget::BudgetReport};

const MAX_INPUT_SIZE: usize = 256 << 20;
const MAX_VALUES: usize = 4_000_000;
/// What aliases may add. With no alias, a byte of input gives at most about one value, or one byte of text.
const MAX_ALIASED_VALUES: usize = 1_000_000;
const MAX_ALIASED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Parser {
    bytes: usize,
    /// Keys, scalars, lists and maps, with aliases expanded.
    values: usize,
    text: usize,
}

impl Parser {
    /// The documents up to the first syntax error, and that error. Fails as soon as a limit is passed.
    pub(super) fn parse(&mut self, text: &str) -> Result<(Vec<Value>, Option<Error>)> {
        self.bytes += text.len();
        let max_mib = MAX_INPUT_SIZE >> 20;
        ensure!(self.bytes <= MAX_INPUT_SIZE, "the input is larger than {max_mib} MiB in all; pass fewer files");
        let mut options = build_options();
        let budget = options.budget.get_or_insert_default();
        budget.max_nodes = MAX_VALUES.min(self.bytes + MAX_ALIASED_VALUES) - self.values;
        budget.max_total_scalar_bytes = self.bytes + MAX_ALIASED_BYTES - self.text;
        let anchored = (budget.max_recorded_anchor_events, budget.max_recorded_anchor_bytes);

        let report = Rc::new(Cell::new(BudgetReport::default()));
        let sink = report.clone();
        let parsed = serde_saphyr::from_multiple_with_options(text, options.with_budget_report(move |r| sink.set(r)));
        let report = report.take();
        self.text += report.total_scalar_bytes;
        self.count_values(report.nodes)?;
        ensure!(
            report.recorded_anchor_events <= anchored.0 && report.recorded_anchor_bytes <= anchored.1,
            "the anchors for aliases are too large; use fewer anchors"
        );
        Ok(match parsed {
            Ok(documents) => (documents, None),
            // The documents before the syntax error may have validation errors to report.
            Err(error) => (reparse(text, usize::MAX), Some(error)),
        })
    }

    pub(super) fn count_values(&mut self, values: usize) -> Result<()> {
        self.values += values;
        ensure!(self.values <= MAX_VALUES, "the input has more than {MAX_VALUES} values in all; pass less at a time");
        ensure!(
            self.values <= self.bytes + MAX_ALIASED_VALUES && self.text <= self.bytes + MAX_ALIASED_BYTES,
            "aliases add more than {MAX_ALIASED_VALUES} values or {} MiB to the input; use fewer",
            MAX_ALIASED_BYTES >> 20
        );
        Ok(())
    }
}

/// Parses up to `count` documents of a text that a [`Parser`] has accepted, stopping at the first error.
pub(super) fn reparse<T: DeserializeOwned>(text: &str, count: usize) -> Vec<T> {
    serde_saphyr::read_with_options(&mut text.as_bytes(), build_options()).take(count).map_while(Result::ok).collect()
}

/// Disables the library's limits that [`Parser`] replaces.
fn build_options() -> Options {
    let mut options = Options::default();
    // A snippet would show the lines around an error, and a Talos config contains secrets.
    options.with_snippet = false;
    options.emit_comments = false;
    options.alias_limits.max_total_replayed_events = usize::MAX;
    let budget = options.budget.get_or_insert_default();
    budget.enforce_alias_anchor_ratio = false;
    for limit in [
        &mut budget.max_aliases,
        &mut budget.max_anchors,
        &mut budget.max_documents,
        &mut budget.max_events,
        &mut budget.max_merge_keys,
        &mut budget.max_nodes,
        &mut budget.max_total_scalar_bytes,
    ] {
        *limit = usize::MAX;
    }
    options
}
