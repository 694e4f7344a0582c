//! Watches one kind in the management cluster, for all clusters.

use std::time::Duration;

use futures::StreamExt;
use kube::core::Status;
use taintsync_api::names::cluster_api;
use taintsync_core::{model::FreezeCause, support::Backoff};
use tokio::{sync::mpsc, time::sleep};
use tracing::{Instrument, error_span};

use super::{shared::Shared, supervisor::Supervisor};
use crate::{
    client::{
        Listing, WatchEvent,
        list_watch::{WatchStream, compute_retry_delay, list_and_watch},
    },
    engine::Input,
    watched::{KubeconfigSecret, ServedKind, WatchState, WatchedKind, WatchedObject},
};

/// Sends `Input::Objects` and `Input::WatchState` to the router.
pub(super) struct KindWatch<'a> {
    pub(super) kind: WatchedKind,
    pub(super) shared: &'a Shared,
    pub(super) router: mpsc::Sender<Input>,
}

impl KindWatch<'_> {
    pub(super) async fn run_supervised(self) {
        let mut supervisor = Supervisor::default();
        while let Err(restart) = supervisor.run(self.run()).instrument(error_span!("watch", kind = %self.kind)).await {
            self.send_failure(restart.cause).await;
            sleep(restart.delay).await;
        }
    }

    async fn run(&self) {
        let (kind, mut backoff, mut was_installed) = (self.kind, Backoff::default(), false);
        loop {
            match kind.discover(&self.shared.management).await {
                Ok(Some(served)) => {
                    was_installed = true;
                    self.forward_events(served, &mut backoff).await;
                }
                Ok(None) if kind.is_optional() => {
                    // Its objects were deleted with the CRD. Their taints stay, as orphans.
                    if std::mem::take(&mut was_installed) {
                        self.send(Input::Objects(kind, WatchEvent::Listed(Listing::empty()))).await;
                    }
                    self.send(Input::WatchState(kind, WatchState::NotInstalled)).await;
                }
                Ok(None) => self.send_failure("its CRD is missing".into()).await,
                Err(error) => self.send_failure(error.to_string()).await,
            }
            sleep(compute_retry_delay(&mut backoff, Backoff::MAX_READ_DELAY, Duration::ZERO)).await;
        }
    }

    /// Returns when the CRD is deleted, or no longer serves this version.
    async fn forward_events(&self, served: ServedKind, backoff: &mut Backoff) {
        let mut events = self.open_watch(served);
        while let Some(event) = events.next().await {
            match event {
                WatchEvent::Failed(error) => {
                    self.send_failure(error.to_string()).await;
                    if error.has_status(Status::is_not_found) {
                        return;
                    }
                }
                WatchEvent::Listed(_) | WatchEvent::Resumed => {
                    *backoff = Backoff::default();
                    self.send(Input::Objects(self.kind, event)).await;
                    self.send(Input::WatchState(self.kind, WatchState::Watching(served))).await;
                }
                _ => self.send(Input::Objects(self.kind, event)).await,
            }
        }
    }

    fn open_watch(&self, served: ServedKind) -> WatchStream<WatchedObject> {
        let (client, kind, mode) = (self.shared.management.clone(), self.kind, self.shared.settings.mode);
        let collection = served.collection(self.shared.settings.namespace.as_deref());
        if kind == WatchedKind::Kubeconfigs {
            return list_and_watch(
                client,
                collection.with_labels(cluster_api::CLUSTER_NAME),
                KubeconfigSecret::into_object,
            );
        }
        list_and_watch(client, collection, move |object| Some(WatchedObject::decode(kind, mode, &object)))
    }

    async fn send_failure(&self, error: String) {
        let cause = FreezeCause::WatchFailed { resource: self.kind.to_string(), error };
        self.send(Input::WatchState(self.kind, WatchState::Failed(cause))).await;
    }

    async fn send(&self, input: Input) {
        // The receiver is dropped only at shutdown, which aborts this task.
        drop(self.router.send(input).await);
    }
}
