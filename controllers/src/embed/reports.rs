//! Delivers the engines' reports to an embedder's reconcilers.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures::{Stream, channel::mpsc};
use taintsync_core::{
    CustomKind, DeclaresTaints,
    model::{ObjectRef, Scope},
};

use super::report::Report;
use crate::engine::ReportUpdate;

/// The latest [`Report`] on each object of your own kinds. The controller never writes to them; your reconciler does.
#[derive(Clone, Default)]
pub struct Reports(Arc<Mutex<BTreeMap<CustomKind, KindReports>>>);

/// An object of your own, among those of its kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct ObjectName {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

#[derive(Default)]
struct KindReports {
    objects: BTreeMap<ObjectName, StoredReport>,
    listeners: Vec<mpsc::UnboundedSender<ObjectName>>,
}

struct StoredReport {
    uid: String,
    report: Report,
    /// Identifies the cluster task that set it. An edit can move an object to another cluster, whose task may report first.
    task: Arc<Scope>,
}

impl Reports {
    /// The report on this generation of an object. There is none for a moment after each edit, and none on a standby:
    /// leave the status as it is until [`changes`](Self::changes) names the object.
    pub fn get<K: DeclaresTaints>(&self, object: &K) -> Option<Report> {
        let meta = object.meta();
        let name = ObjectName { namespace: meta.namespace.clone()?, name: meta.name.clone()? };
        let kinds = self.lock();
        let stored = kinds.get(&CustomKind::of::<K>())?.objects.get(&name)?;
        let is_current = meta.uid.as_ref() == Some(&stored.uid) && meta.generation == Some(stored.report.generation());
        is_current.then(|| stored.report.clone())
    }

    /// Yields each object of kind `K` that has a report, and then each whose report changes. Have it trigger your
    /// reconciler. The stream is unbounded, so drop it unless you read it.
    pub fn changes<K: DeclaresTaints>(&self) -> impl Stream<Item = ObjectName> + Send + Sync + use<K> {
        let (listener, changes) = mpsc::unbounded();
        let mut kinds = self.lock();
        let kind = kinds.entry(CustomKind::of::<K>()).or_default();
        kind.objects.keys().for_each(|name| drop(listener.unbounded_send(name.clone())));
        kind.listeners.push(listener);
        changes
    }

    pub(super) fn apply_update(&self, task: &Arc<Scope>, update: ReportUpdate) {
        let to_name = |id: &ObjectRef| ObjectName { namespace: task.namespace.clone(), name: id.name.to_string() };
        let mut kinds = self.lock();
        match update {
            ReportUpdate::Set { id, uid, generation, status, are_nodes_listed } => {
                let Some(kind) = id.origin.custom_kind().map(|kind| kinds.entry(kind.clone()).or_default()) else {
                    return;
                };
                let (name, report) = (to_name(&id), Report::new(&status, are_nodes_listed, generation));
                if kind.objects.get(&name).is_none_or(|old| old.uid != uid || old.report != report) {
                    kind.listeners.retain(|listener| listener.unbounded_send(name.clone()).is_ok());
                }
                kind.objects.insert(name, StoredReport { uid, report, task: task.clone() });
            }
            ReportUpdate::Withdraw(id) => {
                let Some(kind) = id.origin.custom_kind().and_then(|kind| kinds.get_mut(kind)) else { return };
                if kind.objects.get(&to_name(&id)).is_some_and(|stored| Arc::ptr_eq(&stored.task, task)) {
                    kind.objects.remove(&to_name(&id));
                }
            }
            ReportUpdate::WithdrawAll => {
                kinds.values_mut().for_each(|kind| kind.objects.retain(|_, stored| !Arc::ptr_eq(&stored.task, task)));
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<CustomKind, KindReports>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
