use futures::future::try_join_all;
use k8s_openapi::{
    api::core::v1::Namespace, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use taintsync_core::model::ScopeUids;

use super::kind::WatchedKind;
use crate::client::{ApiClient, CallError, Collection};

/// The UIDs of the declarations' namespace and CRDs. `None` means that the object is missing or being deleted.
pub struct FetchedUids {
    pub namespace: Option<String>,
    pub crds: Vec<(WatchedKind, Option<String>)>,
}

impl FetchedUids {
    pub(crate) async fn fetch(client: &ApiClient, namespace: &str, kinds: Vec<WatchedKind>) -> Result<Self, CallError> {
        let get_uid = async |(collection, name): (Collection, String)| {
            let metadata = client.get_metadata(&collection, &name).await?;
            Ok::<_, CallError>(metadata.filter(|each| each.deletion_timestamp.is_none()).map(|each| each.uid))
        };
        let crds = kinds.iter().map(|kind| (Collection::of::<CustomResourceDefinition>(None), kind.to_string()));
        let objects: Vec<_> = crds.chain([(Collection::of::<Namespace>(None), namespace.into())]).collect();
        let mut uids = try_join_all(objects.into_iter().map(get_uid)).await?;
        Ok(Self { namespace: uids.pop().flatten(), crds: kinds.into_iter().zip(uids).collect() })
    }
}

impl From<FetchedUids> for ScopeUids {
    fn from(FetchedUids { namespace, crds }: FetchedUids) -> Self {
        let crds = crds.into_iter().filter_map(|(kind, uid)| match kind {
            WatchedKind::Declarations(origin, kind) => Some(((origin, kind), uid?)),
            WatchedKind::Clusters | WatchedKind::Kubeconfigs => None,
        });
        Self { namespace, crds: crds.collect() }
    }
}
