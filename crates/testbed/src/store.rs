//! The API server's storage backend.

use std::{
    env, fs,
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, bail, ensure};

use crate::{
    assets::Tool,
    port::find_free_port,
    process::{Process, TempDirectory},
};

/// A storage backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// etcd 3.4. It is prebuilt, but too old for the API server to serve consistent lists from its watch cache.
    Etcd34,
    /// etcd 3.7, built from source.
    Etcd37,
    /// The store of k3s, on SQLite, built from source.
    Kine,
}

impl Store {
    /// Returns the store in `TAINTSYNC_STORE`, or `default` if that is unset.
    pub fn from_env_or(default: Self) -> Result<Self> {
        match env::var("TAINTSYNC_STORE").ok().as_deref() {
            None => Ok(default),
            Some("etcd-3.4") => Ok(Self::Etcd34),
            Some("etcd-3.7") => Ok(Self::Etcd37),
            Some("kine") => Ok(Self::Kine),
            Some(other) => bail!("TAINTSYNC_STORE is {other:?}; use etcd-3.4, etcd-3.7 or kine"),
        }
    }

    pub(crate) fn tool(self) -> Tool {
        match self {
            Self::Etcd34 => Tool::Etcd34,
            Self::Etcd37 => Tool::Etcd37,
            Self::Kine => Tool::Kine,
        }
    }

    fn command(self, address: &str, data: &Path) -> Result<Command> {
        let (mut command, data) = (self.tool().command()?, data.display());
        if self == Self::Kine {
            command.args([
                format!("--listen-address={address}"),
                format!("--endpoint=sqlite://{data}/state.db?_journal=WAL&_busy_timeout=30000&_txlock=immediate"),
                "--metrics-bind-address=0".into(),
            ]);
        } else {
            let peers = format!("http://127.0.0.1:{}", find_free_port()?);
            command.args(["--unsafe-no-fsync", "--quota-backend-bytes=8000000000"]).args([
                format!("--data-dir={data}"),
                format!("--listen-client-urls=http://{address}"),
                format!("--advertise-client-urls=http://{address}"),
                format!("--listen-peer-urls={peers}"),
                format!("--initial-advertise-peer-urls={peers}"),
                format!("--initial-cluster=default={peers}"),
            ]);
        }
        Ok(command)
    }
}

/// A copy of a store's data, from [`ControlPlane::take_snapshot`](crate::ControlPlane::take_snapshot).
pub struct Snapshot(PathBuf);

/// A running store, with its data.
pub(crate) struct StoreProcess {
    process: Process,
    command: Command,
    data: PathBuf,
    pub(crate) address: String,
}

impl StoreProcess {
    pub(crate) async fn start(store: Store, directory: &TempDirectory) -> Result<Self> {
        let (address, data) = (format!("127.0.0.1:{}", find_free_port()?), directory.unique_path("data"));
        fs::create_dir(&data)?;
        let command = store.command(&address, &data)?;
        Ok(Self { process: start_process(&command, &address, directory).await?, command, data, address })
    }

    /// Stops, copies the data, and starts again.
    pub(crate) async fn take_snapshot(&mut self, directory: &TempDirectory) -> Result<Snapshot> {
        let snapshot = Snapshot(directory.unique_path("snapshot"));
        self.process.kill();
        copy_directory(&self.data, &snapshot.0)?;
        self.process = start_process(&self.command, &self.address, directory).await?;
        Ok(snapshot)
    }

    /// Stops, and starts again on the snapshot's data.
    pub(crate) async fn restore_snapshot(&mut self, snapshot: &Snapshot, directory: &TempDirectory) -> Result<()> {
        self.process.kill();
        fs::remove_dir_all(&self.data)?;
        copy_directory(&snapshot.0, &self.data)?;
        self.process = start_process(&self.command, &self.address, directory).await?;
        Ok(())
    }
}

async fn start_process(command: &Command, address: &str, directory: &TempDirectory) -> Result<Process> {
    let mut process = Process::start(command, directory.unique_path("store.log"))?;
    // The API server waits a second before it retries a refused connection to the store.
    process.wait_until("the store listens", async || Ok(TcpStream::connect(address).map(drop)?)).await?;
    Ok(process)
}

fn copy_directory(from: &Path, to: &Path) -> Result<()> {
    ensure!(Command::new("cp").arg("-R").args([from, to]).status()?.success(), "cannot copy {}", from.display());
    Ok(())
}
