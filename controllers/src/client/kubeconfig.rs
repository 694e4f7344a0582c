//! Connects to a workload cluster through the kubeconfig in its Secret.

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use taintsync_api::names::cluster_api::CLUSTER_NAME;

use super::request::configure_dedicated;

/// Why a workload cluster's kubeconfig is not used. No variant repeats any of it, since it contains credentials.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KubeconfigError {
    #[error("there is no Secret {0}-kubeconfig with the label {CLUSTER_NAME}={0}")]
    Missing(String),
    #[error("its Secret needs a kubeconfig in the key `value`, and the cluster's name in the label {CLUSTER_NAME}")]
    Unreadable,
    /// Whoever can write the Secret could run a command, or read a file, as the controller.
    #[error("its kubeconfig is refused, because `{0}` would run a command or read a file; embed the credentials")]
    Unsafe(&'static str),
    #[error("its kubeconfig cannot be used; check its current context, server address and certificates")]
    Unusable,
}

pub(crate) async fn connect(kubeconfig: &[u8]) -> Result<Client, KubeconfigError> {
    let kubeconfig = str::from_utf8(kubeconfig).ok().and_then(|text| Kubeconfig::from_yaml(text).ok());
    let kubeconfig = kubeconfig.filter(|parsed| !parsed.clusters.is_empty()).ok_or(KubeconfigError::Unreadable)?;
    if let Some(field) = find_unsafe_field(&kubeconfig) {
        return Err(KubeconfigError::Unsafe(field));
    }
    let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    let mut config = config.map_err(|_| KubeconfigError::Unusable)?;
    configure_dedicated(&mut config);
    Client::try_from(config).map_err(|_| KubeconfigError::Unusable)
}

fn find_unsafe_field(kubeconfig: &Kubeconfig) -> Option<&'static str> {
    let users = kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref()).flat_map(|user| {
        [
            ("exec", user.exec.is_some()),
            ("auth-provider", user.auth_provider.is_some()),
            ("tokenFile", user.token_file.is_some()),
            ("client-certificate", user.client_certificate.is_some()),
            ("client-key", user.client_key.is_some()),
        ]
    });
    let clusters = kubeconfig.clusters.iter().filter_map(|named| named.cluster.as_ref());
    let clusters = clusters.map(|cluster| ("certificate-authority", cluster.certificate_authority.is_some()));
    users.chain(clusters).find_map(|(field, is_set)| is_set.then_some(field))
}
