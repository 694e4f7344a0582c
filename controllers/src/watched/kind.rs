use std::fmt;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use taintsync_api::{Kind, names::API_VERSION};
use taintsync_core::model::{FreezeCause, Mode, ObjectRef, Origin};

use crate::{
    client::{ApiClient, CallError, Collection},
    settings::Settings,
};

/// Displays as `plural.group`, which is also the name of its CRD.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WatchedKind {
    Declarations(Origin, Kind),
    /// Cluster API's Clusters, which can be paused.
    Clusters,
    /// The Secrets with the workload clusters' kubeconfigs.
    Kubeconfigs,
}

/// A kind at a version that the API server serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServedKind {
    pub kind: WatchedKind,
    pub api_version: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WatchState {
    /// The first list has not completed.
    Listing,
    /// An optional kind whose CRD is not installed.
    NotInstalled,
    Watching(ServedKind),
    Failed(FreezeCause),
}

#[derive(Deserialize)]
struct Crd {
    spec: CrdSpec,
}

#[derive(Deserialize)]
struct CrdSpec {
    versions: Vec<CrdVersion>,
}

#[derive(Deserialize)]
struct CrdVersion {
    name: String,
    served: bool,
}

impl WatchedKind {
    pub(crate) fn of(id: &ObjectRef) -> Self {
        Self::Declarations(id.origin, id.kind)
    }

    /// Returns the kinds that a controller with `settings` watches.
    pub fn all(settings: &Settings) -> Vec<Self> {
        let declarations = settings.kinds().into_iter().map(|(origin, kind)| Self::Declarations(origin, kind));
        let clusters = (settings.mode != Mode::Off).then_some(Self::Clusters);
        declarations.chain(clusters).chain(settings.serves_workload_clusters().then_some(Self::Kubeconfigs)).collect()
    }

    fn plural(self) -> &'static str {
        match self {
            Self::Declarations(origin, kind) => origin.custom_kind().map_or(kind.plural(), |custom| custom.plural()),
            Self::Clusters => "clusters",
            Self::Kubeconfigs => "secrets",
        }
    }

    /// `None` for a built-in kind.
    pub(crate) fn origin(self) -> Option<Origin> {
        match self {
            Self::Declarations(origin, _) => Some(origin),
            Self::Clusters => Some(Origin::ClusterApi),
            Self::Kubeconfigs => None,
        }
    }

    /// Returns true if the controller also runs without its CRD.
    pub(crate) fn is_optional(self) -> bool {
        self.origin() == Some(Origin::ClusterApi)
    }

    /// Returns true if its objects never apply to the management cluster's own Nodes.
    pub(crate) fn is_only_for_workload_clusters(self) -> bool {
        matches!(self.origin(), None | Some(Origin::ClusterApi))
    }

    /// The versions that we can decode, the preferred one first.
    pub fn versions(self) -> impl Iterator<Item = ServedKind> {
        let api_versions = match self.origin() {
            None => vec!["v1"],
            Some(Origin::Taintsync) => vec![API_VERSION],
            Some(Origin::ClusterApi) => vec!["cluster.x-k8s.io/v1beta2", "cluster.x-k8s.io/v1beta1"],
            Some(Origin::Custom(kind)) => vec![kind.api_version()],
        };
        api_versions.into_iter().map(move |api_version| ServedKind { kind: self, api_version })
    }

    /// Returns the preferred version that its CRD serves, or `None` if it serves none or is not installed.
    pub(crate) async fn discover(self, client: &ApiClient) -> Result<Option<ServedKind>, CallError> {
        if self.origin().is_none() {
            return Ok(self.versions().next());
        }
        let crd = client.get::<Crd>(&Collection::of::<CustomResourceDefinition>(None), &self.to_string()).await?;
        let versions = crd.map_or_default(|crd| crd.spec.versions);
        Ok(self
            .versions()
            .find(|ours| versions.iter().any(|each| each.served && ours.api_version.ends_with(&each.name))))
    }
}

impl fmt::Display for WatchedKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.origin() {
            Some(origin) => write!(f, "{}.{}", self.plural(), origin.group()),
            None => f.write_str(self.plural()),
        }
    }
}

impl ServedKind {
    pub(crate) fn collection(self, namespace: Option<&str>) -> Collection {
        Collection::dynamic(self.api_version, self.kind.plural(), namespace)
    }
}
