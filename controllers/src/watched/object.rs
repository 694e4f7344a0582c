use k8s_openapi::ByteString;
use serde::Deserialize;
use taintsync_api::names::cluster_api::CLUSTER_NAME;
use taintsync_core::{
    decode::{ClusterView, RawObject},
    model::{Metadata, Mode, Name, Scope},
};

use super::{cached_object::CachedObject, kind::WatchedKind};
use crate::client::list_watch::Watchable;

/// An object of a [`WatchedKind`], reduced to what the controller needs.
#[derive(Clone)]
pub struct WatchedObject {
    /// The cluster that it applies to.
    pub scope: Scope,
    pub name: Name,
    pub resource_version: u64,
    pub(crate) payload: Payload,
}

#[derive(Clone)]
pub(crate) enum Payload {
    Declaration(Box<CachedObject>),
    Cluster(ClusterView),
    Kubeconfig(Vec<u8>),
    Tombstone,
}

impl WatchedObject {
    /// Decodes a declaration or a Cluster. For a Secret, see [`KubeconfigSecret`].
    pub fn decode(kind: WatchedKind, mode: Mode, object: &RawObject) -> Self {
        let (scope, payload) = if let WatchedKind::Declarations(origin, kind) = kind {
            let (scope, cached) = CachedObject::decode(mode, origin, kind, object);
            (scope, Payload::Declaration(Box::new(cached)))
        } else {
            let cluster = ClusterView::from(object);
            (cluster.scope.clone(), Payload::Cluster(cluster))
        };
        Self { scope, name: object.metadata.name.clone(), resource_version: object.resource_version(), payload }
    }

    /// The object of a `Deleted` event, when its last state is not known.
    pub fn tombstone(scope: Scope, name: Name, resource_version: u64) -> Self {
        Self { scope, name, resource_version, payload: Payload::Tombstone }
    }

    pub(crate) fn into_kubeconfig(self) -> Option<Vec<u8>> {
        if let Payload::Kubeconfig(kubeconfig) = self.payload { Some(kubeconfig) } else { None }
    }
}

#[derive(Deserialize)]
pub(crate) struct KubeconfigSecret {
    metadata: Metadata,
    #[serde(default)]
    data: SecretData,
}

#[derive(Default, Deserialize)]
struct SecretData {
    value: Option<ByteString>,
}

impl Watchable for KubeconfigSecret {
    fn resource_version(&self) -> u64 {
        self.metadata.resource_version()
    }
}

impl KubeconfigSecret {
    /// Returns `None` for a cluster's other Secrets.
    pub(crate) fn into_object(self) -> Option<WatchedObject> {
        let (resource_version, metadata) = (self.resource_version(), self.metadata);
        let cluster = metadata.name.strip_suffix("-kubeconfig")?;
        let value = self.data.value.filter(|_| metadata.labels.get(CLUSTER_NAME).is_some_and(|label| label == cluster));
        let scope = Scope { namespace: metadata.namespace, cluster_name: Some(cluster.into()) };
        let payload = Payload::Kubeconfig(value.unwrap_or_default().0);
        Some(WatchedObject { scope, name: metadata.name, resource_version, payload })
    }
}
