//! The controller, for an embedder's custom kinds.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, CustomResourceExt, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use taintsync_api::{
    Kind, Taints, Target,
    v1beta2::{NodeTaints, Reason},
};
use taintsync_controllers::{Controller, CustomKind, Declared, DeclaresTaints, Report, Reports, Settings};
use tokio::{sync::watch, task::JoinSet};

use super::client;
use crate::harness::{cluster_api::*, *};

const EMBEDDER_STARTUP_TAINT: &str = "example.com/uninitialized:NoSchedule";
const PANIC_LABEL: &str = "example.com/panic";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "example.com", version = "v1", kind = "Host", namespaced)]
struct HostSpec {
    cluster: Option<String>,
    /// The schema allows any text here, so the server stores what cannot be decoded.
    #[schemars(with = "Option<String>")]
    address: Option<std::net::IpAddr>,
    paused: bool,
    #[serde(flatten)]
    node: NodeTaints,
}

impl DeclaresTaints for Host {
    const ROLE: Kind = Kind::Machine;
    const CLUSTER_NAME: Option<&'static str> = Some("/cluster");

    fn declared(self) -> Declared {
        assert!(!self.labels().contains_key(PANIC_LABEL), "a bug in the embedder");
        Declared::by_node_name(self.metadata.name).lists(self.spec.node).paused(self.spec.paused)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "example.com", version = "v1", kind = "HostSet", namespaced)]
struct HostSetSpec {
    hosts: LabelSelector,
    taints: Option<Taints>,
}

impl DeclaresTaints for HostSet {
    const ROLE: Kind = Kind::MachineSet;

    fn declared(self) -> Declared {
        Declared::by_target(Target::Members(self.spec.hosts)).taints(self.spec.taints)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "example.com", version = "v1", kind = "Rack", namespaced)]
struct RackSpec {
    nodes: LabelSelector,
    taints: Option<Taints>,
}

impl DeclaresTaints for Rack {
    const ROLE: Kind = Kind::MachinePool;

    fn declared(self) -> Declared {
        Declared::by_target(Target::Nodes(self.spec.nodes)).taints(self.spec.taints)
    }
}

fn host(name: &str, taints: &[&str]) -> Value {
    object("example.com/v1", "Host", name).with(json!({"spec": {"paused": false, "taints": declared(taints)}}))
}

fn settings() -> Result<Settings> {
    Ok(Settings::for_kinds("default", "example.com", [CustomKind::of::<Host>()])?)
}

/// A controller that runs until this is dropped.
struct RunningController<'a> {
    cluster: &'a TestCluster,
    reports: Reports,
    _task: JoinSet<()>,
}

impl<'a> RunningController<'a> {
    async fn start(cluster: &'a TestCluster, controller: Controller) -> Result<Self> {
        cluster.apply_manifests(&json!(Host::crd()).to_string()).await?;
        let (reports, readiness, mut task) = (controller.reports(), controller.readiness(), JoinSet::new());
        task.spawn(async { controller.run(std::future::pending()).await.unwrap() });
        wait_until_true("it is ready", async || readiness.check().is_ok()).await?;
        Ok(Self { cluster, reports, _task: task })
    }

    /// Applies a Host, and waits until it has a report with this reason.
    async fn apply_and_wait_for_report(&self, host: &Value, reason: Reason) -> Result<Report> {
        // A report is looked up by the metadata alone.
        let stored = self.cluster.apply(host).await?.with(json!({"spec": {"address": null}}));
        let stored: Host = serde_json::from_value(stored)?;
        wait_until(&format!("it reports {reason}"), async || {
            let report = self.reports.get(&stored).context("there is no report")?;
            ensure!(report.reason() == reason, "it is {report:?}");
            Ok(report)
        })
        .await
    }
}

