//! A control plane with many Nodes, and a watch that timestamps each change to their taints.

use std::{
    cell::Cell,
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{TryFutureExt, TryStreamExt};
use http::{Request, header};
use serde_json::{Value, json};
use taintsync_api::names::STARTUP_TAINT;
use taintsync_core::model::{Name, NodeView};
use taintsync_testbed::{
    ApiClient, ControlPlane, Process, Proxy,
    cluster_api::{self, CLUSTER_NAME, capi_group, capi_machine, owned_by, provider_id},
    objects::{
        MergePatch, NODES, annotated, declared, group, labelled, machine, node_path, path_of, pooled_node, taint,
    },
    start_latency_proxy,
};
use tokio::{sync::watch, task::JoinSet};

use super::measure::run_concurrently;
use crate::program::Program;

const ROUND_TRIP: Duration = Duration::from_millis(20);
pub(super) const STARTUP: &str = "taintsync.dev/uninitialized:NoSchedule";
/// The [`removal_key`] of the startup taint.
pub(super) const STARTUP_REMOVED: &str = "taintsync.dev/uninitialized=-";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeclarationMode {
    Pools,
    Deployment,
    Instead,
    Beside,
}

#[derive(Clone, Copy)]
pub(super) struct ClusterSpec {
    pub(super) nodes: usize,
    /// The number of Machines in no group. They have no Nodes, which shortens the setup.
    pub(super) other_machines: usize,
    pub(super) groups: usize,
    pub(super) taints: usize,
    pub(super) declared: DeclarationMode,
    pub(super) has_latency: bool,
    /// Whether each change has a new taint key, rather than only a new value.
    pub(super) changes_key: bool,
}

/// For each benchmark taint's `key=value`, and for its [`removal_key`], the Nodes on which it was observed, and when.
type Observations = HashMap<String, Vec<(Name, Instant)>>;

pub(super) struct BenchmarkCluster<'a> {
    pub(super) program: &'a Program,
    pub(super) spec: ClusterSpec,
    pub(super) control_plane: ControlPlane,
    pub(super) api: ApiClient,
    /// The kubeconfig of the controller and the direct patches, including any added latency.
    pub(super) config: Value,
    direct_client: ApiClient,
    last_value: Cell<usize>,
    observations: watch::Receiver<Observations>,
    _watcher: JoinSet<Result<()>>,
}

/// The key of [`Observations`] under which the removal of the taint `pair` is recorded.
pub(super) fn removal_key(pair: &str) -> String {
    format!("{pair}-")
}

pub(super) fn node_name(index: usize) -> String {
    format!("node-{index}")
}

/// A Node with 50 images, which is about 10 kB.
pub(super) fn realistic_node(name: &str, pool: &str, taints: &[&str]) -> Value {
    let image = |index: u64| {
        let repository = format!("registry.example/team/service-{index}");
        json!({"names": [format!("{repository}@sha256:{index:064x}"), format!("{repository}:v1.{index}")], "sizeBytes": index << 20})
    };
    let labels = [
        "kubernetes.io/arch",
        "kubernetes.io/os",
        "topology.kubernetes.io/zone",
        "topology.kubernetes.io/region",
        "node.kubernetes.io/instance-type",
    ];
    let node =
        labels.into_iter().fold(pooled_node(name, pool, taints), |node, label| node.with(labelled(label, "value")));
    node.with(labelled("kubernetes.io/hostname", name))
        .with(annotated("node.alpha.kubernetes.io/ttl", "0"))
        .with(json!({"spec": {"providerID": provider_id(name)}, "status": {"images": (1..=50).map(image).collect::<Vec<_>>()}}))
}

