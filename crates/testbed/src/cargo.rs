use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// A Cargo profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// The `dev` profile.
    Debug,
    /// The `release` profile.
    Release,
}

/// The root of the checkout.
pub fn workspace_root() -> &'static Path {
    let testbed = Path::new(env!("CARGO_MANIFEST_DIR"));
    testbed.ancestors().nth(2).unwrap_or(testbed)
}

/// Returns a `cargo` command that runs in the workspace root.
pub fn cargo_command() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Variables inherited from the parent cargo would rerun build scripts, and so rebuild every crate.
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
        command.env_remove(name);
    }
    command.current_dir(workspace_root());
    command
}

/// Runs `cargo build` with these arguments, and returns the path of the executable called `name`.
pub fn build_executable(name: &str, profile: Profile, arguments: &[&str]) -> Result<PathBuf> {
    let mut command = cargo_command();
    command.args(["build", "--locked", "--message-format=json-render-diagnostics"]).args(arguments);
    let output =
        command.args((profile == Profile::Release).then_some("--release")).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build {name}");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    let mut ours = messages.filter(|message| message["target"]["name"] == name && message["profile"]["test"] == false);
    ours.find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no {name}"))
}