#[tokio::test]
async fn a_node_is_shared_with_a_taintsync_pool_and_supports_lifting_and_freezing() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let _taintsync = cluster.start_controller(&[]).await?;
    let embedded = RunningController::start(&cluster, Controller::new(client(&cluster).await?, settings()?)).await?;
    cluster.create(&pooled_node("a", "p", &[STARTUP, EMBEDDER_STARTUP_TAINT])).await?;
    cluster.apply_and_wait(&pool("p", &["pool:NoSchedule", "both:NoSchedule"]), "Applied").await?;
    assert_eq!(cluster.get_taints("a").await?, [EMBEDDER_STARTUP_TAINT, "pool:NoSchedule", "both:NoSchedule"]);

    let lift = json!({"spec": {"lift": [{"key": "new", "when": {"nodeSelector": {"matchLabels": {"ok": "yes"}}}}]}});
    let full = host("a", &["host:NoSchedule", "both:NoSchedule", "once new:NoSchedule"]).with(lift);
    let mut node_ref = None;
    embedded.apply_and_wait_for_report(&full, Reason::Applied).await?.set_node_ref(&mut node_ref);
    assert_eq!(node_ref.context("no nodeRef")?.name, "a");
    let all = ["pool:NoSchedule", "both:NoSchedule", "host:NoSchedule"];
    assert_eq!(cluster.get_taints("a").await?, [&all[..], &["new:NoSchedule"]].concat());
    cluster.patch(&node_path("a"), &labelled("ok", "yes")).await?;
    cluster.wait_for_taints("a", &all).await?;

    for (frozen, reason, message) in [
        (host("a", &[]).with(json!({"spec": {"paused": true}})), Reason::Paused, "Host.example.com/a is paused"),
        (host("a", &[]).with(json!({"spec": {"address": "none"}})), Reason::Invalid, "invalid IP address"),
        (host("a", &["example.com/pending:NoSchedule"]), Reason::Invalid, "taints[0].key: the controller manages"),
        (host("a", &[CONTROL_PLANE]), Reason::Invalid, "is invalid: taints[0].key: node-role"),
    ] {
        assert_contains(embedded.apply_and_wait_for_report(&frozen, reason).await?.message(), message);
        assert_eq!(cluster.get_taints("a").await?, all);
    }
    embedded.apply_and_wait_for_report(&host("a", &[]), Reason::Applied).await?;
    assert_eq!(cluster.get_taints("a").await?, all[..2]);

    cluster.create(&object("v1", "Namespace", "other")).await?;
    for (rejected, reason, ending) in [
        (host("b", &[]).with(in_namespace("other")), Reason::NamespaceNotTrusted, "move it there"),
        (
            host("c", &[]).with(json!({"spec": {"cluster": "far"}})),
            Reason::ClusterUnreachable,
            "runs without Settings::workload_clusters",
        ),
        (host("d", &[]), Reason::WaitingForNode, "there is no Node d"),
    ] {
        let report = embedded.apply_and_wait_for_report(&rejected, reason).await?;
        assert!(report.message().ends_with(ending), "{report:?}");
    }
    assert_eq!(cluster.writes_since(0).iter().find(|write| write.contains("/hosts")), None);
    Ok(())
}

