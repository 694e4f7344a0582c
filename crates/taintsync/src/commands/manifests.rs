use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use k8s_openapi::ByteString;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;
use taintsync_api::{Kind, crd, policy};
use taintsync_webhooks::configuration;

use crate::output;

#[derive(Args)]
pub(crate) struct Manifests {
    /// Where the API server reaches `taintsync run --webhook-port`; adds v1beta1 and the validating webhook
    #[arg(long, value_name = "URL", requires = "ca_file")]
    webhook_url: Option<String>,
    /// The authority that signed the webhooks' certificate, as PEM
    #[arg(long, value_name = "FILE", requires = "webhook_url")]
    ca_file: Option<PathBuf>,
    /// Print only the admission policy, which is all that a workload cluster needs
    #[arg(long, conflicts_with = "webhook_url")]
    policy_only: bool,
}

impl Manifests {
    pub(crate) fn execute(self) -> Result<()> {
        // The policy comes first, so that a kubelet can never write the managed-taints annotation.
        let mut objects = policy::manifests().to_vec();
        let Some((url, file)) = self.webhook_url.zip(self.ca_file) else {
            objects.extend(Kind::ALL.into_iter().filter(|_| !self.policy_only).map(|kind| json!(crd::crd(kind))));
            return output::print_yaml(&objects);
        };
        ensure!(url.starts_with("https://"), "--webhook-url must begin with https://");
        let pem = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let has_certificate = CertificateDer::from_pem_slice(pem.as_bytes()).is_ok();
        ensure!(has_certificate, "{} contains no PEM certificate", file.display());
        ensure!(!pem.contains("PRIVATE KEY"), "{} contains a private key; pass the certificate alone", file.display());
        let at = |path: &str| json!({"url": format!("{}{path}", url.trim_end_matches('/')), "caBundle": ByteString(pem.clone().into())});
        objects.extend(configuration::with_webhooks(at)?);
        output::print_yaml(&objects)
    }
}
