use std::{
    ops::Deref,
    path::PathBuf,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use taintsync_testbed::{
    ApiClient, ControlPlane, HangingWebhook, PodDelays, Process, Proxy, RecordedRequest, Snapshot, WorkloadControllers,
    objects::*, wait_until,
};

use super::{
    command::{CommandOutput, run_command, taintsync},
    scope::in_fleet_namespace,
};

const FLEET_NAMESPACE_PATH: &str = "/api/v1/namespaces/fleet";

/// Control planes for reuse, since starting one takes longer than most tests.
static IDLE_CONTROL_PLANES: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

/// A control plane for one test, with a proxy between it and the controller.
pub(crate) struct TestCluster {
    control_plane: Option<ControlPlane>,
    is_reusable: AtomicBool,
    api: ApiClient,
    pub(crate) proxy: Proxy,
}

impl Deref for TestCluster {
    type Target = ApiClient;

    fn deref(&self) -> &ApiClient {
        &self.api
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        if *self.is_reusable.get_mut() && !std::thread::panicking() {
            IDLE_CONTROL_PLANES.lock().unwrap().extend(self.control_plane.take());
        }
    }
}

impl TestCluster {
    /// Returns a reusable cluster with taintsync's CRDs and no Nodes. The test may change only Nodes and the namespaces
    /// `default` and `fleet`.
    pub(crate) async fn new() -> Result<Self> {
        let idle = IDLE_CONTROL_PLANES.lock().unwrap().pop();
        let mut cluster = match idle {
            Some(control_plane) => Self::from_control_plane(control_plane).await?,
            None => Self::without_crds().await?.install_crds().await?,
        };
        cluster.delete_all_objects().await?;
        cluster.is_reusable = true.into();
        Ok(cluster)
    }

    /// Like [`Self::new`], but never reused, so the test may change anything.
    pub(crate) async fn disposable() -> Result<Self> {
        let cluster = Self::new().await?;
        cluster.disable_reuse();
        Ok(cluster)
    }

    /// Starts a cluster without taintsync's CRDs.
    pub(crate) async fn without_crds() -> Result<Self> {
        Self::from_control_plane(ControlPlane::start().await?).await
    }

    pub(crate) async fn from_control_plane(control_plane: ControlPlane) -> Result<Self> {
        Ok(Self {
            api: control_plane.admin_client().await?,
            proxy: Proxy::start(&control_plane).await?,
            control_plane: Some(control_plane),
            is_reusable: false.into(),
        })
    }

    pub(crate) async fn install_crds(self) -> Result<Self> {
        self.apply_manifests(&run_command(taintsync(&["manifests"]), "").await?.assert_success()).await?;
        Ok(self)
    }

    fn disable_reuse(&self) {
        self.is_reusable.store(false, Ordering::Relaxed);
    }

    /// Runs workloads until the result is dropped. See [`ControlPlane::start_workload_controllers`].
    pub(crate) async fn start_workload_controllers(&self, delays: PodDelays) -> Result<WorkloadControllers> {
        self.disable_reuse();
        self.control_plane().start_workload_controllers(delays).await
    }

    /// Makes each update of a Node labelled `key=value` hang, until the webhook is released.
    pub(crate) async fn start_hanging_webhook(&self, key: &str, value: &str) -> Result<HangingWebhook> {
        self.disable_reuse();
        HangingWebhook::start(self, key, value).await
    }

    /// Takes a snapshot of the store, for [`Self::restore_snapshot`].
    pub(crate) async fn take_snapshot(&mut self) -> Result<Snapshot> {
        self.disable_reuse();
        self.control_plane_mut().take_snapshot().await
    }

    /// Restores a snapshot, including its resourceVersions. This invalidates every earlier `History`.
    pub(crate) async fn restore_snapshot(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.control_plane_mut().restore_snapshot(snapshot).await?;
        // The restart has closed this client's connections.
        self.api = self.control_plane().admin_client().await?;
        Ok(())
    }

    async fn delete_all_objects(&self) -> Result<()> {
        for (root, plurals) in [
            ("apis/taintsync.dev/v1beta2", "machines machinesets machinedeployments machinepools"),
            ("apis/cluster.x-k8s.io/v1beta2", "clusters machines machinesets machinedeployments machinepools"),
            ("apis/coordination.k8s.io/v1", "leases"),
            ("apis/policy/v1", "poddisruptionbudgets"),
            ("api/v1", "pods secrets events"),
        ] {
            for path in plurals.split(' ').map(|plural| format!("/{root}/namespaces/default/{plural}")) {
                // Cluster API's CRDs exist only if an earlier test has installed them.
                if self.list(&path).await.is_ok_and(|objects| !objects.is_empty()) {
                    self.delete(&path).await?;
                }
            }
        }
        self.delete_fleet_namespace().await?;
        self.delete(NODES).await.map(drop)
    }

    pub(crate) fn control_plane(&self) -> &ControlPlane {
        self.control_plane.as_ref().unwrap()
    }

    pub(crate) fn control_plane_mut(&mut self) -> &mut ControlPlane {
        self.control_plane.as_mut().unwrap()
    }

    /// Writes an administrator's kubeconfig that points at the proxy, and returns its path.
    pub(crate) fn write_proxied_kubeconfig(&self) -> Result<PathBuf> {
        self.control_plane().write_kubeconfig(&self.proxy.route_kubeconfig(self.control_plane().kubeconfig()))
    }

    pub(crate) fn spawn_controller(&self, kubeconfig: &std::path::Path, flags: &[&str]) -> Result<Process> {
        Process::start(
            taintsync(&["run"]).args(flags).env("KUBECONFIG", kubeconfig),
            self.control_plane().directory.unique_path("log"),
        )
    }

    /// Starts the controller, and waits until its caches have synced.
    pub(crate) async fn start_controller(&self, flags: &[&str]) -> Result<Process> {
        let mut controller = self.spawn_controller(&self.write_proxied_kubeconfig()?, flags)?;
        controller.wait_for_log("ready").await?;
        Ok(controller)
    }

    pub(crate) async fn run_taintsync(&self, arguments: &[&str], input: &str) -> Result<CommandOutput> {
        let mut command = taintsync(arguments);
        command.env("KUBECONFIG", self.write_proxied_kubeconfig()?);
        run_command(command, input).await
    }

    pub(crate) async fn run_kubectl(&self, arguments: &[&str], input: &str) -> Result<CommandOutput> {
        let mut command = self.control_plane().kubectl().command()?;
        command.env("KUBECONFIG", self.control_plane().write_kubeconfig(&self.control_plane().kubeconfig())?);
        command.env("KUBECACHEDIR", self.control_plane().directory.unique_path("cache")).args(arguments);
        run_command(command, input).await
    }

    pub(crate) async fn apply_all(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        for object in objects {
            self.apply(&object).await?;
        }
        Ok(())
    }

    /// Applies a declaration, waits until it reports `reason`, and returns the message.
    pub(crate) async fn apply_and_wait(&self, object: &Value, reason: &str) -> Result<String> {
        self.apply(object).await?;
        self.wait_for_reason(object, reason).await
    }

    /// Waits until a declaration reports `expected_reason` with all `words` in its message, and returns the message.
    pub(crate) async fn wait_for_message(
        &self,
        declaration: &Value,
        expected_reason: &str,
        words: &[&str],
    ) -> Result<String> {
        wait_until(
            &format!("{} is {expected_reason} with the message parts {words:?}", name(declaration)),
            async || {
                let current = self.get(&path_of(declaration)).await?;
                let message = condition(&current)["message"].as_str().unwrap_or_default();
                let is_match =
                    reason(&current) == Some(expected_reason) && words.iter().all(|word| message.contains(word));
                ensure!(is_match, "the reason is {:?}: {message}", reason(&current));
                Ok(message.to_owned())
            },
        )
        .await
    }

    /// Applies a declaration, and calls [`Self::wait_for_message`].
    pub(crate) async fn apply_and_wait_for_message(
        &self,
        declaration: &Value,
        reason: &str,
        words: &[&str],
    ) -> Result<String> {
        self.apply(declaration).await?;
        self.wait_for_message(declaration, reason, words).await
    }

    /// Whether the server drops a CRD's `selectableFields`, as Kubernetes 1.30 does.
    pub(crate) async fn lacks_selectable_fields(&self) -> Result<bool> {
        Ok(self.get("/version").await?["gitVersion"].as_str().unwrap().starts_with("v1.30."))
    }

    pub(crate) async fn get_node(&self, name: &str) -> Result<Value> {
        self.get(&node_path(name)).await
    }

    pub(crate) async fn get_taints(&self, node: &str) -> Result<Vec<String>> {
        Ok(taints_of(&self.get_node(node).await?))
    }

    /// Waits until a Node has exactly these taints, in this order.
    pub(crate) async fn wait_for_taints(&self, node: &str, taints: &[&str]) -> Result<Value> {
        self.wait_for_object(&node_path(node), |node| taints_of(node) == taints)
            .await
            .with_context(|| format!("expected {taints:?}"))
    }

    /// Waits for an Event about `object`, and returns its type and message.
    pub(crate) async fn wait_for_event(&self, object: &str, reason: &str) -> Result<String> {
        let url = format!("/api/v1/events?fieldSelector=involvedObject.name={object},reason={reason}");
        let events = self.wait_for_object(&url, |list| !list["items"][0].is_null()).await?;
        Ok(format!(
            "{} {}",
            events["items"][0]["type"].as_str().unwrap(),
            events["items"][0]["message"].as_str().unwrap()
        ))
    }

    /// The controller's writes after the first `request_offset` requests, as `VERB path`, except for Events, Leases and
    /// sentinels.
    pub(crate) fn writes_since(&self, request_offset: usize) -> Vec<String> {
        let is_ignored = |request: &RecordedRequest| {
            ["/events", "/leases", "sentinel-"].iter().any(|part| request.path.contains(part))
        };
        let writes = self
            .proxy
            .requests()
            .into_iter()
            .skip(request_offset)
            .filter(|request| request.is_write() && !is_ignored(request));
        writes.map(|request| format!("{} {}", request.verb, request.path)).collect()
    }

    pub(crate) fn request_count(&self) -> usize {
        self.proxy.requests().len()
    }

    pub(crate) async fn create_fleet_namespace(&self) -> Result<()> {
        self.create(&object("v1", "Namespace", "fleet")).await?;
        // Admission reads namespaces from a cache, which may still have the terminating one.
        let probe = in_fleet_namespace(object("v1", "ConfigMap", "probe"));
        wait_until("the namespace admits objects", async || self.dry_run_create(&probe).await.map(drop)).await
    }

    /// Deletes the namespace `fleet`, if it exists, as the namespace controller would: its objects, then its finalizer.
    pub(crate) async fn delete_fleet_namespace(&self) -> Result<()> {
        if self.get(FLEET_NAMESPACE_PATH).await.is_err() {
            return Ok(());
        }
        let namespace = self.delete(FLEET_NAMESPACE_PATH).await?;
        for plural in ["machinedeployments", "machinepools", "machines", "machinesets"] {
            self.delete(&format!("/apis/taintsync.dev/v1beta2/namespaces/fleet/{plural}")).await?;
        }
        self.delete(&format!("{FLEET_NAMESPACE_PATH}/events")).await?;
        let emptied = namespace.with(json!({"spec": {"finalizers": []}}));
        self.send_request(http::Method::PUT, &format!("{FLEET_NAMESPACE_PATH}/finalize"), "application/json", &emptied)
            .await
            .map(drop)
    }

    /// Creates `objects` concurrently.
    pub(crate) async fn create_many(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let creations = objects.into_iter().map(async |object| self.create(&object).await.map(drop));
        futures::stream::iter(creations).buffer_unordered(8).try_collect().await
    }

    /// Waits until every declaration of a kind reports this reason.
    pub(crate) async fn wait_for_all_reasons(&self, plural: &str, expected_reason: &str) -> Result<()> {
        let path = format!("/apis/taintsync.dev/v1beta2/{plural}");
        wait_until(&format!("all {plural} report {expected_reason}"), async || {
            let other = self.list(&path).await?.into_iter().find(|each| reason(each) != Some(expected_reason));
            other.map_or(Ok(()), |other| anyhow::bail!("{} reports {}", name(&other), condition(&other)))
        })
        .await
    }

    /// The requests after the first `request_offset` that have `verb`, and whose path contains `path`.
    pub(crate) fn requests_since(&self, request_offset: usize, verb: &str, path: &str) -> Vec<RecordedRequest> {
        self.proxy.requests().into_iter().skip(request_offset).filter(|request| request.matches(verb, path)).collect()
    }
}
