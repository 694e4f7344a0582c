use std::io::{ErrorKind, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::{
    page::Page,
    text::{Newlines, escape},
};

#[derive(Args)]
pub(crate) struct OutputFlags {
    /// How to print the report
    #[arg(short, long, value_name = "FORMAT", default_value = "text", help_heading = None::<&str>)]
    output: OutputFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OutputFormat {
    Text,
    Json,
}

pub(crate) trait Report: Serialize {
    fn write(&self, page: &mut Page);
}

impl OutputFlags {
    pub(crate) fn print(&self, report: &impl Report) -> Result<()> {
        match self.output {
            OutputFormat::Text => print_text(report),
            OutputFormat::Json => print_json(report),
        }
    }
}

pub(crate) fn print_text(report: &impl Report) -> Result<()> {
    let mut page = Page::default();
    report.write(&mut page);
    print(&page.0)
}

pub(crate) fn print_json(report: &impl Serialize) -> Result<()> {
    print(&(escape(&serde_json::to_string_pretty(report)?, Newlines::Keep) + "\n"))
}

/// Prints to standard output, with color only on a terminal. A broken pipe is not an error.
pub(crate) fn print(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub(crate) fn print_yaml<T: Serialize>(documents: &[T]) -> Result<()> {
    print(&serde_saphyr::to_string_multiple(documents)?)
}

pub(crate) fn print_note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", escape(text, Newlines::Keep));
}
