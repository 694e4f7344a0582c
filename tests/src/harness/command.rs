use std::{
    collections::HashMap,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{LazyLock, Mutex},
};

use anyhow::Result;
use taintsync_testbed::{Profile, build_executable};
use tokio::io::AsyncWriteExt;

/// A binary or an example of the workspace, built from the current source.
pub(crate) fn get_executable(name: &str) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    // These targets enable the same features as `cargo test`, so that no crate is built twice.
    let targets = ["--quiet", "--workspace", "--bin=taintsync", "--examples"];
    BUILT
        .lock()
        .unwrap()
        .entry(name.into())
        .or_insert_with(|| build_executable(name, Profile::Debug, &targets).unwrap())
        .clone()
}

/// Returns a `taintsync` command that inherits no environment variables.
pub(crate) fn taintsync(arguments: &[&str]) -> Command {
    let mut command =
        Command::new(std::env::var_os("TAINTSYNC_BINARY").map_or_else(|| get_executable("taintsync"), Into::into));
    command.env_clear().env("KUBECONFIG", "/nonexistent").args(arguments);
    command
}

#[derive(Debug, PartialEq)]
pub(crate) struct CommandOutput {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub(crate) fn assert_success(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }
}

/// Runs `command` to completion, without blocking a proxy on this thread.
pub(crate) async fn run_command(command: Command, input: impl AsRef<[u8]>) -> Result<CommandOutput> {
    let mut command = tokio::process::Command::from(command);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut stdin = child.stdin.take().unwrap();
    // The process may exit before it has read all its input.
    let feed = async move { drop(stdin.write_all(input.as_ref()).await) };
    let ((), output) =
        tokio::join!(feed, tokio::time::timeout(std::time::Duration::from_mins(2), child.wait_with_output()));
    let output = output??;
    Ok(CommandOutput {
        code: output.status.code().unwrap_or(-1),
        stdout: String::from_utf8(output.stdout)?,
        stderr: String::from_utf8(output.stderr)?,
    })
}
