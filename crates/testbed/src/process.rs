//! Child processes and temporary directories that do not outlive this process.
//!
//! Destructors do not run on Ctrl-C or SIGKILL, so each has a watchdog shell that reads a pipe from this process, and
//! cleans up if the pipe closes with no input.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Child, ChildStdin, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, bail};

use crate::wait::wait_until;

const RUN_SCRIPT: &str =
    r#"exec 3<&0; (trap '' INT TERM HUP; read -r _ <&3 || kill -9 $$) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null"#;
/// The retry is for files that a terminating process was still writing.
const REMOVE_SCRIPT: &str = r#"trap '' INT TERM HUP; read -r _ || { rm -rf "$0" || { sleep 1; rm -rf "$0"; }; }"#;

/// A child process, killed when this is dropped.
pub struct Process {
    child: Child,
    watchdog_pipe: Option<ChildStdin>,
    log: PathBuf,
}

impl Process {
    /// Starts `command` with only the environment variables that it sets. Its stdout and stderr go to the file `log`.
    pub fn start(command: &Command, log: PathBuf) -> Result<Self> {
        let output = File::create(&log)?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", RUN_SCRIPT, "sh"]).arg(command.get_program()).args(command.get_args());
        shell.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let mut child = shell.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output).spawn()?;
        Ok(Self { watchdog_pipe: child.stdin.take(), child, log })
    }

    /// The process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Reads a memory field of `/proc/<pid>/status` in KiB, such as `VmRSS`. Returns `None` once the process has
    /// exited.
    pub fn read_memory_kib(&self, field: &str) -> Option<u32> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().nth(1)?.parse().ok()
    }

    /// Its stdout and stderr so far.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Returns an error with the end of the log if the process has exited.
    pub fn ensure_running(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log = self.log();
        let end = &log[log.floor_char_boundary(log.len().saturating_sub(2000))..];
        bail!("the process exited with {status}; {} ends with:\n{end}", self.log.display())
    }

    /// Waits until `check` passes. Fails immediately if the process exits.
    pub async fn wait_until(&mut self, description: &str, check: impl AsyncFn() -> Result<()>) -> Result<()> {
        wait_until(description, async || match self.ensure_running() {
            Ok(()) => check().await.map(Ok),
            exited => Ok(exited),
        })
        .await?
    }

    /// Waits until the log contains `text`.
    pub async fn wait_for_log(&mut self, text: &str) -> Result<()> {
        let log = self.log.clone();
        self.wait_until(&format!("the log has {text:?}"), async || {
            let log = fs::read_to_string(&log)?;
            if log.contains(text) { Ok(()) } else { bail!("the log has:\n{log}") }
        })
        .await
    }

    /// Sends a signal, such as `TERM`.
    pub fn send_signal(&mut self, name: &str) -> Result<()> {
        self.ensure_running()?;
        Command::new("/bin/sh").args(["-c", &format!("kill -{name} {}", self.id())]).status()?;
        Ok(())
    }

    /// Waits until the process exits.
    pub async fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        wait_until("the process exits", async || self.child.try_wait()?.context("the process is still running")).await
    }

    /// Sends SIGKILL, and reaps the process.
    pub fn kill(&mut self) {
        // These fail only if the process has already exited.
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = self.watchdog_pipe.take().map(|mut watchdog_pipe| watchdog_pipe.write_all(b"\n"));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A temporary directory.
pub struct TempDirectory {
    path: PathBuf,
    watchdog: Child,
}

impl TempDirectory {
    /// Creates the directory.
    pub fn new() -> Result<Self> {
        let path = tempfile::Builder::new().prefix("taintsync-").tempdir()?.keep();
        let mut watchdog = Command::new("/bin/sh");
        watchdog
            .args(["-c", REMOVE_SCRIPT])
            .arg(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Self { watchdog: watchdog.spawn()?, path })
    }

    /// The directory's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        fs::write(self.path.join(name), content)?;
        Ok(self.path.join(name))
    }

    /// Returns a path in the directory that ends with `name` and has a random prefix.
    pub fn unique_path(&self, name: &str) -> PathBuf {
        self.path.join(format!("{:08x}-{name}", fastrand::u32(..)))
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        // `wait` closes the pipe, which makes the watchdog delete the directory.
        let _ = self.watchdog.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_process_is_killed_when_its_watchdog_pipe_closes() -> Result<()> {
        let directory = TempDirectory::new()?;
        let mut process = Process::start(Command::new("/bin/sleep").arg("600"), directory.unique_path("log"))?;
        process.watchdog_pipe = None;
        assert_eq!(std::os::unix::process::ExitStatusExt::signal(&process.wait_for_exit().await?), Some(9));
        let path = directory.path().to_owned();
        drop(directory);
        assert!(!path.exists());
        Ok(())
    }
}
