use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use clap::Args;
use kube::Client;
use taintsync_api::FeatureGates;
use taintsync_webhooks::Certificates;
use tokio::task::JoinSet;

use super::{certificates::CertificateRotator, server::listen};

#[derive(Args)]
#[command(next_help_heading = "Webhooks")]
pub(super) struct WebhookFlags {
    /// Serve the validating and conversion webhooks on this port
    #[arg(long = "webhook-port", value_name = "PORT")]
    port: Option<u16>,
    /// The address that the webhooks bind [default: all]
    #[arg(long = "webhook-host", value_name = "ADDRESS", requires = "port")]
    host: Option<String>,
    /// The directory with tls.crt and tls.key, which are reloaded when they change
    #[arg(long = "webhook-cert-dir", value_name = "DIR", default_value = "/tmp/k8s-webhook-server/serving-certs")]
    cert_dir: PathBuf,
    /// Issue, inject and renew the certificate for this Service, in the Secret NAME-tls
    #[arg(long = "webhook-service", value_name = "NAME", requires = "port", conflicts_with = "cert_dir")]
    service: Option<String>,
}

impl WebhookFlags {
    pub(super) async fn start(
        self,
        client: &Client,
        gates: FeatureGates,
        tasks: &mut JoinSet<Result<()>>,
    ) -> Result<Option<Arc<Certificates>>> {
        let Some(port) = self.port.filter(|&port| port != 0) else { return Ok(None) };
        #[allow(deprecated, reason = "ring has no post-quantum exchange, but it is what kube uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let certificates = Arc::new(match self.service {
            Some(_) => Certificates::new(provider),
            None => Certificates::in_folder(provider, &self.cert_dir)
                .context("--webhook-cert-dir needs tls.crt and tls.key")?,
        });
        if let Some(service) = self.service {
            tasks.spawn(CertificateRotator::new(client, &service, certificates.clone()).run());
        }
        let listener = listen(&format!("{}:{port}", self.host.unwrap_or_default())).await?;
        let client = taintsync_webhooks::serve(listener, certificates.clone(), gates);
        tasks.spawn(async { client.await? });
        Ok(Some(certificates))
    }
}
