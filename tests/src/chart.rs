//! The chart, installed by the real helm, and the binary run as its Deployment would run it.

mod alerts;
mod gitops;
mod image;
mod placement;
mod roles;
mod upgrades;

use std::process::Command;

use crate::harness::{cluster_api::*, *};

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/taintsync/deployments/taintsync";
const SECRET: &str = "/api/v1/namespaces/taintsync/secrets/taintsync-tls";

fn deploy_path(part: &str) -> String {
    taintsync_testbed::workspace_root().join("crates/taintsync/deploy").join(part).display().to_string()
}

/// Runs a program on the `PATH`, and returns its output.
async fn run_tool(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(run_command(command, "").await.with_context(|| format!("cannot run {program}"))?.assert_success())
}

async fn run_helm(cluster: &TestCluster, arguments: &[&str]) -> Result<CommandOutput> {
    run_helm_version(Tool::Helm4, cluster, arguments).await
}

async fn run_helm_version(version: Tool, cluster: &TestCluster, arguments: &[&str]) -> Result<CommandOutput> {
    let mut command = version.command()?;
    command
        .env("KUBECONFIG", cluster.control_plane().write_kubeconfig(&cluster.control_plane().kubeconfig())?)
        .env("KUBECACHEDIR", cluster.control_plane().directory.unique_path("cache"));
    command.arg("--namespace=taintsync").args(arguments);
    run_command(command, "").await
}

async fn install_chart(cluster: &TestCluster, values: &[&str]) -> Result<()> {
    run_helm(
        cluster,
        &[&["upgrade", "--install", "taintsync", &deploy_path("chart"), "--set=image.repository=none"], values]
            .concat(),
    )
    .await?
    .assert_success();
    Ok(())
}

async fn start_restricted_cluster() -> Result<TestCluster> {
    let cluster = TestCluster::without_crds().await?;
    cluster
        .create(
            &object("v1", "Namespace", "taintsync").with(labelled("pod-security.kubernetes.io/enforce", "restricted")),
        )
        .await?;
    Ok(cluster)
}

struct Replica {
    process: Process,
    /// A client with the ServiceAccount's token.
    api: ApiClient,
}

impl Replica {
    /// A watch may still expire, since the API server restarts a kind's watch cache when its CRD gets a new CA bundle.
    #[track_caller]
    fn assert_no_warning(&self) {
        let log = self.process.log();
        assert!(!log.contains("WARN"), "{log}");
    }
}

/// A kubeconfig with the token of a ServiceAccount.
async fn get_service_account_kubeconfig(cluster: &TestCluster, namespace: &str, account: &str) -> Result<Value> {
    let url = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
    let token = cluster.send_request(http::Method::POST, &url, "application/json", &json!({"spec": {}})).await?;
    let mut config = cluster.control_plane().kubeconfig();
    config["users"][0]["user"]["token"] = token["status"]["token"].clone();
    config["contexts"][0]["context"]["namespace"] = namespace.into();
    Ok(config)
}

async fn start_replica(cluster: &TestCluster, is_behind_service: bool) -> Result<Replica> {
    start_replica_with(cluster, is_behind_service, |config| {
        let mut command = taintsync(&[]);
        command.env("KUBECONFIG", cluster.control_plane().write_kubeconfig(config)?);
        Ok(command)
    })
    .await
}

/// Runs a program with the Deployment's arguments and its ServiceAccount's token. Only the addresses are changed, to
/// loopback ones.
async fn start_replica_with(
    cluster: &TestCluster,
    is_behind_service: bool,
    program: impl FnOnce(&Value) -> Result<Command>,
) -> Result<Replica> {
    for crd in cluster.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").await? {
        cluster.wait_until_served(&crd).await?;
    }
    let pod = cluster.get(DEPLOYMENT).await?["spec"]["template"]["spec"].take();
    let config =
        get_service_account_kubeconfig(cluster, "taintsync", pod["serviceAccountName"].as_str().unwrap()).await?;

    let service = cluster.get("/api/v1/namespaces/taintsync/services/taintsync").await?;
    let cluster_ip = service["spec"]["clusterIP"].as_str().unwrap();
    let host = if is_behind_service {
        cluster_ip.to_owned()
    } else {
        format!("{}.255", cluster_ip.rsplit_once('.').unwrap().0)
    };
    let arguments = pod["containers"][0]["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|argument| argument.as_str().unwrap().replace("=:", &format!("={host}:")));
    let mut command = program(&config)?;
    command.args(arguments).arg(format!("--webhook-host={host}"));
    let process = Process::start(&command, cluster.control_plane().directory.unique_path("log"))?;
    DiagnosticsClient::from_address(format!("{host}:9440"))?
        .wait_for_response("/readyz", "ok")
        .await
        .with_context(|| process.log())?;
    Ok(Replica { process, api: ApiClient::new(&config).await? })
}