#[tokio::test]
async fn the_controller_writes_and_reports_only_while_the_embedder_is_leader() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    let missing = Controller::new(client(&cluster).await?, settings()?).run(std::future::pending()).await.unwrap_err();
    assert_eq!(missing.to_string(), "the CRD hosts.example.com is not installed, or does not serve example.com/v1");

    cluster.apply_manifests(&json!(Host::crd()).to_string()).await?;
    cluster.create(&node("a", &[])).await?;
    let stored: Host = serde_json::from_value(cluster.apply(&host("a", &["gpu:NoSchedule"])).await?)?;
    let (leading, signal) = watch::channel(false);
    let controller = Controller::new(client(&cluster).await?, settings()?).led_by(signal);
    let readiness = controller.readiness();
    let embedded = RunningController::start(&cluster, controller).await?;
    let mut changes = embedded.reports.changes::<Host>();
    assert_eq!((embedded.reports.get(&stored), cluster.writes_since(0)), (None, Vec::new()));

    leading.send(true)?;
    embedded.apply_and_wait_for_report(&host("a", &["gpu:NoSchedule"]), Reason::Applied).await?;
    assert_eq!(cluster.get_taints("a").await?, ["gpu:NoSchedule"]);
    assert_eq!(changes.next().await.context("the stream ended")?.name, "a");
    let mut edited = stored.clone();
    edited.metadata.generation = Some(2);
    assert_eq!(embedded.reports.get(&edited), None);

    drop(leading);
    wait_until_true("the report is withdrawn", async || embedded.reports.get(&stored).is_none()).await?;
    assert_eq!(readiness.check(), Ok(()));
    drop(embedded);
    wait_until_true("it is no longer ready", async || readiness.check() == Err("the controller has stopped".into()))
        .await
}

#[tokio::test]
async fn a_workload_cluster_gets_the_embedders_policy_and_is_cleaned_up() -> Result<()> {
    let (management, workload) = (TestCluster::without_crds().await?, TestCluster::without_crds().await?);
    management.apply(&kubeconfig_secret(CLUSTER_NAME, &workload.control_plane().kubeconfig())).await?;
    workload.create(&node("a", &[EMBEDDER_STARTUP_TAINT])).await?;
    let mut settings = settings()?;
    settings.workload_clusters = true;
    let start = async || {
        RunningController::start(&management, Controller::new(client(&management).await?, settings.clone())).await
    };
    let far = host("a", &["gpu:NoSchedule"]).with(json!({"spec": {"cluster": CLUSTER_NAME}}));

    let embedded = start().await?;
    embedded.apply_and_wait_for_report(&far, Reason::Applied).await?;
    assert_eq!(workload.get_taints("a").await?, ["gpu:NoSchedule"]);
    workload
        .get("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/node-annotations.example.com")
        .await?;
    let undecodable = far.clone().with(json!({"spec": {"address": "none"}}));
    assert_eq!(embedded.apply_and_wait_for_report(&undecodable, Reason::Invalid).await?.nodes(), Some(1));
    assert_eq!(workload.get_taints("a").await?, ["gpu:NoSchedule"]);

    drop(embedded);
    management.delete(&path_of(&far)).await?;
    let _embedded = start().await?;
    workload.wait_for_taints("a", &[]).await.map(drop)
}

