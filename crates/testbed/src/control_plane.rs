use std::{
    io::{self, Write},
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    api::ApiClient,
    assets::{KubernetesVersion, Tool},
    fake_kubelets::{FakeKubelets, PodDelays},
    port::find_free_port,
    process::{Process, TempDirectory},
    store::{Snapshot, Store, StoreProcess},
    tls::TlsIdentity,
};

/// These delete Pods for NoExecute taints and update PDB statuses. The first depends on the second.
const EVICTION_CONTROLLERS: &str = "taint-eviction-controller,node-lifecycle-controller,disruption-controller";
const WORKLOAD_CONTROLLERS: &str = "deployment,replicaset,statefulset,daemonset,job,garbagecollector,podgc";

/// Prints the versions of the API server and the store, once per process.
fn print_versions(version: KubernetesVersion, store: Store) -> Result<()> {
    static IS_PRINTED: AtomicBool = AtomicBool::new(false);
    if !IS_PRINTED.swap(true, Ordering::Relaxed) {
        let versions = [Tool::ApiServer(version).read_version()?, store.tool().read_version()?].join("; ");
        // The test runner would capture an `eprintln!`.
        writeln!(io::stderr(), "Control plane: {versions}")?;
    }
    Ok(())
}

/// The scheduler, controllers and fake kubelets that run Deployments, StatefulSets, DaemonSets and Jobs.
#[must_use = "it stops when dropped"]
pub struct WorkloadControllers {
    _scheduler: Process,
    _controllers: Process,
    _kubelets: FakeKubelets,
}

/// A store and kube-apiserver.
pub struct ControlPlane {
    version: KubernetesVersion,
    api_server: Process,
    store_process: StoreProcess,
    api_server_command: Command,
    port: u16,
    config: Value,
    /// Holds its data, credentials and logs, and is deleted with the control plane.
    pub directory: TempDirectory,
}

impl ControlPlane {
    /// Starts a control plane, and waits until it is ready.
    pub async fn start() -> Result<Self> {
        Self::start_with_flags(&[]).await
    }

    /// Like [`Self::start`], with additional `flags` for the API server.
    pub async fn start_with_flags(flags: &[&str]) -> Result<Self> {
        let version = KubernetesVersion::from_env_or(KubernetesVersion::PREBUILT)?;
        Self::start_version(version, Store::from_env_or(Store::Etcd34)?, flags).await
    }

