use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use taintsync_testbed::{ControlPlane, KubernetesVersion, Process, Profile, Store, build_executable};

/// The `taintsync` binary, and the Kubernetes version and store of its control planes.
pub(crate) struct Program {
    path: PathBuf,
    version: KubernetesVersion,
    store: Store,
}

impl Program {
    /// Builds the binary with xtask's own profile, unless `binary` is given. `TAINTSYNC_KUBERNETES` and
    /// `TAINTSYNC_STORE` override `version` and `store`.
    pub(crate) fn new(binary: Option<&Path>, version: KubernetesVersion, store: Store) -> Result<Self> {
        let profile = if cfg!(debug_assertions) { Profile::Debug } else { Profile::Release };
        let path = match binary {
            Some(path) => path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?,
            None => build_executable("taintsync", profile, &["--bin=taintsync"])?,
        };
        Ok(Self { path, version: KubernetesVersion::from_env_or(version)?, store: Store::from_env_or(store)? })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn command(&self, kubeconfig: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.path);
        command.env_clear().env("KUBECONFIG", kubeconfig).args(arguments);
        command
    }

    /// Starts a control plane with taintsync's CRDs.
    pub(crate) async fn start_control_plane(&self) -> Result<ControlPlane> {
        let control_plane = ControlPlane::start_version(self.version, self.store, &[]).await?;
        let manifests = Command::new(&self.path).arg("manifests").output()?;
        ensure!(manifests.status.success(), "taintsync manifests failed");
        control_plane.admin_client().await?.apply_manifests(&String::from_utf8(manifests.stdout)?).await?;
        Ok(control_plane)
    }

    /// Starts the controller, and waits until its caches have synced.
    pub(crate) async fn start_controller(
        &self,
        control_plane: &ControlPlane,
        kubeconfig: &Value,
        flags: &[&str],
    ) -> Result<Process> {
        let command = self.command(&control_plane.write_kubeconfig(kubeconfig)?, &[&["run"], flags].concat());
        let mut controller = Process::start(&command, control_plane.directory.unique_path("taintsync.log"))?;
        controller.wait_for_log("ready").await?;
        Ok(controller)
    }
}
