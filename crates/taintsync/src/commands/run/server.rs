//! TCP listeners, and the handlers of `/healthz`, `/readyz` and `/metrics`.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use taintsync_controllers::Readiness;
use taintsync_webhooks::Certificates;
use tokio::net::TcpListener;

pub(super) async fn serve_health(
    listener: TcpListener,
    readiness: Readiness,
    certificates: Option<Arc<Certificates>>,
) -> Result<()> {
    let ready = async move || {
        let has_certificate = certificates.is_none_or(|certificates| certificates.is_ready());
        let checked =
            if has_certificate { readiness.check() } else { Err("the webhooks have no certificate yet".into()) };
        checked.map(|()| "ok").map_err(|problems| (StatusCode::SERVICE_UNAVAILABLE, problems))
    };
    Ok(axum::serve(listener, Router::new().route("/healthz", get("ok")).route("/readyz", get(ready))).await?)
}

pub(super) async fn serve_metrics(listener: TcpListener, registry: Registry) -> Result<()> {
    let registry = Arc::new(registry);
    let metrics = async move || {
        let mut text = String::new();
        encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
    };
    Ok(axum::serve(listener, Router::new().route("/metrics", get(metrics))).await?)
}

/// As in Go, `:9440` means every interface.
pub(super) async fn listen(address: &str) -> Result<TcpListener> {
    let listener = match address.strip_prefix(':').and_then(|port| port.parse().ok()) {
        Some(port) => {
            let any: [SocketAddr; 2] = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
            TcpListener::bind(&any[..]).await
        }
        None => TcpListener::bind(address).await,
    };
    listener.with_context(|| format!("cannot listen on {address}"))
}