#[tokio::test]
async fn custom_set_and_pool_kinds_select_nodes_with_the_built_in_precedence() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    for crd in [HostSet::crd(), Rack::crd()] {
        cluster.apply_manifests(&json!(crd).to_string()).await?;
    }
    let group = |kind, field: &str, taint| {
        let spec = json!({field: {"matchLabels": {"pool": "p"}}, "taints": declared(&[taint])});
        object("example.com/v1", kind, "g").with(json!({"spec": spec}))
    };
    let (set, rack) =
        (group("HostSet", "hosts", "team=set:NoSchedule"), group("Rack", "nodes", "team=rack:NoSchedule"));
    cluster.apply_all([pooled_node("a", "p", &[]), pooled_node("b", "p", &[]), set, rack.clone()]).await?;
    let kinds = [CustomKind::of::<Host>(), CustomKind::of::<HostSet>(), CustomKind::of::<Rack>()];
    let settings = Settings::for_kinds("default", "example.com", kinds)?;
    let embedded = RunningController::start(&cluster, Controller::new(client(&cluster).await?, settings)).await?;
    cluster.wait_for_taints("a", &["team=rack:NoSchedule"]).await?;

    embedded
        .apply_and_wait_for_report(&host("a", &["own:NoSchedule"]).with(labelled("pool", "p")), Reason::Applied)
        .await?;
    assert_eq!(cluster.get_taints("a").await?, ["team=set:NoSchedule", "own:NoSchedule"]);
    cluster.wait_for_taints("b", &["team=rack:NoSchedule"]).await?;
    cluster.delete(&path_of(&rack)).await?;
    cluster.wait_for_taints("b", &[]).await?;
    assert_eq!(cluster.get_taints("a").await?, ["team=set:NoSchedule", "own:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_panic_in_declared_makes_only_that_object_invalid() -> Result<()> {
    let cluster = TestCluster::without_crds().await?;
    let controller = Controller::new(client(&cluster).await?, settings()?);
    let readiness = controller.readiness();
    let embedded = RunningController::start(&cluster, controller).await?;
    cluster.apply_all([node("a", &[]), node("b", &[])]).await?;
    embedded.apply_and_wait_for_report(&host("a", &["gpu:NoSchedule"]), Reason::Applied).await?;

    let panicking = host("a", &[]).with(labelled(PANIC_LABEL, "true"));
    let report = embedded.apply_and_wait_for_report(&panicking, Reason::Invalid).await?;
    assert_contains(report.message(), "declared() panicked: a bug in the embedder");
    embedded.apply_and_wait_for_report(&host("b", &["gpu:NoSchedule"]), Reason::Applied).await?;
    assert_eq!(cluster.get_taints("a").await?, ["gpu:NoSchedule"]);
    assert_eq!(readiness.check(), Ok(()));

    embedded.apply_and_wait_for_report(&host("a", &["fixed:NoSchedule"]), Reason::Applied).await?;
    assert_eq!(cluster.get_taints("a").await?, ["fixed:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn a_cluster_whose_task_panics_restarts_with_backoff_and_delays_no_other() -> Result<()> {
    let (management, workload) = (TestCluster::without_crds().await?, TestCluster::without_crds().await?);
    management.apply_all([kubeconfig_secret(CLUSTER_NAME, &workload.control_plane().kubeconfig())]).await?;
    management.create(&node("near", &[])).await?;
    workload.create(&node("far", &[])).await?;

    // Only the management cluster's task patches Nodes through this client.
    let (is_broken, panic_times) = (Arc::new(AtomicBool::new(true)), Arc::new(Mutex::new(Vec::new())));
    let captured = (client(&management).await?, is_broken.clone(), panic_times.clone());
    let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let (client, is_broken, panic_times) = captured.clone();
        async move {
            if request.method() == "PATCH" && is_broken.load(Ordering::SeqCst) {
                panic_times.lock().unwrap().push(Instant::now());
                panic!("a bug in the client");
            }
            client.send(request).await
        }
    });
    let mut settings = settings()?;
    settings.workload_clusters = true;
    let controller = Controller::new(kube::Client::new(service, "default"), settings);
    let readiness = controller.readiness();
    let embedded = RunningController::start(&management, controller).await?;

    let near = host("near", &["gpu:NoSchedule"]);
    management.apply(&near).await?;
    wait_until_true("readiness reports the panic", async || {
        readiness.check().is_err_and(|cause| cause.contains("panicked: a bug in the client"))
    })
    .await?;
    let far = host("far", &["gpu:NoSchedule"]).with(json!({"spec": {"cluster": CLUSTER_NAME}}));
    embedded.apply_and_wait_for_report(&far, Reason::Applied).await?;
    assert_eq!(workload.get_taints("far").await?, ["gpu:NoSchedule"]);

    wait_until_true("the task has restarted four times", async || panic_times.lock().unwrap().len() >= 5).await?;
    let times = panic_times.lock().unwrap().clone();
    assert!((times[4] - times[0]).as_millis() >= 700, "there is no backoff between the restarts");
    is_broken.store(false, Ordering::SeqCst);
    embedded.apply_and_wait_for_report(&near, Reason::Applied).await?;
    assert_eq!(management.get_taints("near").await?, ["gpu:NoSchedule"]);
    wait_until_true("it is ready again", async || readiness.check().is_ok()).await
}
