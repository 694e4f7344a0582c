//! A cache of the declarations and their Nodes: one list, then watches.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::{
    StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use taintsync_api::v1beta2::Reason;
use taintsync_controllers::{
    client::WatchEvent,
    inspect::{self, DeclarationObject, WatchedList},
};
use taintsync_core::{
    Problem,
    model::{Declaration, NodeView, ObjectRef, Scope},
};
use tokio::time::{Instant, sleep_until};

use super::target::{NOT_FOUND_HINT, Target};
use crate::inspect::{Cluster, Session, read_condition};

/// The poll interval for what is not watched: the Lease, the namespace, the CRDs and the Cluster.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
const MIN_DEBOUNCE: Duration = Duration::from_millis(100);
const MAX_CONCURRENT_CLUSTERS: usize = 16;

pub(super) struct StatusCache<'a> {
    targets: &'a [Target],
    entries: BTreeMap<(String, ObjectRef), Entry>,
    pub(super) clusters: BTreeMap<Scope, Result<Cluster>>,
    pub(super) outage: Option<String>,
    events: SelectAll<BoxStream<'static, CacheEvent>>,
    refresh_at: Instant,
}

pub(super) struct Entry {
    pub(super) scope: Scope,
    pub(super) declaration: Arc<Declaration>,
    /// `TaintsApplied` for the current generation.
    pub(super) reported: Option<Problem>,
    /// `status.nodes` and `status.upToDateNodes`.
    pub(super) counts: [Option<usize>; 2],
}

enum CacheEvent {
    Declaration(Box<WatchEvent<DeclarationObject>>),
    Node(Scope, Box<WatchEvent<NodeView>>),
}

/// The cache has missed events and must be listed again. Contains the error, if there was one.
pub(super) struct WatchGap(pub(super) Option<String>);

impl Entry {
    fn new(session: &Session, found: &DeclarationObject) -> Self {
        let ((scope, declaration), status) = (session.decode(found), found.object.status());
        let number = |field| status[field].as_u64().and_then(|number| number.try_into().ok());
        let nodes = number("nodes").or_else(|| status["nodeRef"].is_object().then_some(1));
        let counts = [nodes, number("upToDateNodes")];
        Self { scope, declaration: declaration.into(), reported: read_condition(&found.object), counts }
    }

    fn key(&self) -> (String, ObjectRef) {
        (self.scope.namespace.clone(), self.declaration.id.clone())
    }
}

impl<'a> StatusCache<'a> {
    pub(super) async fn list(session: &mut Session, namespace: Option<&str>, targets: &'a [Target]) -> Result<Self> {
        let local_nodes = async {
            session.settings.local_scope()?;
            Some(inspect::watch_nodes(&session.management).await.context("cannot list Nodes"))
        };
        let declarations = inspect::watch_declarations(&session.management, &session.settings, namespace);
        let (declarations, local_nodes) = tokio::join!(declarations, local_nodes);
        let WatchedList { items, events } = declarations.context("cannot list the declarations")?;
        let entries = items.into_iter().map(|found| Entry::new(session, &found));
        let mut cache = Self {
            targets,
            entries: entries.map(|entry| (entry.key(), entry)).collect(),
            clusters: BTreeMap::new(),
            outage: None,
            events: stream::select_all([events.map(|event| CacheEvent::Declaration(event.into())).boxed()]),
            refresh_at: Instant::now() + REFRESH_INTERVAL,
        };
        if let Some(missing) = targets.iter().find(|target| cache.entries.keys().all(|(_, id)| !target.matches(id))) {
            bail!("there is no {missing}; {NOT_FOUND_HINT}");
        }
        if let Some(Ok(nodes)) = &local_nodes {
            session.infer_trusted_namespace(&nodes.items);
        }
        session.trust_most_frequent(cache.list_served_namespaces());

        let mut scopes: BTreeSet<_> = cache.list_shown().map(|entry| entry.scope.clone()).collect();
        // Nodes may have orphans although no declaration is left.
        let is_shown = |scope: &Scope| targets.is_empty() && namespace.is_none_or(|name| name == scope.namespace);
        scopes.extend(session.settings.local_scope().filter(is_shown));
        scopes.retain(|scope| session.settings.check_scope(scope).is_none());
        ((), cache.outage) = tokio::join!(cache.load_clusters(session, scopes, local_nodes), session.detect_outage());
        Ok(cache)
    }

    pub(super) fn list_shown(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().filter(|entry| self.shows(&entry.declaration.id))
    }

    pub(super) fn shows_all(&self) -> bool {
        self.targets.is_empty()
    }

    pub(super) fn shows(&self, id: &ObjectRef) -> bool {
        self.shows_all() || self.targets.iter().any(|target| target.matches(id))
    }

    /// The namespaces in which the controller has reported on a declaration for this cluster without refusing it.
    fn list_served_namespaces(&self) -> impl Iterator<Item = &str> {
        let is_served = |entry: &&Entry| {
            entry.scope.cluster_name.is_none()
                && entry.reported.as_ref().is_some_and(|condition| condition.reason != Reason::NamespaceNotTrusted)
        };
        self.entries.values().filter(is_served).map(|entry| &*entry.scope.namespace)
    }

