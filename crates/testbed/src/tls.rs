use anyhow::Result;
use k8s_openapi::ByteString;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};

use crate::process::TempDirectory;

/// A certificate for 127.0.0.1, as PEM.
pub struct TlsIdentity {
    /// The certificate of the CA that signed it, generated for this identity only.
    pub ca: String,
    /// The certificate.
    pub certificate: String,
    /// The private key.
    pub key: String,
}

impl TlsIdentity {
    /// Generates a CA, a key and a certificate.
    pub fn new() -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "testbed");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &authority)?;
        Ok(Self { ca: authority.pem(), certificate: certificate.pem(), key: key.serialize_pem() })
    }

    /// Writes `tls.crt` and `tls.key`.
    pub fn write_files(&self, directory: &TempDirectory) -> Result<()> {
        directory.write("tls.crt", &self.certificate)?;
        directory.write("tls.key", &self.key).map(drop)
    }

    pub(crate) fn server_config(&self) -> Result<ServerConfig> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        #[allow(deprecated, reason = "ring has no post-quantum exchange, but it is what kube uses")]
        let provider = rustls::crypto::ring::default_provider();
        Ok(ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(self.key.as_bytes())?)?)
    }

    /// A kubeconfig, with no credentials, for a server on this port that has this certificate.
    pub fn client_config(&self, port: u16) -> Value {
        let cluster = json!({
            "server": format!("https://127.0.0.1:{port}"),
            "certificate-authority-data": ByteString(self.ca.clone().into()),
        });
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "testbed",
            "clusters": [{"name": "testbed", "cluster": cluster}],
            "users": [{"name": "admin", "user": {}}],
            "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "admin", "namespace": "default"}}],
        })
    }
}
