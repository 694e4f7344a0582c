use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::{
    flags::FileFlags,
    manifest::{InputError, read_manifests},
    output::{OutputFlags, Page, Report, format_count},
};

#[derive(Args)]
pub(crate) struct Validate {
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    format: OutputFlags,
}

#[derive(Serialize)]
struct Validation {
    errors: Vec<InputError>,
    checked: usize,
    skipped: usize,
}

impl Validate {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let manifests = read_manifests(&self.files.files)?;
        manifests.require_declarations()?;
        let report =
            Validation { errors: manifests.errors, checked: manifests.documents.len(), skipped: manifests.others };
        self.format.print(&report)?;
        Ok(u8::from(!report.errors.is_empty()).into())
    }
}

impl Report for Validation {
    fn write(&self, page: &mut Page) {
        for error in &self.errors {
            page.add_unwrapped(error);
        }
        let skipped =
            if self.skipped == 0 { String::new() } else { format!(" ({} of other kinds skipped)", self.skipped) };
        let (objects, errors) = (format_count(self.checked, "object"), format_count(self.errors.len(), "error"));
        page.add_heading(format!("{objects} checked{skipped}, {errors}."));
    }
}