fn in_release_namespace(object: Value) -> Value {
    object.with(in_namespace("taintsync"))
}

async fn wait_for_webhooks(cluster: &TestCluster) -> Result<()> {
    let old = in_release_namespace(machine("old", &[])).with(json!({"apiVersion": "taintsync.dev/v1beta1"}));
    wait_until("conversion works", async || cluster.dry_run_create(&old).await).await?;
    wait_until_true("admission works", async || {
        cluster.dry_run_create(&in_release_namespace(machine("a", &[CONTROL_PLANE]))).await.is_err()
    })
    .await
}

async fn get_ca_bundles(cluster: &TestCluster) -> Result<Vec<Value>> {
    let crd = cluster.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/machinepools.taintsync.dev").await?;
    let validating =
        cluster.get("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/taintsync").await?;
    Ok([&crd["spec"]["conversion"]["webhook"], &validating["webhooks"][0]]
        .map(|hook| hook["clientConfig"]["caBundle"].clone())
        .into())
}

#[tokio::test]
async fn the_default_release_propagates_taints_keeps_its_certificate_and_preserves_nodes_on_uninstall() -> Result<()> {
    let cluster = start_restricted_cluster().await?;
    assert_contains(&run_helm(&cluster, &["template", &deploy_path("chart")]).await?.stderr, "/image/repository");
    install_chart(&cluster, &[]).await?;
    let (mut first, _manager) =
        (start_replica(&cluster, false).await?, cluster.control_plane().start_eviction_controllers()?);
    first.process.wait_for_log("leading").await?;
    // The API server calls the standby.
    let second = start_replica(&cluster, true).await?;
    wait_for_webhooks(&cluster).await?;

    let deployment = cluster.get(DEPLOYMENT).await?;
    assert_eq!(deployment["spec"]["replicas"], 2);
    let own_pod = in_release_namespace(object("v1", "Pod", "controller"))
        .with(deployment["spec"]["template"].clone())
        .with(json!({"spec": {"nodeName": "a"}}));
    cluster.create(&pooled_node("a", "p", &[CONTROL_PLANE])).await?;
    cluster.run_pod(&own_pod).await?;
    cluster.run_pod(&pod("app", "app", "a").with(json!({"spec": {"terminationGracePeriodSeconds": 1}}))).await?;
    cluster.apply_and_wait(&in_release_namespace(machine("a", &["gpu:NoSchedule"])), "Applied").await?;
    let budgets_only = json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}});
    cluster
        .apply_and_wait(&in_release_namespace(pool("p", &["deadly:NoExecute"]).with(budgets_only)), "Applied")
        .await?;
    cluster.delete(&path_of(&in_release_namespace(machine("a", &[])))).await?;
    cluster.wait_for_taints("a", &[CONTROL_PLANE, "deadly:NoExecute"]).await?;
    cluster.wait_for_event("a", "TaintsChanged").await?;
    assert_eq!(cluster.get(&path_of(&own_pod)).await?["metadata"]["deletionTimestamp"], Value::Null);
    for path in [
        "/api/v1/namespaces/taintsync/secrets",
        "/api/v1/namespaces/default/secrets/other",
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/machines.cluster.x-k8s.io",
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/other",
    ] {
        assert_eq!(unwrap_api_error(first.api.get(path).await).code, 403, "{path}");
    }

    let before = (cluster.get(SECRET).await?["data"].take(), get_ca_bundles(&cluster).await?);
    let crd_changes = History::record(&cluster, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions").await?;
    install_chart(&cluster, &["--set=loggingFormat=json"]).await?;
    assert_eq!((cluster.get(SECRET).await?["data"].take(), get_ca_bundles(&cluster).await?), before);
    assert!(
        crd_changes
            .get_events()
            .await?
            .iter()
            .all(|event| event["object"]["spec"]["conversion"].to_string().contains("caBundle"))
    );
    cluster.patch(SECRET, &annotated("taintsync.dev/renew-at", "2020-01-01T00:00:00Z")).await?;
    wait_until_true("a new CA is trusted", async || {
        get_ca_bundles(&cluster).await.unwrap().iter().all(|bundle| !before.1.contains(bundle))
    })
    .await?;
    assert_eq!(cluster.get(SECRET).await?["data"]["previous-ca.crt"], before.0["ca.crt"]);
    first.assert_no_warning();
    second.assert_no_warning();
    // A new process means a new connection, and so the new certificate.
    drop(second);
    let second = start_replica(&cluster, true).await?;
    wait_for_webhooks(&cluster).await?;

    let node = cluster.get_node("a").await?;
    run_helm(&cluster, &["uninstall", "taintsync"]).await?.assert_success();
    drop((first, second));
    assert_eq!(unwrap_api_error(cluster.get(DEPLOYMENT).await).code, 404);
    cluster.get(&path_of(&in_release_namespace(pool("p", &[])))).await?;
    assert_eq!(cluster.get_node("a").await?["spec"], node["spec"]);
    Ok(())
}

