//! The owner that controls a Pod.

use std::fmt;

use serde::{Deserialize, Serialize};
use taintsync_api::{DaemonSetRef, validation::is_dns_name};

use super::metadata::{Name, OwnerReference};

/// The owner that controls some Pods. In JSON it is `namespace/Kind/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Workload {
    pub namespace: Name,
    pub kind: WorkloadKind,
    pub name: Name,
}

/// The kind of a [`Workload`]. A kind of the same name in another API group is [`Other`](Self::Other).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkloadKind {
    Deployment,
    ReplicaSet,
    StatefulSet,
    ReplicationController,
    DaemonSet,
    Job,
    /// Any other, as `Kind.group`.
    Other(Name),
}

const KNOWN_KINDS: [(WorkloadKind, &str); 6] = [
    (WorkloadKind::Deployment, "apps"),
    (WorkloadKind::ReplicaSet, "apps"),
    (WorkloadKind::StatefulSet, "apps"),
    (WorkloadKind::ReplicationController, "core"),
    (WorkloadKind::DaemonSet, "apps"),
    (WorkloadKind::Job, "batch"),
];

impl WorkloadKind {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Deployment => "Deployment",
            Self::ReplicaSet => "ReplicaSet",
            Self::StatefulSet => "StatefulSet",
            Self::ReplicationController => "ReplicationController",
            Self::DaemonSet => "DaemonSet",
            Self::Job => "Job",
            Self::Other(kind_name) => kind_name,
        }
    }

    /// `name` is `Kind.group`, or `Kind` for the core group.
    pub fn has_qualified_name(&self, name: &str) -> bool {
        let name = name.split_once('.').unwrap_or((name, "core"));
        match KNOWN_KINDS.iter().find(|(kind, _)| kind == self) {
            Some((_, group)) => name == (self.as_str(), *group),
            None => self.as_str().split_once('.') == Some(name),
        }
    }

    /// Returns true if, as a Pod's controller, it is known to recreate that Pod on another Node.
    pub fn replaces_pods(&self) -> bool {
        matches!(self, Self::ReplicaSet | Self::StatefulSet | Self::ReplicationController)
    }
}

impl Workload {
    pub(crate) fn from_owner(namespace: &Name, owner: &OwnerReference) -> Self {
        let group = owner.api_version.split_once('/').map_or("core", |(group, _)| group);
        if KNOWN_KINDS.iter().any(|(kind, own_group)| kind.as_str() == owner.kind && *own_group == group) {
            Self::from_kind_name(namespace.clone(), &owner.kind, owner.name.clone())
        } else {
            let kind_name = format!("{}.{group}", owner.kind.replace('/', "_"));
            Self::from_kind_name(namespace.clone(), &kind_name, owner.name.clone())
        }
    }

    /// Anyone can write an owner reference. Only a known kind is ever looked up, so only its name must be valid in a URL.
    fn from_kind_name(namespace: Name, kind_name: &str, name: Name) -> Self {
        let kind = match KNOWN_KINDS.into_iter().find(|(kind, _)| kind.as_str() == kind_name) {
            Some((kind, _)) if is_dns_name(&name) => kind,
            _ => WorkloadKind::Other(kind_name.into()),
        };
        Self { namespace, kind, name }
    }
}

impl From<&DaemonSetRef> for Workload {
    fn from(DaemonSetRef { namespace, name }: &DaemonSetRef) -> Self {
        Self { namespace: namespace.as_str().into(), kind: WorkloadKind::DaemonSet, name: name.as_str().into() }
    }
}

impl From<Workload> for String {
    fn from(Workload { namespace, kind, name }: Workload) -> Self {
        format!("{namespace}/{}/{name}", kind.as_str())
    }
}

impl TryFrom<String> for Workload {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.splitn(3, '/').collect::<Vec<_>>()[..] {
            [namespace, kind_name, name] if is_dns_name(namespace) => {
                Ok(Self::from_kind_name(namespace.into(), kind_name, name.into()))
            }
            _ => Err("a workload is written as namespace/Kind/name"),
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind.as_str(), self.namespace, self.name)
    }
}
