//! Admission and conversion, through the API server and straight over TLS.

use taintsync_api::reserved::OUT_OF_SERVICE;
use taintsync_testbed::TlsIdentity;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::*;

/// A cluster whose API server calls the webhooks.
pub(crate) struct WebhookCluster {
    pub(crate) cluster: TestCluster,
    controller: Process,
}

/// Starts the controller with its webhooks. Returns the process, its TLS identity and its port.
async fn start_webhook_server(
    cluster: &TestCluster,
    directory: &TempDirectory,
    flags: &[&str],
) -> Result<(Process, TlsIdentity, u16)> {
    let (identity, port) = (TlsIdentity::new()?, find_free_port()?);
    identity.write_files(directory)?;
    let own = [format!("--webhook-port={port}"), format!("--webhook-cert-dir={}", directory.path().display())];
    Ok((
        cluster.start_controller(&[&[&*own[0], &own[1], "--webhook-host=127.0.0.1"], flags].concat()).await?,
        identity,
        port,
    ))
}

impl WebhookCluster {
    pub(crate) async fn start(flags: &[&str]) -> Result<Self> {
        Self::on(TestCluster::disposable().await?, flags).await
    }

    async fn on(cluster: TestCluster, flags: &[&str]) -> Result<Self> {
        let directory = &cluster.control_plane().directory;
        let (controller, identity, port) = start_webhook_server(&cluster, directory, flags).await?;
        let (url, ca) = (format!("https://127.0.0.1:{port}"), directory.write("ca.crt", identity.ca)?);
        cluster
            .apply_manifests(
                &cluster
                    .run_taintsync(&["manifests", "--webhook-url", &url, "--ca-file", ca.to_str().unwrap()], "")
                    .await?
                    .assert_success(),
            )
            .await?;
        wait_until_true("admission is called", async || {
            cluster.dry_run_create(&machine("a", &[CONTROL_PLANE])).await.is_err()
        })
        .await?;
        Ok(Self { cluster, controller })
    }
}

#[tokio::test]
async fn an_old_client_changes_each_kind_without_losing_taints_and_the_new_version_needs_no_webhook() -> Result<()> {
    let WebhookCluster { cluster, controller } = WebhookCluster::start(&[]).await?;
    cluster.create(&pooled_node("a", "a", &[])).await?;
    let lists =
        json!({"absentTaints": [{"key": "theirs"}], "lift": [{"key": "driver", "when": {"nodeCondition": "Up"}}]});
    let rollout = json!({"spec": {"rollout": {"maxEvictingNodes": 3}}});
    let extra = json!({"spec": {"template": {"spec": lists}}}).with(rollout.clone());
    let groups = ["MachineSet", "MachineDeployment", "MachinePool"]
        .map(|kind| group(kind, "a", &["gpu:NoSchedule"]).with(extra.clone()));
    let objects =
        [&groups[..], &[machine("a", &["gpu:NoSchedule"]).with(json!({"spec": lists})).with(rollout)]].concat();
    for object in &objects {
        cluster.apply_and_wait(object, "Applied").await?;
        cluster.wait_until_idle().await?;
        let (stored, old_path) = (cluster.get(&path_of(object)).await?, path_of(object).replace("v1beta2", "v1beta1"));
        let old = wait_until("v1beta1 is served", async || cluster.get(&old_path).await).await?;
        assert!(!old["spec"].to_string().contains("gpu"));
        assert_eq!(old["status"]["v1beta2"]["conditions"], stored["status"]["conditions"]);
        assert!(
            old["kind"] != "Machine"
                || old["status"]["nodeRef"] == json!({"apiVersion": "v1", "kind": "Node", "name": "a"})
        );
        cluster
            .send_request(http::Method::PUT, &old_path, "application/json", &old.with(labelled("seen", "yes")))
            .await?;
        let now = cluster.get(&path_of(object)).await?;
        assert_eq!((&now["spec"], &now["status"]), (&object["spec"], &stored["status"]));
        assert_eq!(
            (&now["metadata"]["labels"]["seen"], &now["metadata"]["annotations"]),
            (&json!("yes"), &Value::Null)
        );
        let damaged = cluster.patch(&old_path, &annotated("cluster.x-k8s.io/conversion-data", "{")).await;
        assert_contains(&unwrap_api_error(damaged).message, "is not a JSON object");
    }

    drop(controller);
    let _without_webhooks = cluster.start_controller(&[]).await?;
    for object in &objects {
        assert_eq!(cluster.list(&collection_of(object)).await?.len(), 1);
        cluster.delete(&path_of(object)).await?;
    }
    cluster.apply_and_wait(&machine("a", &["new:NoSchedule"]), "Applied").await.map(drop)
}

