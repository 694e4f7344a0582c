//! One Node at a time, from a reconciler of an embedder's own.

use std::{
    borrow::Borrow,
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use chrono::Utc;
use k8s_openapi::api::core::v1::Node;
use kube::{Client, ResourceExt};
use taintsync_api::{MachineTaint, validation::is_dns_name};
use taintsync_core::{
    PropagateError, Rules, Synced, decide_for_machine, decide_release,
    model::{Cause, ManagedNodeFields, Name, NodeView},
    reconcile::{Decision, patch::Precondition},
};

use crate::{
    client::{ApiClient, CallError, Collection, PatchOutcome, patch_node},
    engine::write_conflict::{ChangeHash, WriteHistory},
    settings::Settings,
};

/// How often a write is decided again after its precondition has failed.
const MAX_ATTEMPTS: usize = 10;

/// Why a Node could not be synced.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SyncError {
    /// The list fails validation.
    #[error(transparent)]
    Taints(#[from] PropagateError),
    /// A request failed.
    #[error(transparent)]
    Call(#[from] CallError),
    /// The Node has not registered, or is deleted.
    #[error("there is no Node {0}")]
    NoNode(String),
    /// Two Nodes have one providerID.
    #[error("Nodes {} and {} both have providerID {provider_id:?}; delete the stale one", nodes[0], nodes[1])]
    AmbiguousNode {
        /// The providerID.
        provider_id: String,
        /// The names of the two.
        nodes: [String; 2],
    },
    /// Others changed the Node between every read and write.
    #[error("the taints of Node {0} keep changing; try again later")]
    Contested(String),
    /// Something keeps undoing this write, so it is not made again yet.
    #[error("{}", Cause::WriteConflict(node.as_str().into()))]
    BackingOff {
        /// The name of the Node.
        node: String,
        /// When to try again.
        retry_after: Duration,
    },
}

/// Syncs Nodes one at a time. Keep one for as long as your controller runs, since it remembers which writes
/// are being undone. Clones share that memory.
///
/// **The Node is not drained.** A NoExecute taint is set at once, and Kubernetes then deletes Pods regardless of PDBs.
/// If your users can declare one, use [`Controller`](crate::Controller).
#[derive(Clone)]
pub struct NodeSync {
    client: ApiClient,
    histories: Arc<Mutex<HashMap<Name, WriteHistory>>>,
}

impl NodeSync {
    /// A handle for the cluster of `client`.
    pub fn new(client: Client) -> Self {
        Self { client: ApiClient::new(client, Settings::MAX_IN_FLIGHT), histories: Arc::default() }
    }

    /// Syncs a Node from your cache with a list. It makes no request if nothing differs, and otherwise one
    /// conditional write; only if the cache was behind does it read the Node. Call it again when the Node changes.
    pub async fn sync(&self, node: &Node, taints: &[MachineTaint], rules: &Rules) -> Result<Synced, SyncError> {
        self.sync_view(NodeView::try_from(node).map_err(PropagateError::from)?, taints, rules).await
    }

    /// Removes your `Always` taints from a Node, and your name as its owner. Keep your finalizer until the result
    /// [`is_applied`](Synced::is_applied). It reads the Node itself, since no later call would make up for a cache that
    /// is behind. A deleted Node counts as released.
    pub async fn release(&self, name: &str, rules: &Rules) -> Result<Synced, SyncError> {
        let release = async {
            self.write(self.get_node(name).await?, rules, |node| Ok(decide_release(node, rules, Utc::now()))).await
        };
        match release.await {
            Err(SyncError::NoNode(_)) => Ok(Synced::default()),
            result => result,
        }
    }

    async fn get_node(&self, name: &str) -> Result<NodeView, SyncError> {
        // No Node has an invalid name.
        let node = if is_dns_name(name) { self.client.get(&Collection::nodes(), name).await? } else { None };
        node.ok_or_else(|| SyncError::NoNode(name.into()))
    }

    async fn sync_view(&self, node: NodeView, taints: &[MachineTaint], rules: &Rules) -> Result<Synced, SyncError> {
        self.write(node, rules, |node| decide_for_machine(node, taints, rules, Utc::now())).await
    }

    async fn write(
        &self,
        mut node: NodeView,
        rules: &Rules,
        decide: impl Fn(&NodeView) -> Result<Decision, PropagateError>,
    ) -> Result<Synced, SyncError> {
        for precondition in
            [Precondition::ManagedFields, Precondition::ResourceVersion].into_iter().cycle().take(MAX_ATTEMPTS)
        {
            let mut decision = decide(&node)?;
            let Some(update) = &mut decision.update else { return Ok(Synced::from_decision(&node, decision)) };
            let desired_taints = update.taints.clone();
            let changes = self.check_backoff(&node, update, rules)?;
            if update.taints != desired_taints {
                decision.diagnostics.push(Cause::WriteConflict(node.name.clone()).into());
            }
            match patch_node(&self.client, &node, update, precondition, ()).await? {
                PatchOutcome::Written(_) => {
                    self.record_write(&node.name, &changes);
                    return Ok(Synced::from_decision(&node, decision));
                }
                PatchOutcome::PreconditionFailed(Some(current)) => node = current,
                PatchOutcome::PreconditionFailed(None) => return Err(SyncError::NoNode(node.name.to_string())),
            }
        }
        Err(SyncError::Contested(node.name.to_string()))
    }

    /// Omits the taints that a competing writer keeps undoing from `update`, and fails if nothing else is left.
    fn check_backoff(
        &self,
        node: &NodeView,
        update: &mut ManagedNodeFields,
        rules: &Rules,
    ) -> Result<Vec<ChangeHash>, SyncError> {
        let (histories, none, now) = (self.lock(), WriteHistory::default(), Instant::now());
        let history = histories.get(&node.name).unwrap_or(&none);
        history.omit_backed_off_taints(&node.managed, update, now);
        let changes = ChangeHash::from_write(&node.managed, update, rules.conventions.names());
        let Some(retry_at) = history.retry_at(&changes, now) else { return Ok(changes) };
        Err(SyncError::BackingOff { node: node.name.to_string(), retry_after: retry_at - now })
    }

    fn record_write(&self, node: &Name, changes: &[ChangeHash]) {
        let (mut histories, now) = (self.lock(), Instant::now());
        // Node deletions are not observed, so expired entries are dropped whenever the map would grow.
        if histories.len() == histories.capacity() {
            histories.retain(|_, history| !history.is_expired(now));
        }
        histories.entry(node.clone()).or_default().record_write(changes, now);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Name, WriteHistory>> {
        self.histories.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reads a Node and syncs it with a list: one conditional write, decided again if the Node has changed meanwhile.
/// Nothing is written if nothing differs. An empty list also releases the Node.
///
/// **The Node is not drained**, as with [`NodeSync`], which suits a long-running controller better.
pub async fn sync_node(
    client: &Client,
    name: &str,
    taints: &[MachineTaint],
    rules: &Rules,
) -> Result<Synced, SyncError> {
    let nodes = NodeSync::new(client.clone());
    nodes.sync_view(nodes.get_node(name).await?, taints, rules).await
}

/// Of some Nodes, such as a reflector's `state()`, the one with exactly this providerID. It fails if two have it.
pub fn node_by_provider_id<N: Borrow<Node>>(
    nodes: impl IntoIterator<Item = N>,
    provider_id: &str,
) -> Result<Option<N>, SyncError> {
    let has_provider_id =
        |node: &Node| node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()) == Some(provider_id);
    let mut found = nodes.into_iter().filter(|node| !provider_id.is_empty() && has_provider_id(node.borrow()));
    match (found.next(), found.next()) {
        (Some(first), Some(second)) => {
            let mut nodes = [first, second].map(|node| node.borrow().name_any());
            nodes.sort();
            Err(SyncError::AmbiguousNode { provider_id: provider_id.into(), nodes })
        }
        (node, _) => Ok(node),
    }
}

/// A predicate for kube-runtime's `predicate_filter`. It changes with all that [`NodeSync`] reads, and with the
/// providerID, but not with a kubelet's heartbeat.
pub fn ignoring_heartbeats(node: &Node) -> Option<u64> {
    let NodeView { uid, provider_id, labels, managed, .. } = NodeView::try_from(node).ok()?;
    let taints: Vec<_> = managed.taints.iter().map(|taint| (taint.id(), &taint.value)).collect();
    let mut hasher = DefaultHasher::new();
    (uid, provider_id, labels, taints, &managed.annotations).hash(&mut hasher);
    Some(hasher.finish())
}