impl<'a> BenchmarkCluster<'a> {
    pub(super) async fn new(program: &'a Program, spec: ClusterSpec) -> Result<Self> {
        let control_plane = program.start_control_plane().await?;
        let (api, mut config) = (control_plane.admin_client().await?, control_plane.kubeconfig());
        if spec.has_latency {
            config["clusters"][0]["cluster"]["server"] =
                format!("https://127.0.0.1:{}", start_latency_proxy(control_plane.port(), ROUND_TRIP)?).into();
        }
        let node = |index| realistic_node(&node_name(index), &format!("group-{}", index % spec.groups), &[]);
        run_concurrently(spec.nodes, 8, async |index| api.create(&node(index)).await).await?;
        let other = |index| machine(&format!("other-{index}"), &[]);
        run_concurrently(spec.other_machines, 8, async |index| api.create(&other(index)).await).await?;
        let (sender, observations) = watch::channel(Observations::new());
        let mut watcher = JoinSet::new();
        let watching = watch_nodes(api.clone(), api.get_resource_version(NODES).await?, sender);
        watcher.spawn(watching.inspect_err(|error| eprintln!("the watch on Nodes failed: {error:#}")));
        let direct_client = ApiClient::new(&config).await?;
        let cluster = Self {
            program,
            spec,
            control_plane,
            api,
            config,
            direct_client,
            last_value: 0.into(),
            observations,
            _watcher: watcher,
        };
        cluster.add_members().await?;
        Ok(cluster)
    }

    async fn add_members(&self) -> Result<()> {
        let Self { api, spec, .. } = self;
        if matches!(spec.declared, DeclarationMode::Instead | DeclarationMode::Beside) {
            cluster_api::install_capi_crds(api).await?;
            api.apply(&cluster_api::capi_cluster()).await?;
            api.apply(&cluster_api::kubeconfig_secret(CLUSTER_NAME, &self.config)).await?;
        }
        let set = match spec.declared {
            DeclarationMode::Pools => return Ok(()),
            DeclarationMode::Deployment => group("MachineSet", "group-0", &[]).with(labelled("pool", "group-0")),
            _ => capi_group("MachineSet", "set", &[])
                .with(owned_by(&api.apply(&capi_group("MachineDeployment", "group-0", &[])).await?)),
        };
        let set = api.apply(&set).await?;
        run_concurrently(spec.nodes, 8, async |index| {
            api.create(&self.machine(&node_name(index)).with(owned_by(&set))).await
        })
        .await
    }

    pub(super) fn machine(&self, node: &str) -> Value {
        let machine = if self.spec.declared == DeclarationMode::Deployment {
            machine(node, &[])
        } else {
            capi_machine(node, &[])
        };
        machine.with(labelled("pool", "group-0"))
    }

    pub(super) async fn start_controller(&self) -> Result<Process> {
        let mode = match self.spec.declared {
            DeclarationMode::Pools | DeclarationMode::Deployment => "--cluster-api=off",
            DeclarationMode::Instead => "--cluster-api=instead",
            DeclarationMode::Beside => "--cluster-api=beside",
        };
        self.program.start_controller(&self.control_plane, &self.config, &[mode]).await
    }

    /// Starts the controller, with no flags, behind a proxy that records its requests.
    pub(super) async fn start_proxied_controller(&self) -> Result<(Proxy, Process)> {
        let proxy = Proxy::start(&self.control_plane).await?;
        let kubeconfig = proxy.route_kubeconfig(self.control_plane.kubeconfig());
        Ok((proxy, self.program.start_controller(&self.control_plane, &kubeconfig, &[]).await?))
    }

    /// Returns a `key=value` that has not been used.
    pub(super) fn unique_pair(&self, key: &str) -> String {
        self.last_value.update(|last| last + 1);
        let number = self.last_value.get();
        if self.spec.changes_key { format!("{key}-{number}=mark") } else { format!("{key}=mark{number}") }
    }

    fn taints(&self, pair: &str) -> Vec<String> {
        let others = (1..self.spec.taints).map(|index| format!("example.com/other-{index}=true:NoSchedule"));
        others.chain([format!("{pair}:NoSchedule")]).collect()
    }

    pub(super) fn group(&self, index: usize) -> Value {
        let name = format!("group-{index}");
        match self.spec.declared {
            DeclarationMode::Pools => group("MachinePool", &name, &[]),
            DeclarationMode::Deployment => group("MachineDeployment", &name, &[]),
            DeclarationMode::Instead | DeclarationMode::Beside => capi_group("MachineDeployment", &name, &[]),
        }
    }