#[tokio::test]
async fn kubectl_prints_every_error_and_warns_about_what_is_not_paced() -> Result<()> {
    let WebhookCluster { cluster, controller: _controller } = WebhookCluster::start(&[]).await?;
    let apply = async |object: Value| cluster.run_kubectl(&["apply", "-f", "-"], &object.to_string()).await;
    let two = machine("a", &[CONTROL_PLANE, &CONTROL_PLANE.replace("NoSchedule", "NoExecute")]);
    let status = unwrap_api_error(cluster.create(&two).await);
    assert_eq!(
        (status.code, cause_fields(&status)),
        (422, vec!["spec.taints[0].key".into(), "spec.taints[1].key".into()])
    );
    insta::assert_snapshot!(apply(two).await?.stderr);

    let immediate = json!({"spec": {"rollout": {"strategy": "Immediate"}}});
    for (object, warning) in [
        (machine("a", &["x:NoExecute"]), None),
        (machine("b", &["x:NoExecute"]).with(immediate.clone()), Some(("x", "the rollout is Immediate"))),
        (machine("b", &["x:NoExecute", "y:NoSchedule"]).with(immediate.clone()), None),
        (pool("repair", &[&format!("{OUT_OF_SERVICE}:NoExecute")]), Some((OUT_OF_SERVICE, "this key is never paced"))),
        (pool("budgets", &["x:NoExecute"]).with(json!({"spec": {"rollout": {"strategy": "BudgetsOnly"}}})), None),
        (pool("paced", &["x:NoExecute"]), None),
        (pool("immediate", &["x:NoExecute"]).with(immediate), Some(("x", "the rollout is Immediate"))),
    ] {
        let output = apply(object).await?;
        let expected = warning.map(|(key, why)| {
            format!("Warning: {key}:NoExecute deletes Pods at once, regardless of their PodDisruptionBudgets: {why}\n")
        });
        assert_eq!((output.code, output.stderr), (0, expected.unwrap_or_default()));
    }
    Ok(())
}

#[tokio::test]
async fn the_gate_rejects_new_taints_and_stored_objects_can_still_be_updated_and_deleted() -> Result<()> {
    let cluster = TestCluster::disposable().await?;
    let finalizer = json!({"metadata": {"finalizers": ["example.com/keep"]}});
    let (valid, invalid) = (machine("a", &["x:NoSchedule", "y:NoSchedule"]), machine("b", &[CONTROL_PLANE]));
    cluster.apply_all([valid.clone(), invalid.clone()]).await?;
    let WebhookCluster { cluster, controller: _controller } =
        WebhookCluster::on(cluster, &["--feature-gates=MachineTaintPropagation=false"]).await?;
    for rejected in
        [machine("a", &["x=1:NoSchedule"]), machine("new", &["x:NoSchedule"]), pool("new", &["x:NoSchedule"])]
    {
        assert_contains(
            &unwrap_api_error(cluster.apply(&rejected).await).message,
            "taints[0]: taints cannot be added or changed while the feature gate",
        );
    }
    let lifting = machine("new", &[]).with(json!({"spec": {"lift": [{"key": "x", "when": {"nodeCondition": "Up"}}]}}));
    assert_contains(
        &unwrap_api_error(cluster.apply(&lifting).await).message,
        "spec.lift[0]: taints cannot be added or changed",
    );
    cluster.apply_all([machine("a", &["y:NoSchedule"]), machine("plain", &[])]).await?;
    for path in [path_of(&valid), path_of(&invalid)] {
        cluster.patch(&path, &finalizer.clone().with(labelled("a", "b"))).await?;
        cluster.delete(&path).await?;
        cluster.patch(&path, &json!({"metadata": {"finalizers": null}})).await?;
        assert_eq!(unwrap_api_error(cluster.get(&path).await).code, 404);
    }
    Ok(())
}

