//! Simulates many single-Node clusters with one control plane.

use std::sync::Arc;

use anyhow::{Context, Result};
use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::client::Body;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::{api::ApiClient, control_plane::ControlPlane, objects::NODES, port::listen_on_loopback, tls::TlsIdentity};

/// Serves the API under `/<node>/`, where a list or watch of Nodes returns only that Node. It stops when dropped.
pub struct MultiClusterProxy {
    port: u16,
    config: Value,
    _server: JoinSet<()>,
}

impl MultiClusterProxy {
    /// Starts the proxy, which forwards each client's own credentials.
    pub async fn start(control_plane: &ControlPlane) -> Result<Self> {
        let (identity, (listener, port), mut anonymous) =
            (TlsIdentity::new()?, listen_on_loopback().await?, control_plane.kubeconfig());
        let mut config = identity.client_config(port);
        config["users"][0]["user"] = std::mem::replace(&mut anonymous["users"][0]["user"], serde_json::json!({}));
        let (upstream, acceptor) =
            (ApiClient::new(&anonymous).await?, TlsAcceptor::from(Arc::new(identity.server_config()?)));
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                let (handshake, upstream) = (acceptor.accept(stream), upstream.clone());
                connections.spawn(async move {
                    let service = service_fn(|request| forward_request(upstream.clone(), request));
                    anyhow::Ok(http1::Builder::new().serve_connection(TokioIo::new(handshake.await?), service).await?)
                });
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { port, config, _server: server })
    }

    /// An administrator's kubeconfig for the cluster that has this Node.
    pub fn kubeconfig(&self, node: &str) -> Value {
        let mut config = self.config.clone();
        config["clusters"][0]["cluster"]["server"] = format!("https://127.0.0.1:{}/{node}", self.port).into();
        config
    }
}

async fn forward_request(upstream: ApiClient, request: Request<Incoming>) -> Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    let (node, rest) = head.uri.path()[1..].split_once('/').context("the path names no Node")?;
    let path = format!("/{rest}");
    let selector = if path == NODES { format!("&fieldSelector=metadata.name%3D{node}") } else { String::new() };
    head.uri = format!("{path}?{}{selector}", head.uri.query().unwrap_or_default()).parse()?;
    head.headers.remove(header::HOST);
    Ok(upstream.client.send(Request::from_parts(head, body.collect().await?.to_bytes().into())).await?)
}
