use chrono::{DateTime, TimeDelta, Utc};
use taintsync_api::{FeatureGates, Kind};

use super::{
    conventions::{Conventions, Profile},
    node::NodeView,
    object_ref::{Origin, Scope},
};
use crate::support::time;

/// How taintsync relates to Cluster API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Only taintsync's kinds are read.
    #[default]
    Off,
    /// Cluster API runs, and annotations on its Machines and MachinePools declare taints too.
    Beside,
    /// taintsync reads Cluster API's kinds and replaces its taint propagation.
    Instead,
}

impl Mode {
    /// The kinds that contain declarations.
    #[doc(hidden)]
    pub fn kinds(self) -> Vec<(Origin, Kind)> {
        let (native, cluster_api): (&[Kind], &[Kind]) = match self {
            Self::Off => (&Kind::ALL, &[]),
            Self::Beside => (&Kind::ALL, &[Kind::Machine, Kind::MachineDeployment, Kind::MachinePool]),
            Self::Instead => (&[], &Kind::ALL),
        };
        let native = native.iter().map(|&kind| (Origin::Taintsync, kind));
        native.chain(cluster_api.iter().map(|&kind| (Origin::ClusterApi, kind))).collect()
    }

    /// The rules for the Nodes of `scope`, with the default initialization window and feature gates.
    #[doc(hidden)]
    pub fn rules(self, scope: &Scope) -> Rules {
        let profile = match self {
            Self::Instead => return Rules::cluster_api(),
            Self::Beside if scope.cluster_name.is_some() => Profile::BesideClusterApi,
            Self::Off | Self::Beside => Profile::Standalone,
        };
        let conventions = Conventions { profile, ..Conventions::TAINTSYNC };
        Rules { conventions, owner: Some(scope.to_string()), ..Rules::default() }
    }
}

/// The settings that decisions follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    /// The keys and the behavior on the Node.
    pub conventions: Conventions,
    /// The value of the owner annotation. A Node with another owner is not written. No taintsync controller uses the
    /// default value, so none adopts these taints.
    pub owner: Option<String>,
    /// How long after its creation a Node with neither managed-taints annotation nor startup taint counts as new.
    pub initialization_window: TimeDelta,
    /// The feature gates.
    pub gates: FeatureGates,
    /// For `propagate` and `NodeSync`: whether the Node's machine is about to be replaced, so that it should have the
    /// outdated-revision taint. `None` leaves that taint unchanged.
    pub is_outdated: Option<bool>,
}

impl Rules {
    /// Rules that produce exactly the taints and the annotation that Cluster API would.
    pub fn cluster_api() -> Self {
        Self { conventions: Conventions::CLUSTER_API, owner: None, ..Self::default() }
    }

    pub(crate) fn initialization_window_end(&self, node: &NodeView) -> DateTime<Utc> {
        time::saturating_add(node.created_at, self.initialization_window)
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            conventions: Conventions::TAINTSYNC,
            owner: Some("embedded:default".into()),
            initialization_window: TimeDelta::minutes(10),
            gates: FeatureGates::default(),
            is_outdated: None,
        }
    }
}