    /// Declares the taint for every Node.
    pub(super) async fn declare_taint(&self, pair: &str) -> Result<()> {
        let taints = self.taints(pair);
        if self.spec.declared == DeclarationMode::Beside {
            // Cluster API would copy the annotation to each Machine, so that is part of the measured time.
            let patch = annotated("taintsync.dev/taints", taints.join(","));
            return run_concurrently(self.spec.nodes, 8, async |index| {
                self.api.patch(&path_of(&self.machine(&node_name(index))), &patch).await
            })
            .await;
        }
        let template = json!({"spec": {"template": {"spec": {"taints": declared(&taints.iter().map(String::as_str).collect::<Vec<_>>())}}}});
        run_concurrently(self.spec.groups, 8, async |index| {
            self.api.apply(&self.group(index).with(template.clone())).await
        })
        .await
    }

    /// Sends one unconditional JSON Patch, and requests only metadata in the response.
    pub(super) async fn patch_node(&self, node: &str, pair: &str) -> Result<()> {
        self.patch_node_with_client(&self.direct_client, node, pair).await
    }

    pub(super) async fn patch_node_with_client(&self, api: &ApiClient, node: &str, pair: &str) -> Result<()> {
        let taints: Vec<_> = self.taints(pair).iter().map(|text| taint(text)).collect();
        // `fieldValidation=Ignore` saves the API server a second decoding pass. The controller sets it too.
        let request = Request::patch(format!("{}?fieldValidation=Ignore", node_path(node)))
            .header(header::CONTENT_TYPE, "application/json-patch+json")
            .header(header::ACCEPT, "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1")
            .body(json!([{"op": "add", "path": "/spec/taints", "value": taints}]).to_string().into())?;
        Ok(api.client.request_text(request).await.map(drop)?)
    }

    pub(super) fn observed_count(&self, pair: &str) -> usize {
        self.observations.borrow().get(pair).map_or(0, Vec::len)
    }

    /// Waits until `count` Nodes have had the taint `pair`, and returns when the last was observed.
    pub(super) async fn wait_for_count(&self, pair: &str, count: usize) -> Result<Instant> {
        self.wait_for_observation(pair, |seen| seen.get(count - 1)).await
    }

    /// Waits until `node` gets the taint `pair` after `since`, and returns when that was observed.
    pub(super) async fn wait_for_node(&self, node: &str, pair: &str, since: Instant) -> Result<Instant> {
        self.wait_for_observation(pair, |seen| {
            seen.iter().rev().take_while(|(_, at)| *at > since).find(|(name, _)| **name == *node)
        })
        .await
    }

    async fn wait_for_observation(
        &self,
        pair: &str,
        select: impl Fn(&[(Name, Instant)]) -> Option<&(Name, Instant)>,
    ) -> Result<Instant> {
        let (mut observations, mut found) = (self.observations.clone(), None);
        let arrival = observations.wait_for(|observations| {
            found = observations.get(pair).and_then(|seen| select(seen)).map(|(_, at)| *at);
            found.is_some()
        });
        drop(tokio::time::timeout(Duration::from_mins(5), arrival).await);
        found.with_context(|| format!("timed out waiting for the taint {pair}"))
    }
}

async fn watch_nodes(api: ApiClient, mut version: String, observations: watch::Sender<Observations>) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Event {
        object: NodeView,
    }
    let mut lines = api.watch_from(NODES, &version).await?;
    let mut current = HashMap::<_, Vec<String>>::new();
    loop {
        // The server ends a watch that falls behind.
        let Some(line) = lines.try_next().await? else {
            lines = api.watch_from(NODES, &version).await?;
            continue;
        };
        let (node, now) = (serde_json::from_str::<Event>(&line)?.object, Instant::now());
        version = node.resource_version.to_string();
        let marked =
            node.managed.taints.iter().filter(|taint| taint.value.starts_with("mark") || *taint.key == *STARTUP_TAINT);
        let pairs: Vec<_> = marked.map(|taint| format!("{}={}", taint.key, taint.value)).collect();
        let before = current.insert(node.name.clone(), pairs.clone()).unwrap_or_default();
        let removed = before.iter().filter(|pair| !pairs.contains(pair)).map(|pair| removal_key(pair));
        for pair in pairs.iter().filter(|pair| !before.contains(pair)).cloned().chain(removed) {
            observations
                .send_modify(|observations| observations.entry(pair).or_default().push((node.name.clone(), now)));
        }
    }
}