#[tokio::test]
async fn each_mode_works_with_the_permissions_that_the_chart_gives_it() -> Result<()> {
    let (cluster, workload) = (start_restricted_cluster().await?, TestCluster::without_crds().await?);
    install_capi_crds(&cluster).await?;
    cluster
        .apply_all([
            capi_cluster(),
            kubeconfig_secret(CLUSTER_NAME, &roles::documented_workload_config(&workload).await?),
        ])
        .await?;
    let set = cluster.apply(&capi_group("MachineSet", "set", &["instead:NoSchedule"])).await?;
    let ours = machine("workload", &["workload:NoSchedule"]).with(json!({"spec": {"clusterName": CLUSTER_NAME}}));
    for (values, declaration) in [
        ("workloadClusters=true,watchNamespace=default", ours),
        ("clusterAPI=beside", capi_machine("beside", &[]).with(annotated("taintsync.dev/taints", "beside:NoSchedule"))),
        ("clusterAPI=instead", capi_machine("instead", &[]).with(owned_by(&set))),
    ] {
        install_chart(&cluster, &["--set", values]).await?;
        let (mut replica, node) = (start_replica(&cluster, true).await?, name(&declaration));
        cluster.apply(&declaration).await?;
        workload.create(&capi_node(node, &[])).await?;
        workload.wait_for_taints(node, &[&format!("{node}:NoSchedule")]).await?;
        if node != "beside" {
            cluster
                .wait_for_object(&path_of(&declaration), |machine| {
                    reason(machine) == Some("Applied") && machine["spec"]["taints"].is_array()
                })
                .await?;
        }
        replica.assert_no_warning();
        replica.process.send_signal("TERM")?;
        replica.process.wait_for_exit().await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_plain_manifests_install_and_the_options_render() -> Result<()> {
    let cluster = start_restricted_cluster().await?;
    let applied = cluster.run_kubectl(&["apply", "--server-side", "-k", &deploy_path("kustomize")], "").await?;
    assert_eq!((applied.code, &*applied.stderr), (0, ""), "no warning from Pod Security either");
    let _replica = start_replica(&cluster, true).await?;
    wait_for_webhooks(&cluster).await?;

    let render = async |values: &str| {
        let yaml = run_helm(
            &cluster,
            &["template", "shard", &deploy_path("chart"), "--set", &format!("image.repository=none,{values}")],
        )
        .await?
        .assert_success();
        anyhow::Ok(serde_saphyr::from_multiple::<Value>(&yaml)?)
    };
    let objects = render("api.certManager=true,prometheusOperator=true,prometheusLabels.release=stack").await?;
    let selected = objects.iter().filter(|object| object["metadata"]["labels"]["release"] == "stack");
    assert_eq!(selected.map(|object| &object["kind"]).collect::<Vec<_>>(), ["PodMonitor", "PrometheusRule"]);
    let injected =
        objects.iter().filter(|object| annotation(object, "cert-manager.io/inject-ca-from") == Some("taintsync/shard"));
    assert_eq!(injected.count(), 5);
    let kinds = |objects: &[Value]| objects.iter().map(|object| object["kind"].to_string()).collect::<String>();
    assert!(
        ["Certificate", "PrometheusRule"].iter().all(|kind| kinds(&objects).contains(kind))
            && !kinds(&objects).contains("Secret")
    );
    assert!(!kinds(&render("api.install=false").await?).contains("CustomResourceDefinition"));
    assert_contains(&format!("{:?}", render("watchFilter=a,clusterAPI=beside").await?), "--watch-filter=a");
    let rejected =
        run_helm(&cluster, &["template", &deploy_path("chart"), "--set=image.repository=none,watchFilter=a"]).await?;
    assert_contains(&rejected.stderr, "watchFilter selects Clusters, so it needs clusterAPI");
    Ok(())
}
