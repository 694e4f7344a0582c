//! How a declaration and its cluster are identified.

use std::{borrow::Cow, fmt};

use taintsync_api::{Kind, names};

use super::{custom::CustomKind, metadata::Name};

/// One cluster, as declarations refer to it. The controller runs one engine per scope.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope {
    /// The namespace of the declarations.
    pub namespace: String,
    /// The workload cluster, or `None` for the cluster that stores the declarations.
    pub cluster_name: Option<String>,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cluster_name {
            Some(cluster) => write!(f, "{}/{cluster}", self.namespace),
            None => f.write_str(&self.namespace),
        }
    }
}

/// The API that defines a kind. Only `decode` branches on it; decisions use it as part of an [`ObjectRef`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Origin {
    /// `taintsync.dev`.
    Taintsync,
    /// `cluster.x-k8s.io`.
    ClusterApi,
    /// An embedder's.
    Custom(&'static CustomKind),
}

impl Origin {
    pub fn from_api_version(api_version: &str) -> Option<Self> {
        let (group, _) = api_version.split_once('/')?;
        [Self::Taintsync, Self::ClusterApi].into_iter().find(|origin| origin.group() == group)
    }

    pub fn group(self) -> &'static str {
        match self {
            Self::Taintsync => names::GROUP,
            Self::ClusterApi => names::cluster_api::GROUP,
            Self::Custom(custom) => &custom.group,
        }
    }

    pub fn custom_kind(self) -> Option<&'static CustomKind> {
        if let Self::Custom(custom) = self { Some(custom) } else { None }
    }

    /// The `kind` field of an object that has this `role`.
    pub fn kind_name(self, role: Kind) -> &'static str {
        self.custom_kind().map_or(role.as_str(), |custom| &custom.kind)
    }

    /// The kind as messages and annotations spell it: `Machine`, or `Machine.cluster.x-k8s.io`.
    pub fn qualified_kind(self, role: Kind) -> Cow<'static, str> {
        match self {
            Self::Taintsync => role.as_str().into(),
            Self::ClusterApi | Self::Custom(_) => format!("{}.{}", self.kind_name(role), self.group()).into(),
        }
    }

    /// Returns true if a group of one origin can have members of the other. An embedder's kinds are all one API.
    pub(crate) fn is_same_api(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

/// Identifies a declaration within its namespace. It displays as `Kind/name`, and sorts most specific kind first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectRef {
    /// For an embedder's kind, its role.
    pub kind: Kind,
    pub origin: Origin,
    pub name: Name,
}

impl ObjectRef {
    /// Returns the role of `other`, a `Kind/name` that the same controller has written. An embedder's kind name does
    /// not imply a role, so one that differs from this object's counts as the most specific.
    pub(crate) fn parse_role_of(&self, other: &str) -> Option<Kind> {
        let (kind, _) = other.split_once('/')?;
        match self.origin {
            Origin::Custom(_) if kind == self.origin.qualified_kind(self.kind) => Some(self.kind),
            Origin::Custom(_) => Some(Kind::Machine),
            Origin::Taintsync | Origin::ClusterApi => kind.split('.').next().and_then(Kind::named),
        }
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.origin.qualified_kind(self.kind), self.name)
    }
}