    async fn load_clusters(
        &mut self,
        session: &Session,
        scopes: BTreeSet<Scope>,
        mut local_nodes: Option<Result<WatchedList<NodeView>>>,
    ) {
        let load = async |scope: &Scope, nodes: Option<Result<_>>| {
            let client = session.get_cluster_client(scope).await?;
            let nodes = match nodes {
                Some(nodes) => nodes?,
                None => inspect::watch_nodes(&client).await.context("cannot list Nodes")?,
            };
            anyhow::Ok((Cluster::fetch(session, scope, client).await?, nodes))
        };
        let loads = scopes.iter().map(|scope| {
            let loaded = load(scope, if scope.cluster_name.is_none() { local_nodes.take() } else { None });
            async move { (scope.clone(), loaded.await) }
        });
        let mut loads = stream::iter(loads).buffer_unordered(MAX_CONCURRENT_CLUSTERS);
        while let Some((scope, loaded)) = loads.next().await {
            let cluster = loaded.map(|(mut cluster, WatchedList { items, events })| {
                let scope = scope.clone();
                self.events.push(events.map(move |event| CacheEvent::Node(scope.clone(), event.into())).boxed());
                cluster.add_nodes(items);
                cluster
            });
            self.clusters.insert(scope, cluster);
        }
        for entry in self.entries.values() {
            if let Some(Ok(cluster)) = self.clusters.get_mut(&entry.scope) {
                cluster.index.insert_declaration(entry.declaration.clone());
            }
        }
    }

    /// Waits for a relevant change, and for at least `debounce`.
    pub(super) async fn wait_for_change(&mut self, session: &Session, debounce: Duration) -> Result<(), WatchGap> {
        let earliest = Instant::now() + debounce.max(MIN_DEBOUNCE);
        let mut has_changed = false;
        loop {
            tokio::select! {
                Some(event) = self.events.next() => has_changed |= self.handle_event(session, event)?,
                () = sleep_until(earliest), if has_changed => return Ok(()),
                () = sleep_until(self.refresh_at) => {
                    self.refresh(session).await?;
                    has_changed = true;
                }
            }
        }
    }

    async fn refresh(&mut self, session: &Session) -> Result<(), WatchGap> {
        self.outage = session.detect_outage().await;
        for cluster in self.clusters.values_mut().flatten() {
            cluster.refresh(session).await.map_err(|error| WatchGap(Some(format!("{error:#}"))))?;
        }
        self.refresh_at = Instant::now() + REFRESH_INTERVAL;
        Ok(())
    }

    /// Returns true if `event` may change the overview.
    fn handle_event(&mut self, session: &Session, event: CacheEvent) -> Result<bool, WatchGap> {
        match event {
            CacheEvent::Declaration(event) => self.handle_declaration(session, *event).map(|()| true),
            CacheEvent::Node(scope, event) => {
                let Some(Ok(Cluster { index, .. })) = self.clusters.get_mut(&scope) else { return Ok(false) };
                let is_unchanged =
                    |node: &NodeView| index.node(&node.name).is_some_and(|old| old.has_same_inputs(node));
                match *event {
                    WatchEvent::Upserted(node) if is_unchanged(&node) => return Ok(false),
                    WatchEvent::Upserted(node) => index.insert_node(node),
                    WatchEvent::Deleted(node) => index.remove_node(&node.name),
                    WatchEvent::Failed(error) => return Err(WatchGap(Some(error.to_string()))),
                    _ => return Err(WatchGap(None)),
                };
                Ok(true)
            }
        }
    }

    fn handle_declaration(&mut self, session: &Session, event: WatchEvent<DeclarationObject>) -> Result<(), WatchGap> {
        let (entry, exists) = match event {
            WatchEvent::Upserted(found) => (Entry::new(session, &found), true),
            WatchEvent::Deleted(found) => (Entry::new(session, &found), false),
            WatchEvent::Failed(error) => return Err(WatchGap(Some(error.to_string()))),
            _ => return Err(WatchGap(None)),
        };
        let id = &entry.declaration.id;
        if let Some(old) = self.entries.remove(&entry.key())
            && (!exists || old.scope != entry.scope)
            && let Some(Ok(cluster)) = self.clusters.get_mut(&old.scope)
        {
            cluster.index.remove_declaration(id);
        }
        if !exists {
            return Ok(());
        }
        let is_expected = self.shows(id) && session.settings.check_scope(&entry.scope).is_none();
        match self.clusters.get_mut(&entry.scope) {
            Some(Ok(cluster)) => drop(cluster.index.insert_declaration(entry.declaration.clone())),
            None if is_expected => return Err(WatchGap(None)),
            _ => {}
        }
        self.entries.insert(entry.key(), entry);
        Ok(())
    }
}
