//! Routes each watched object to the task of its cluster, and starts and stops those tasks.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};
use taintsync_core::model::{Name, Scope};
use tokio::{
    sync::mpsc,
    task::{JoinError, JoinSet},
};
use tracing::{Instrument, Span, error_span, info, warn};

use super::{cluster_task, kind_watch::KindWatch, shared::Shared};
use crate::{
    client::{Listing, WatchEvent},
    engine::Input,
    watched::{WatchState, WatchedKind, WatchedObject},
};

/// An object's kind, namespace and name.
type ObjectKey = (WatchedKind, String, Name);

struct Route {
    inbox: mpsc::UnboundedSender<Input>,
    /// The task stops when this drops to 0.
    object_count: usize,
}

struct Router {
    shared: Arc<Shared>,
    watch_states: BTreeMap<WatchedKind, WatchState>,
    /// The cluster of each object, which an edit can change.
    scopes: HashMap<ObjectKey, Scope>,
    routes: HashMap<Scope, Route>,
    cluster_tasks: JoinSet<()>,
}

/// Runs the controller until `shutdown`. The tasks restart themselves after a panic; if that fails, this returns.
pub(crate) async fn run(shared: Arc<Shared>, shutdown: impl Future<Output = ()>) -> Result<(), JoinError> {
    let kinds = WatchedKind::all(&shared.settings);
    let (sender, mut inputs) = mpsc::channel(64);
    let mut watch_tasks = JoinSet::new();
    for &kind in &kinds {
        let (shared, router) = (shared.clone(), sender.clone());
        watch_tasks.spawn(async move { KindWatch { kind, shared: &shared, router }.run_supervised().await });
    }
    let mut leadership = shared.leadership.clone();
    let watch_states = kinds.into_iter().map(|kind| (kind, WatchState::Listing)).collect();
    let mut router =
        Router { shared, watch_states, scopes: <_>::default(), routes: <_>::default(), cluster_tasks: JoinSet::new() };
    if let Some(scope) = router.shared.settings.local_scope() {
        // It runs even without declarations, since the last one may just have been deleted.
        router.ensure_route(&scope).object_count += 1;
    }
    let mut shutdown = std::pin::pin!(shutdown);
    loop {
        router.shared.metrics.leader.set(leadership.is_leader().into());
        tokio::select! {
            () = &mut shutdown => break,
            () = leadership.wait_for_change() => {}
            Some(input) = inputs.recv() => router.route_input(input),
            Some(result) = router.cluster_tasks.join_next() => result?,
            Some(result) = watch_tasks.join_next() => result?,
        }
    }
    info!("stopping");
    router.routes.clear();
    while let Some(result) = router.cluster_tasks.join_next().await {
        result?;
    }
    Ok(())
}

impl Router {
    fn route_input(&mut self, input: Input) {
        match input {
            Input::WatchState(kind, state) => self.broadcast_watch_state(kind, &state),
            Input::Objects(kind, WatchEvent::Listed(listing)) => self.split_listing(kind, listing),
            Input::Objects(kind, WatchEvent::Upserted(object)) => {
                self.assign_object(kind, &object);
                self.send(&object.scope.clone(), Input::Objects(kind, WatchEvent::Upserted(object)));
            }
            Input::Objects(kind, WatchEvent::Deleted(object)) => {
                self.unassign_object(&to_key(kind, &object), object.resource_version);
            }
            _ => {}
        }
    }

    fn broadcast_watch_state(&mut self, kind: WatchedKind, state: &WatchState) {
        match (self.watch_states.insert(kind, state.clone()), state) {
            (Some(old), new) if old == *new => return,
            (_, WatchState::Failed(cause)) => warn!("{cause}"),
            (_, WatchState::NotInstalled) => info!("{kind} are not served; continuing without them"),
            (Some(WatchState::Failed(_) | WatchState::NotInstalled), _) => info!("watching {kind}"),
            _ => {}
        }
        let failure = if let WatchState::Failed(cause) = state { Some(cause.to_string()) } else { None };
        self.shared.readiness.set_failure(&kind.to_string(), failure);
        self.routes.keys().for_each(|scope| self.send(scope, Input::WatchState(kind, state.clone())));
    }

    fn split_listing(&mut self, kind: WatchedKind, Listing { resource_version, items }: Listing<WatchedObject>) {
        let listed: HashSet<_> = items.iter().map(|object| to_key(kind, object)).collect();
        let mut items_by_scope = HashMap::<Scope, Vec<WatchedObject>>::default();
        for object in items {
            self.assign_object(kind, &object);
            items_by_scope.entry(object.scope.clone()).or_default().push(object);
        }
        for scope in self.routes.keys() {
            let items = items_by_scope.remove(scope).unwrap_or_default();
            self.send(scope, Input::Objects(kind, WatchEvent::Listed(Listing { resource_version, items })));
        }
        let deleted: Vec<_> =
            self.scopes.keys().filter(|key| key.0 == kind && !listed.contains(*key)).cloned().collect();
        for key in &deleted {
            self.unassign_object(key, resource_version);
        }
    }

    /// Records the cluster of `object`, and deletes it from its previous cluster.
    fn assign_object(&mut self, kind: WatchedKind, object: &WatchedObject) {
        let key = to_key(kind, object);
        if self.scopes.get(&key) != Some(&object.scope) {
            self.unassign_object(&key, object.resource_version);
            self.ensure_route(&object.scope).object_count += 1;
            self.scopes.insert(key, object.scope.clone());
        }
    }

    fn unassign_object(&mut self, key @ (kind, _, name): &ObjectKey, resource_version: u64) {
        let Some(scope) = self.scopes.remove(key) else { return };
        let tombstone = WatchedObject::tombstone(scope.clone(), name.clone(), resource_version);
        self.send(&scope, Input::Objects(*kind, WatchEvent::Deleted(tombstone)));
        let route = self.ensure_route(&scope);
        route.object_count -= 1;
        if route.object_count == 0 {
            self.routes.remove(&scope);
        }
    }

    fn ensure_route(&mut self, scope: &Scope) -> &mut Route {
        self.routes.entry(scope.clone()).or_insert_with(|| {
            let (inbox, receiver) = mpsc::unbounded_channel();
            let task =
                cluster_task::run_supervised(self.shared.clone(), scope.clone(), self.watch_states.clone(), receiver);
            // The error level is always enabled, so that every log line names its workload cluster.
            let span = if scope.cluster_name.is_some() { error_span!("cluster", name = %scope) } else { Span::none() };
            self.cluster_tasks.spawn(task.instrument(span));
            Route { inbox, object_count: 0 }
        })
    }

    fn send(&self, scope: &Scope, input: Input) {
        // The receiver is dropped only if the task has failed, which `run` reports.
        self.routes.get(scope).inspect(|route| drop(route.inbox.send(input)));
    }
}

fn to_key(kind: WatchedKind, object: &WatchedObject) -> ObjectKey {
    (kind, object.scope.namespace.clone(), object.name.clone())
}
