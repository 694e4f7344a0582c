//! Which annotations and taints the controller uses on a Node, and whose behavior it follows.

use std::sync::{Mutex, PoisonError};

use taintsync_api::{
    Effect,
    names::{self, cluster_api},
    validation::{self, FieldError},
};

use super::{node::NodeView, taint::Taint};

/// The keys and the behavior on a Node: taintsync's, Cluster API's, or taintsync's under your own domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conventions {
    pub(crate) names: &'static Names,
    #[doc(hidden)]
    pub profile: Profile,
}

/// How the controller behaves on the Nodes of one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Standalone,
    /// As `Standalone`, but Cluster API sets the outdated-revision taint, and its Nodes wait for their Machine.
    BesideClusterApi,
    /// Exactly as Cluster API: no initialization window, provenance, drain, or check for other managers.
    ClusterApi,
}

/// The keys of the controller's own annotations and taints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Names {
    /// The prefix of every key.
    pub domain: &'static str,
    /// The annotation that lists the `Always` taints that the controller manages.
    pub managed_taints: &'static str,
    /// The annotation that names the namespace and cluster whose declarations the Node follows.
    pub owner: &'static str,
    /// The annotation that lists the one-time taints that have been set.
    pub set_once: &'static str,
    /// The annotation that records which declarations each managed taint came from.
    pub declared_by: &'static str,
    /// The annotation that records the state of the Node's drain.
    pub drain: &'static str,
    /// The key of the startup taint.
    pub startup: &'static str,
    /// The key of the taint on a queued or draining Node.
    pub pending: &'static str,
}

impl Names {
    pub(crate) const TAINTSYNC: Self = Self {
        domain: names::GROUP,
        managed_taints: names::MANAGED_TAINTS,
        owner: names::OWNER,
        set_once: names::SET_ONCE,
        declared_by: names::DECLARED_BY,
        drain: names::DRAIN_STATE,
        startup: names::STARTUP_TAINT,
        pending: names::PENDING_TAINT,
    };

    /// Leaks the key strings, once per `domain`.
    fn for_domain(domain: &str) -> &'static Self {
        static INTERNED: Mutex<Vec<&Names>> = Mutex::new(Vec::new());
        let mut interned = INTERNED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(names) = interned.iter().find(|names| names.domain == domain) {
            return names;
        }
        let replace_domain = |key: &str| &*key.replacen(names::GROUP, domain, 1).leak();
        let names = Box::leak(Box::new(Self {
            domain: replace_domain(Self::TAINTSYNC.domain),
            managed_taints: replace_domain(Self::TAINTSYNC.managed_taints),
            owner: replace_domain(Self::TAINTSYNC.owner),
            set_once: replace_domain(Self::TAINTSYNC.set_once),
            declared_by: replace_domain(Self::TAINTSYNC.declared_by),
            drain: replace_domain(Self::TAINTSYNC.drain),
            startup: replace_domain(Self::TAINTSYNC.startup),
            pending: replace_domain(Self::TAINTSYNC.pending),
        }));
        interned.push(names);
        names
    }

    /// Rejects the startup and pending taints among the `keys` of `field`. Under `taintsync.dev` the API does so.
    pub(crate) fn validate_keys<'a>(&self, field: &str, keys: impl Iterator<Item = &'a String>) -> Vec<FieldError> {
        let is_reserved = |key: &str| self.domain != names::GROUP && [self.startup, self.pending].contains(&key);
        let to_error = |(index, key)| {
            FieldError::new(format!("{field}[{index}].key"), format!("the controller manages {key} itself"))
        };
        keys.enumerate().filter(|(_, key)| is_reserved(key)).map(to_error).collect()
    }
}

/// Why a domain cannot be the prefix of the annotations and taints.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DomainError {
    /// It is not a DNS name.
    #[error("{0:?} is not a DNS name in lower case, such as example.com")]
    NotDnsName(String),
    /// It belongs to Kubernetes or to Cluster API.
    #[error("{0} belongs to Kubernetes or Cluster API; use a domain of your own")]
    Reserved(String),
}

impl Default for Conventions {
    fn default() -> Self {
        Self::TAINTSYNC
    }
}

impl Conventions {
    /// taintsync's own.
    pub const TAINTSYNC: Self = Self { names: &Names::TAINTSYNC, profile: Profile::Standalone };

    /// Those of Cluster API v1.14.
    pub const CLUSTER_API: Self = Self {
        names: &Names {
            managed_taints: cluster_api::MANAGED_TAINTS,
            startup: cluster_api::STARTUP_TAINT,
            ..Names::TAINTSYNC
        },
        profile: Profile::ClusterApi,
    };

    /// taintsync's behavior, with every key under your own domain: `example.com/uninitialized`, `example.com/owner` and
    /// so on. Controllers with different domains can share a Node.
    ///
    /// ```
    /// # use taintsync_core::Conventions;
    /// assert_eq!(Conventions::under("example.com")?.names().startup, "example.com/uninitialized");
    /// # Ok::<(), taintsync_core::DomainError>(())
    /// ```
    pub fn under(domain: &str) -> Result<Self, DomainError> {
        let is_within = |parent| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        if !validation::is_dns_name(domain) {
            Err(DomainError::NotDnsName(domain.into()))
        } else if ["kubernetes.io", "k8s.io"].into_iter().any(is_within)
            || [cluster_api::GROUP, "node.cluster.x-k8s.io"].contains(&domain)
        {
            Err(DomainError::Reserved(domain.into()))
        } else {
            Ok(Self { names: Names::for_domain(domain), ..Self::TAINTSYNC })
        }
    }

    /// The keys of the annotations and taints.
    pub fn names(&self) -> &'static Names {
        self.names
    }

    #[doc(hidden)]
    pub fn has_startup_taint(&self, node: &NodeView) -> bool {
        node.managed.taints.iter().any(|taint| self.is_startup_taint(taint))
    }

    #[doc(hidden)]
    pub fn is_startup_taint(&self, taint: &Taint) -> bool {
        // Cluster API matches by key and effect.
        taint.key == self.names.startup && (self.profile != Profile::ClusterApi || taint.effect == Effect::NoSchedule)
    }
}
