//! A snapshot of one cluster: its Nodes, its declarations and the other inputs of `decide`.

use anyhow::{Context, Result};
use kube::core::Status;
use taintsync_controllers::{
    client::ApiClient,
    inspect::{self, DeclarationObject},
};
use taintsync_core::{
    Rules,
    index::ClusterIndex,
    model::{Cause, Declaration, DeclarationState, FreezeCause, NodeView, Profile, Scope, ScopeUids},
};

use super::session::Session;

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) scope: Scope,
    pub(crate) client: ApiClient,
    pub(crate) index: ClusterIndex,
    pub(crate) rules: Rules,
    /// Why no Node would be written.
    pub(crate) freeze: Option<Cause>,
    /// Needed to detect orphans. `None` if reading them is forbidden.
    pub(crate) scope_uids: Option<ScopeUids>,
}

impl Cluster {
    pub(crate) async fn fetch(session: &Session, scope: &Scope, client: ApiClient) -> Result<Self> {
        let rules = session.settings.rules(scope);
        let index = ClusterIndex::new(&rules.conventions);
        let mut cluster = Self { scope: scope.clone(), client, index, rules, freeze: None, scope_uids: None };
        cluster.refresh(session).await?;
        Ok(cluster)
    }

    pub(crate) async fn refresh(&mut self, Session { management, settings, .. }: &Session) -> Result<()> {
        let freeze = inspect::find_cluster_pause(management, settings, &self.scope).await;
        self.freeze = freeze.context("cannot list the Clusters")?;
        if self.rules.conventions.profile != Profile::ClusterApi {
            self.scope_uids = match inspect::fetch_scope_uids(management, settings, &self.scope.namespace).await {
                Err(error) if error.has_status(Status::is_forbidden) => None,
                read => Some(read.context("cannot read the namespace and the CRDs")?),
            };
        }
        Ok(())
    }

    pub(crate) fn add_objects(&mut self, session: &Session, objects: &[DeclarationObject]) {
        for found in objects.iter().filter(|found| found.object.metadata.namespace == self.scope.namespace) {
            let (scope, declaration) = session.decode(found);
            if scope == self.scope {
                self.index.insert_declaration(declaration.into());
            }
        }
    }

    pub(crate) fn add_nodes(&mut self, nodes: Vec<NodeView>) {
        for node in nodes {
            self.index.insert_node(node);
        }
    }

    /// Unpauses the cluster and its declarations. Returns true if any was paused.
    pub(crate) fn resume(&mut self) -> bool {
        let is_paused = |declaration: &&Declaration| match &declaration.state {
            DeclarationState::Active
            | DeclarationState::Frozen(FreezeCause::Invalid(..) | FreezeCause::BeingDeleted(_)) => false,
            DeclarationState::DrainPaused | DeclarationState::Frozen(_) => true,
        };
        let paused = self.index.declarations().iter().filter(is_paused);
        let resumed: Vec<_> =
            paused.map(|each| Declaration { state: DeclarationState::Active, ..each.clone() }).collect();
        let was_paused = self.freeze.take().is_some() || !resumed.is_empty();
        for declaration in resumed {
            self.index.insert_declaration(declaration.into());
        }
        was_paused
    }
}