#[tokio::test]
async fn malformed_requests_get_an_error_response_and_a_slow_client_blocks_nothing() -> Result<()> {
    let (cluster, directory) = (TestCluster::new().await?, TempDirectory::new()?);
    let (_controller, identity, port) = start_webhook_server(&cluster, &directory, &[]).await?;
    let mut silent = TcpStream::connect(("127.0.0.1", port)).await?;
    silent.write_all(&[0x16, 0x03]).await?;

    let api = ApiClient::new(&identity.client_config(port)).await?;
    let post =
        async |path: &str, body: Value| api.send_request(http::Method::POST, path, "application/json", &body).await;
    for path in ["/validate", "/convert"] {
        for body in [Value::Null, json!("text"), json!({"request": null}), json!({"request": {"uid": 1}})] {
            let status = unwrap_api_error(post(path, body).await);
            assert_eq!(status.code, 400);
            assert_contains(&status.message, "this is not a review");
        }
    }
    let broken = |field: &str| machine("a", &[]).with(json!({field: 7}));
    for (object, field) in
        [(Value::Null, "kind"), (json!([1]), "kind"), (broken("spec"), "spec"), (broken("apiVersion"), "metadata")]
    {
        let reply =
            post("/validate", json!({"request": {"uid": "u", "object": object, "oldObject": 1}})).await?["response"]
                .take();
        assert_eq!(
            (&reply["uid"], &reply["allowed"], &reply["status"]["details"]["causes"][0]["field"]),
            (&json!("u"), &json!(false), &json!(field))
        );
    }
    let reply = post("/convert", json!({"request": {"uid": "u", "desiredAPIVersion": "v9", "objects": [1]}})).await?;
    assert_contains(&reply["response"]["result"].to_string(), "cannot convert");

    // Only the header claims the size, so the answer cannot have waited for the body.
    for (path, limit) in
        [("/validate", taintsync_webhooks::ADMISSION_LIMIT), ("/convert", taintsync_webhooks::CONVERSION_LIMIT)]
    {
        let mut stream = tls::connect(&identity, port).await?;
        stream
            .write_all(format!("POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", limit + 1).as_bytes())
            .await?;
        let mut head = [0; 12];
        stream.read_exact(&mut head).await?;
        assert_eq!(&head, b"HTTP/1.1 413");
    }
    let closed = tokio::time::timeout(std::time::Duration::from_mins(1), silent.read(&mut [0])).await?;
    assert_eq!(closed.unwrap_or(0), 0, "a handshake that never ends is dropped");
    Ok(())
}

#[tokio::test]
async fn a_new_certificate_is_served_as_soon_as_both_its_files_are_there() -> Result<()> {
    let (cluster, directory) = (TestCluster::new().await?, TempDirectory::new()?);
    let (_controller, old, port) = start_webhook_server(&cluster, &directory, &[]).await?;
    let new = TlsIdentity::new()?;
    directory.write("tls.crt", &new.certificate)?;
    tls::connect(&old, port).await?;
    new.write_files(&directory)?;
    tls::connect(&new, port).await?;
    assert_contains(&tls::connect(&old, port).await.unwrap_err().to_string(), "invalid peer certificate");
    Ok(())
}

mod tls {
    use tokio_rustls::{
        TlsConnector,
        client::TlsStream,
        rustls::{
            ClientConfig, RootCertStore,
            pki_types::{CertificateDer, pem::PemObject},
        },
    };

    use super::*;

    pub(super) async fn connect(identity: &TlsIdentity, port: u16) -> Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(identity.ca.as_bytes())?)?;
        #[allow(deprecated, reason = "ring is the only provider here")]
        let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        Ok(TlsConnector::from(std::sync::Arc::new(config)).connect("127.0.0.1".try_into()?, stream).await?)
    }
}
