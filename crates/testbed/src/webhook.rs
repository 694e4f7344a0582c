//! A real validating admission webhook that hangs.

use std::sync::Arc;

use anyhow::{Result, ensure};
use http::{Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::{
    api::ApiClient,
    objects::{MergePatch, labelled, object},
    port::listen_on_loopback,
    tls::TlsIdentity,
    wait::wait_until,
};

/// Hangs on every update of the Nodes with a given label, until it is released.
///
/// The API server times out after 30 seconds and rejects the update. Once this is dropped, it rejects updates
/// immediately.
#[must_use = "it stops when dropped"]
pub struct HangingWebhook {
    state: watch::Sender<State>,
    _server: JoinSet<()>,
}

#[derive(Default)]
struct State {
    is_in_use: bool,
    is_released: bool,
    update_count: usize,
}

impl HangingWebhook {
    /// Starts the webhook for the Nodes labelled `key=value`, and waits until the API server calls it.
    pub async fn start(api: &ApiClient, key: &str, value: &str) -> Result<Self> {
        let (identity, (listener, port), state) =
            (TlsIdentity::new()?, listen_on_loopback().await?, watch::Sender::<State>::default());
        let mut server = JoinSet::new();
        let acceptor = TlsAcceptor::from(Arc::new(identity.server_config()?));
        server.spawn(accept_connections(listener, acceptor, state.clone()));

        let rule = |operation: &str, resource: &str| json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]});
        let webhooks = json!({"webhooks": [{
            "name": "hanging.example.com",
            "clientConfig": {"url": format!("https://127.0.0.1:{port}"), "caBundle": ByteString(identity.ca.into())},
            // The second rule is for the probe below, which then needs no Node.
            "rules": [rule("UPDATE", "nodes"), rule("CREATE", "configmaps")],
            "objectSelector": {"matchLabels": {key: value}},
            "timeoutSeconds": 30,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }]});
        let name = format!("hanging-{port}");
        api.create(&object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", &name).with(webhooks))
            .await?;
        wait_until("the API server calls the webhook", async || {
            api.dry_run_create(&object("v1", "ConfigMap", &name).with(labelled(key, value))).await?;
            ensure!(state.borrow().is_in_use, "no request has arrived");
            Ok(())
        })
        .await?;
        Ok(Self { state, _server: server })
    }

    /// The number of Node updates that it has received.
    pub fn update_count(&self) -> usize {
        self.state.borrow().update_count
    }

    /// Waits until it has received a Node update.
    pub async fn wait_for_request(&self) -> Result<()> {
        wait_until("the webhook has received an update", async || {
            ensure!(self.update_count() > 0, "no request has arrived");
            Ok(())
        })
        .await
    }

    /// Allows the pending updates and all later ones.
    pub fn release(&self) {
        self.state.send_modify(|state| state.is_released = true);
    }
}

async fn accept_connections(listener: TcpListener, acceptor: TlsAcceptor, state: watch::Sender<State>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let (handshake, state) = (acceptor.accept(stream), state.clone());
        connections.spawn(async move {
            let service = service_fn(|request| handle_review(state.clone(), request));
            anyhow::Ok(http1::Builder::new().serve_connection(TokioIo::new(handshake.await?), service).await?)
        });
        while connections.try_join_next().is_some() {}
    }
}

async fn handle_review(state: watch::Sender<State>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
    let review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    state.send_modify(|state| state.is_in_use = true);
    if review["request"]["kind"]["kind"] == "Node" {
        state.send_modify(|state| state.update_count += 1);
        state.subscribe().wait_for(|state| state.is_released).await?;
    }
    let response = json!({"request": null, "response": {"uid": review["request"]["uid"], "allowed": true}});
    Ok(Response::builder().header(CONTENT_TYPE, "application/json").body(review.with(response).to_string().into())?)
}
