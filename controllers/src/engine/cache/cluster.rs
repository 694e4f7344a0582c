use std::sync::Arc;

use taintsync_core::{
    index::ClusterIndex,
    model::{Cause, NodeView, Profile, Rules, Scope},
};

use super::{change::TrackedIndex, declarations::DeclarationCache, nodes::NodeCache};
use crate::{
    settings::Settings,
    watched::{WatchState, WatchedKind},
};

pub(crate) struct ClusterCache {
    pub(crate) settings: Arc<Settings>,
    pub(crate) scope: Scope,
    pub(crate) rules: Rules,
    /// Why `settings` exclude this cluster.
    pub(crate) rejection: Option<Cause>,
    /// `declarations` and `nodes` keep it current.
    pub(crate) index: TrackedIndex,
    pub(crate) declarations: DeclarationCache,
    pub(crate) nodes: NodeCache,
}

impl ClusterCache {
    pub(crate) fn new(
        settings: Arc<Settings>,
        scope: Scope,
        watches: impl IntoIterator<Item = (WatchedKind, WatchState)>,
    ) -> Self {
        let rules = settings.rules(&scope);
        Self {
            rejection: settings.check_scope(&scope),
            index: TrackedIndex { inner: ClusterIndex::new(&rules.conventions), changes: Vec::new() },
            declarations: DeclarationCache::new(&scope, watches),
            nodes: NodeCache::new(&scope),
            settings,
            scope,
            rules,
        }
    }

    pub(crate) fn is_workload_cluster(&self) -> bool {
        self.scope.cluster_name.is_some()
    }

    /// Returns true if `--watch-filter` assigns this cluster to another controller.
    pub(crate) fn is_filtered_out(&self) -> bool {
        let label = self.declarations.cluster().and_then(|cluster| cluster.watch_filter.as_ref());
        let filter = self.settings.watch_filter.as_ref();
        filter.is_some() && self.is_workload_cluster() && label != filter
    }

    /// Returns why no Node of this cluster may be written.
    pub(crate) fn find_write_blocker(&self) -> Option<Cause> {
        let pause = || self.declarations.find_cluster_pause(&self.scope);
        self.rejection.clone().or_else(pause).or_else(|| self.nodes.failure().cloned())
    }

    /// Returns true once the declarations are listed, if this controller is responsible for the cluster.
    pub(crate) fn is_active(&self) -> bool {
        !self.declarations.is_listing() && !self.is_filtered_out()
    }

    pub(crate) fn needs_node_watch(&self) -> bool {
        self.rejection.is_none() && (!self.is_workload_cluster() || (self.is_active() && !self.declarations.is_empty()))
    }

    /// The Nodes of a workload cluster without declarations are checked once, since the last declaration may have been
    /// deleted while the controller was down. Cluster API does not clean up such Nodes.
    pub(crate) fn may_need_cleanup(&self) -> bool {
        self.rejection.is_none()
            && self.is_active()
            && self.rules.conventions.profile != Profile::ClusterApi
            && self.nodes.has_kubeconfig()
            && self.declarations.find_cluster_pause(&self.scope).is_none()
    }

    pub(crate) fn is_cleaned_up(&self) -> bool {
        let names = self.rules.conventions.names();
        let is_ours = |node: &NodeView| match node.managed.annotation(names.owner) {
            Some(owner) => Some(owner) == self.rules.owner.as_deref(),
            None => node.managed.annotation(names.managed_taints).is_some_and(|taints| !taints.is_empty()),
        };
        self.is_workload_cluster()
            && self.nodes.is_listed()
            && self.declarations.is_empty()
            && !self.index.nodes().any(is_ours)
    }
}
