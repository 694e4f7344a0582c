//! What all steps of the demo share.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use taintsync_testbed::{ApiClient, ControlPlane};

use crate::program::Program;

pub(super) const GPU: &str = "example.com/gpu=true:NoSchedule";

pub(super) struct DemoContext {
    pub(super) program: Program,
    pub(super) control_plane: ControlPlane,
    pub(super) api: ApiClient,
    pub(super) kubeconfig: PathBuf,
}

impl DemoContext {
    pub(super) fn run_taintsync(&self, arguments: &[&str]) -> Result<()> {
        println!("\n$ taintsync {}", arguments.join(" "));
        let output = self
            .program
            .command(&self.kubeconfig, arguments)
            .current_dir(self.control_plane.directory.path())
            .output()?;
        ensure!(output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
        print_indented(&String::from_utf8_lossy(&output.stdout));
        Ok(())
    }
}

pub(super) fn print_heading(title: &str) {
    println!("\n{title}\n{}", "-".repeat(title.len()));
}

pub(super) fn print_indented(text: &str) {
    for line in text.lines() {
        println!("{}", format!("    {line}").trim_end());
    }
}
