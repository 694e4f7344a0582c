//! Runs the controller with a clock that a test can step.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use taintsync_testbed::Process;

use super::{
    command::{run_command, taintsync},
    test_cluster::TestCluster,
};

/// The offset of one of the controller's clocks.
pub(crate) struct ClockOffset(PathBuf);

impl ClockOffset {
    pub(crate) fn set_seconds(&self, seconds: i64) -> Result<()> {
        // A rename is atomic, so the controller never reads an empty file.
        let next = self.0.with_extension("next");
        std::fs::write(&next, seconds.to_string())?;
        Ok(std::fs::rename(next, &self.0)?)
    }
}

impl TestCluster {
    /// Like [`Self::start_controller`], with an offset for `clock`, which is `CLOCK_REALTIME` or `CLOCK_MONOTONIC`.
    pub(crate) async fn start_controller_with_clock(&self, clock: &str) -> Result<(Process, ClockOffset)> {
        let directory = &self.control_plane().directory;
        let (source, library) =
            (directory.write("clock.c", include_str!("clock.c"))?, directory.unique_path("clock.so"));
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", &format!("-DSTEPPED_CLOCK={clock}"), "-o"]).arg(&library).arg(source);
        compiler.arg("-ldl");
        run_command(compiler, "").await?.assert_success();
        let offset_file = directory.write("clock_offset", "0")?;
        let mut command = taintsync(&["run"]);
        command.env("KUBECONFIG", self.write_proxied_kubeconfig()?);
        command.env("LD_PRELOAD", library).env("CLOCK_OFFSET_FILE", &offset_file);
        let mut controller = Process::start(&command, directory.unique_path("log"))?;
        controller.wait_for_log("ready").await?;
        Ok((controller, ClockOffset(offset_file)))
    }
}