    /// Starts one with `version` and `store`, ignoring `TAINTSYNC_KUBERNETES` and `TAINTSYNC_STORE`.
    pub async fn start_version(version: KubernetesVersion, store: Store, flags: &[&str]) -> Result<Self> {
        print_versions(version, store)?;
        let (directory, port) = (TempDirectory::new()?, find_free_port()?);
        let store_process = StoreProcess::start(store, &directory).await?;
        let (identity, signer) = (TlsIdentity::new()?, rcgen::KeyPair::generate()?);
        let token: String = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
        let mut config = identity.client_config(port);
        config["users"][0]["user"]["token"] = token.clone().into();
        let mut command = Tool::ApiServer(version).command()?;
        for (flag, content) in [
            ("tls-cert-file", identity.certificate),
            ("tls-private-key-file", identity.key),
            ("service-account-key-file", signer.public_key_pem()),
            ("service-account-signing-key-file", signer.serialize_pem()),
            ("token-auth-file", format!("{token},admin,admin,system:masters\n")),
        ] {
            command.arg(format!("--{flag}")).arg(directory.write(flag, content)?);
        }
        command.args(flags);
        let [high, low] = port.to_be_bytes();
        command.args([
            &format!("--etcd-servers=http://{}", store_process.address),
            &format!("--secure-port={port}"),
            // Services get loopback addresses, so a webhook's Service can only reach a local process.
            &format!("--service-cluster-ip-range=127.{high}.{low}.0/24"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-account-issuer=testbed",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            // With no kubelet, nothing would remove the not-ready taint that `TaintNodesByCondition` adds.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        ]);
        let api_server = Process::start(&command, directory.unique_path("kube-apiserver.log"))?;
        let mut control_plane =
            Self { version, api_server, store_process, api_server_command: command, port, config, directory };
        control_plane.wait_until_ready().await?;
        Ok(control_plane)
    }

    /// Kills the API server, and waits until a new one is ready on the same data and port.
    pub async fn restart_api_server(&mut self) -> Result<()> {
        self.api_server.kill();
        self.api_server = Process::start(&self.api_server_command, self.directory.unique_path("kube-apiserver.log"))?;
        self.wait_until_ready().await
    }

    /// Takes a snapshot of the store. The store restarts, and the API server keeps running.
    pub async fn take_snapshot(&mut self) -> Result<Snapshot> {
        let snapshot = self.store_process.take_snapshot(&self.directory).await?;
        self.wait_until_ready().await?;
        Ok(snapshot)
    }

    /// Restores a snapshot with no revision bump, so resourceVersions decrease. The API server restarts.
    pub async fn restore_snapshot(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.api_server.kill();
        self.store_process.restore_snapshot(snapshot, &self.directory).await?;
        self.restart_api_server().await
    }

    async fn wait_until_ready(&mut self) -> Result<()> {
        let api = self.admin_client().await?;
        self.api_server
            .wait_until("the API server is ready", async || {
                api.get_text("/readyz").await?;
                api.get("/api/v1/namespaces/default").await.map(drop)
            })
            .await
    }

    /// The API server's process.
    pub fn api_server(&self) -> &Process {
        &self.api_server
    }

    /// The kubectl for this version of Kubernetes.
    pub fn kubectl(&self) -> Tool {
        Tool::Kubectl(self.version)
    }

    /// The port of the API server.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// An administrator's kubeconfig, as JSON.
    pub fn kubeconfig(&self) -> Value {
        self.config.clone()
    }

    /// Writes a kubeconfig to a new file.
    pub fn write_kubeconfig(&self, config: &Value) -> Result<PathBuf> {
        let path = self.directory.unique_path("kubeconfig");
        std::fs::write(&path, config.to_string())?;
        Ok(path)
    }

    /// A client for an administrator.
    pub async fn admin_client(&self) -> Result<ApiClient> {
        ApiClient::new(&self.kubeconfig()).await
    }

    /// A client for the kubelet of a Node.
    pub async fn kubelet_client(&self, node: &str) -> Result<ApiClient> {
        let mut config = self.kubeconfig();
        config["users"][0]["user"]["as"] = format!("system:node:{node}").into();
        config["users"][0]["user"]["as-groups"] = json!(["system:nodes"]);
        ApiClient::new(&config).await
    }

    /// Starts the real scheduler.
    pub fn start_scheduler(&self) -> Result<Process> {
        self.start_component(Tool::Scheduler(self.version), &[])
    }

    /// Starts the kube-controller-manager controllers for taint-based eviction and PDBs.
    pub fn start_eviction_controllers(&self) -> Result<Process> {
        self.start_controllers(EVICTION_CONTROLLERS)
    }

    /// Starts the scheduler, the controllers for workloads, taints and PDBs, and fake kubelets. The garbage collector
    /// runs too, so an object whose owner does not exist is deleted.
    pub async fn start_workload_controllers(&self, delays: PodDelays) -> Result<WorkloadControllers> {
        Ok(WorkloadControllers {
            _scheduler: self.start_scheduler()?,
            _controllers: self.start_controllers(&format!("{EVICTION_CONTROLLERS},{WORKLOAD_CONTROLLERS}"))?,
            _kubelets: FakeKubelets::start(self.admin_client().await?, delays),
        })
    }

    /// Starts kube-controller-manager with the controllers in the comma-separated list `names`.
    pub fn start_controllers(&self, names: &str) -> Result<Process> {
        self.start_component(
            Tool::ControllerManager(self.version),
            &[
                &format!("--controllers={names}"),
                // No kubelet sends heartbeats, and the Nodes must not be marked unreachable.
                "--node-monitor-grace-period=24h",
                "--node-startup-grace-period=24h",
            ],
        )
    }

    fn start_component(&self, tool: Tool, flags: &[&str]) -> Result<Process> {
        let mut command = tool.command()?;
        command.args(["--leader-elect=false", "--secure-port=0", "--kube-api-qps=1000"]).args(flags);
        Process::start(
            command.arg("--kubeconfig").arg(self.write_kubeconfig(&self.kubeconfig())?),
            self.directory.unique_path("component.log"),
        )
    }
}
