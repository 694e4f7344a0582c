use chrono::TimeDelta;
use taintsync_api::{FeatureGates, Kind};
use taintsync_core::{
    Conventions, CustomKind, DomainError, Mode, Rules,
    model::{Cause, Origin, Scope},
};

use crate::client::lease::LeaderElection;

/// What the controller watches, and how it behaves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The one namespace whose declarations may taint the Nodes of the cluster that stores them.
    pub trusted_namespace: String,
    /// Watch only this namespace.
    pub namespace: Option<String>,
    /// Serve declarations that have a `clusterName`. Any mode but `Off` implies it.
    pub workload_clusters: bool,
    /// How to relate to Cluster API. With kinds of your own it must be `Off`.
    pub mode: Mode,
    /// Serve only the Clusters whose label `cluster.x-k8s.io/watch-filter` has this value.
    pub watch_filter: Option<String>,
    /// The feature gates.
    pub gates: FeatureGates,
    /// How long after its creation a Node with neither managed-taints annotation nor startup taint counts as new.
    pub initialization_window: TimeDelta,
    /// The maximum number of requests in flight to one cluster, excluding watches.
    pub max_in_flight: usize,
    /// Write only while holding a Lease.
    pub leader_election: Option<LeaderElection>,
    /// Whether they come from taintsync's command line, so that messages name flags.
    #[doc(hidden)]
    pub is_from_flags: bool,
    embedded: Option<Embedded>,
}

/// The kinds and names of an embedder, which replace ours.
#[derive(Clone, Debug)]
struct Embedded {
    kinds: Vec<&'static CustomKind>,
    conventions: Conventions,
}

impl Settings {
    /// The default of [`max_in_flight`](Self::max_in_flight).
    pub const MAX_IN_FLIGHT: usize = 32;

    /// The defaults, for taintsync's own kinds.
    pub fn new(trusted_namespace: impl Into<String>) -> Self {
        let rules = Rules::default();
        Self {
            trusted_namespace: trusted_namespace.into(),
            namespace: None,
            workload_clusters: false,
            mode: Mode::Off,
            watch_filter: None,
            gates: rules.gates,
            initialization_window: rules.initialization_window,
            max_in_flight: Self::MAX_IN_FLIGHT,
            leader_election: None,
            is_from_flags: false,
            embedded: None,
        }
    }

    /// The defaults, for kinds of your own in place of taintsync's, whose CRDs then need not be installed. The names on
    /// Nodes are under your `domain`, as with [`Conventions::under`]. Each call leaks the kinds, so call it once.
    pub fn for_kinds(
        trusted_namespace: impl Into<String>,
        domain: &str,
        kinds: impl IntoIterator<Item = CustomKind>,
    ) -> Result<Self, DomainError> {
        let conventions = Conventions::under(domain)?;
        let embedded = Embedded { kinds: CustomKind::register(kinds, conventions.names()), conventions };
        Ok(Self { embedded: Some(embedded), ..Self::new(trusted_namespace) })
    }

    pub(crate) fn has_custom_kinds(&self) -> bool {
        self.embedded.is_some()
    }

    /// The kinds that contain declarations.
    pub(crate) fn kinds(&self) -> Vec<(Origin, Kind)> {
        match &self.embedded {
            Some(Embedded { kinds, .. }) => kinds.iter().map(|kind| (Origin::Custom(kind), kind.role())).collect(),
            None => self.mode.kinds(),
        }
    }

    /// The rules for one cluster.
    #[doc(hidden)]
    pub fn rules(&self, scope: &Scope) -> Rules {
        let rules =
            Rules { gates: self.gates, initialization_window: self.initialization_window, ..self.mode.rules(scope) };
        match &self.embedded {
            // Even under our own domain, a taintsync that trusts the same namespace must not adopt the Nodes.
            Some(Embedded { conventions, .. }) => {
                Rules { conventions: *conventions, owner: Some(format!("embedded:{scope}")), ..rules }
            }
            None => rules,
        }
    }

    /// The management cluster, or `None` if its own Nodes are not served.
    #[doc(hidden)]
    pub fn local_scope(&self) -> Option<Scope> {
        let is_watched = self.namespace.as_ref().is_none_or(|namespace| *namespace == self.trusted_namespace);
        (is_watched && self.mode != Mode::Instead)
            .then(|| Scope { namespace: self.trusted_namespace.clone(), cluster_name: None })
    }

    /// Returns why the declarations of `scope` are not served.
    #[doc(hidden)]
    pub fn check_scope(&self, scope: &Scope) -> Option<Cause> {
        match &scope.cluster_name {
            None if self.local_scope().as_ref() != Some(scope) => Some(Cause::NamespaceNotTrusted {
                trusted: self.trusted_namespace.clone(),
                flag: self.is_from_flags.then(|| format!("--trusted-namespace={}", scope.namespace)),
            }),
            Some(cluster) if !self.serves_workload_clusters() => Some(Cause::WorkloadClustersDisabled {
                cluster: cluster.clone(),
                setting: if self.is_from_flags { "--workload-clusters" } else { "Settings::workload_clusters" },
            }),
            _ => None,
        }
    }

    pub(crate) fn serves_workload_clusters(&self) -> bool {
        self.workload_clusters || self.mode != Mode::Off
    }
}
