use chrono::{DateTime, Utc};

use crate::model::{NodeView, Profile, Provenance, Rules};

/// How far a Node is in its initialization, during which it gets its one-time taints. Phases sort in order of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodePhase {
    /// Initializing, and we have not written it yet.
    New,
    /// Initializing, and our first write gave it only the taints that are safe without a consistent read.
    Joining,
    /// Fully reconciled before, but it still has the startup taint or has it again.
    Starting,
    /// Within the initialization window, so a declaration that is created late still sets its one-time taints.
    RecentlyInitialized,
    Initialized,
}

impl NodePhase {
    pub(super) fn of(node: &NodeView, provenance: Option<&Provenance<'_>>, rules: &Rules, now: DateTime<Utc>) -> Self {
        let is_managed = node.managed.annotation(rules.conventions.names.managed_taints).is_some();
        if rules.conventions.profile == Profile::ClusterApi {
            return if is_managed { Self::Initialized } else { Self::New };
        }
        let has_startup_taint = rules.conventions.has_startup_taint(node);
        if !has_startup_taint && rules.initialization_window_end(node) <= now {
            Self::Initialized
        } else if !is_managed {
            Self::New
        } else if provenance.is_some_and(|provenance| provenance.is_joining) {
            Self::Joining
        } else if has_startup_taint {
            Self::Starting
        } else {
            Self::RecentlyInitialized
        }
    }

    pub fn is_initializing(self) -> bool {
        self <= Self::Starting
    }
}
