use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

/// Why a certificate cannot be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CertificateError {
    /// A file cannot be read.
    #[error("cannot read {}: {}", .0.display(), .1)]
    File(PathBuf, #[source] std::io::Error),
    /// The text is not PEM.
    #[error("tls.crt or tls.key is not PEM: {0}")]
    Pem(#[from] rustls::pki_types::pem::Error),
    /// The key is unusable, or is another certificate's.
    #[error("tls.crt and tls.key do not make a usable pair: {0}")]
    Key(#[from] rustls::Error),
}

/// The certificate that the webhooks serve. It can change while they run.
#[derive(Debug)]
pub struct Certificates {
    pub(crate) provider: Arc<CryptoProvider>,
    directory: Option<PathBuf>,
    current: Mutex<Option<KeyPair>>,
}

#[derive(Debug)]
struct KeyPair {
    chain: Vec<u8>,
    key: Arc<CertifiedKey>,
}

impl Certificates {
    /// No certificate, until one is [`set`](Self::set).
    pub fn new(provider: Arc<CryptoProvider>) -> Self {
        Self { provider, directory: None, current: Mutex::new(None) }
    }

    /// `tls.crt` and `tls.key` in `directory`, reloaded for each new connection.
    pub fn in_folder(provider: Arc<CryptoProvider>, directory: &Path) -> Result<Self, CertificateError> {
        let certificates = Self { directory: Some(directory.into()), ..Self::new(provider) };
        certificates.reload()?;
        Ok(certificates)
    }

    /// Serves this PEM chain and key from now on.
    pub fn set(&self, chain: &[u8], key: &[u8]) -> Result<(), CertificateError> {
        if self.lock_current().as_ref().is_none_or(|current| current.chain != chain) {
            let certificates = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
            let key = CertifiedKey::from_der(certificates, PrivateKeyDer::from_pem_slice(key)?, &self.provider)?;
            *self.lock_current() = Some(KeyPair { chain: chain.into(), key: Arc::new(key) });
        }
        Ok(())
    }

    /// Whether there is a certificate to serve.
    pub fn is_ready(&self) -> bool {
        self.lock_current().is_some()
    }

    fn reload(&self) -> Result<(), CertificateError> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let read =
            |name| fs::read(directory.join(name)).map_err(|error| CertificateError::File(directory.join(name), error));
        self.set(&read("tls.crt")?, &read("tls.key")?)
    }

    fn lock_current(&self) -> MutexGuard<'_, Option<KeyPair>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        // The two files do not change at the same moment.
        if let Err(error) = self.reload() {
            tracing::warn!("keeping the previous certificate: {error}");
        }
        self.lock_current().as_ref().map(|pair| pair.key.clone())
    }
}
