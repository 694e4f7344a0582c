//! List and watch, as in client-go's reflector.
//!
//! kube's watcher reports neither the resourceVersion of a list, which the read barrier needs, nor that a failed watch
//! has resumed, which ends a freeze. Nor does it survive a restore of etcd: the server accepts a watch from a version
//! that it has not reached, and sends nothing. So this lists again whenever the server may have restarted.

use std::{io, panic::resume_unwind, task::Poll, time::Duration};

use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream::BoxStream};
use http_body_util::BodyExt;
use kube::{
    client::Body,
    core::{WatchEvent as RawEvent, params::WatchParams},
};
use serde::de::DeserializeOwned;
use taintsync_core::{
    decode::RawObject,
    model::{ClaimView, NodeView, Pdb, PodView, VolumeView, WorkloadView},
    support::Backoff,
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    collection::Collection,
    error::CallError,
    list::Listing,
    request::{ApiClient, MAX_SILENT_PAUSE},
};

/// The server ends each watch after this long, so a connection that is idle for `IDLE_TIMEOUT` is dead.
const WATCH_TIMEOUT_SECONDS: u32 = 40;
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
/// A watch that ends sooner counts as a failure.
const MIN_WATCH_DURATION: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum WatchEvent<T> {
    /// Replaces everything that was received before.
    Listed(Listing<T>),
    /// The object was created or updated.
    Upserted(T),
    /// The object has the resourceVersion of its deletion.
    Deleted(T),
    /// Events are not arriving. A single failure is retried without this event, since connections do drop.
    Failed(CallError),
    Resumed,
    /// The watch cannot continue without missing events. It ends `watch_from`, and otherwise `Listed` follows.
    Expired,
}

pub type WatchStream<T> = BoxStream<'static, WatchEvent<T>>;

pub trait Watchable: DeserializeOwned + Send + 'static {
    fn resource_version(&self) -> u64;
}

macro_rules! impl_watchable {
    ($($view:ty),*) => {$(
        impl Watchable for $view {
            fn resource_version(&self) -> u64 {
                self.resource_version
            }
        }
    )*};
}
impl_watchable!(NodeView, PodView, Pdb, WorkloadView, ClaimView, VolumeView);

impl Watchable for RawObject {
    fn resource_version(&self) -> u64 {
        self.metadata.resource_version()
    }
}

/// Lists and watches `collection` until the stream is dropped. `convert` reduces or drops each object.
pub fn list_and_watch<Raw: Watchable, T: Send + 'static>(
    client: ApiClient,
    collection: Collection,
    convert: impl Fn(Raw) -> Option<T> + Send + Sync + 'static,
) -> WatchStream<T> {
    ListWatch::new(client, collection, None).into_stream(convert)
}

/// Watches `collection` from `resource_version` until [`WatchEvent::Expired`]. It never lists.
pub(crate) fn watch_from<Raw: Watchable, T: Send + 'static>(
    client: ApiClient,
    collection: Collection,
    resource_version: u64,
    convert: impl Fn(Raw) -> Option<T> + Send + Sync + 'static,
) -> WatchStream<T> {
    ListWatch::new(client, collection, Some(resource_version)).into_stream(convert)
}

/// Yields whenever the object `name` may have changed.
pub fn watch_object(client: ApiClient, collection: Collection, name: &str) -> BoxStream<'static, ()> {
    list_and_watch(client, collection.with_name(name), |_: RawObject| Some(())).map(drop).boxed()
}

/// Counts a failure, and returns the delay before the retry.
pub(crate) fn compute_retry_delay(backoff: &mut Backoff, max_delay: Duration, retry_after: Duration) -> Duration {
    let now = Instant::now().into_std();
    backoff.record_failure(now, max_delay, retry_after, &mut fastrand::Rng::new());
    backoff.retry_at(now).map_or_default(|retry_at| retry_at - now)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ListState {
    Disabled,
    Needed,
    /// The consumer has a list, and has not been told that it is outdated.
    Delivered,
}

struct ListWatch {
    client: ApiClient,
    collection: Collection,
    list_state: ListState,
    /// Where the watch resumes. `None` means that a list is needed.
    resource_version: Option<u64>,
    /// The open watch, and when it was opened.
    watch: Option<(BoxStream<'static, io::Result<String>>, Instant)>,
    /// Whether the last watch ended before its timeout, as it does when the server restarts.
    has_ended_early: bool,
    has_reported_failure: bool,
    backoff: Backoff,
    retry_delay: Option<Duration>,
}

impl ListWatch {
    fn new(client: ApiClient, collection: Collection, resource_version: Option<u64>) -> Self {
        let list_state = if resource_version.is_none() { ListState::Needed } else { ListState::Disabled };
        let (watch, has_ended_early, has_reported_failure, backoff, retry_delay) = <_>::default();
        Self {
            client,
            collection,
            list_state,
            resource_version,
            watch,
            has_ended_early,
            has_reported_failure,
            backoff,
            retry_delay,
        }
    }

    /// Runs in its own task, because a list that a busy consumer stopped polling would keep its permit. A panic in
    /// that task is resumed in the consumer, so the stream never ends silently.
    fn into_stream<Raw: Watchable, T: Send + 'static>(
        mut self,
        convert: impl Fn(Raw) -> Option<T> + Send + Sync + 'static,
    ) -> WatchStream<T> {
        let (sender, mut receiver) = mpsc::channel(16);
        let mut task = JoinSet::new();
        task.spawn(async move {
            loop {
                let event = self.next_event(&convert).await;
                let is_last = self.list_state == ListState::Disabled && matches!(event, WatchEvent::Expired);
                if sender.send(event).await.is_err() || is_last {
                    return;
                }
            }
        });
        Box::pin(futures::stream::poll_fn(move |context| match receiver.poll_recv(context) {
            Poll::Ready(None) => task.poll_join_next(context).map(|result| match result {
                Some(Err(error)) if error.is_panic() => resume_unwind(error.into_panic()),
                _ => None,
            }),
            event => event,
        }))
    }

    async fn next_event<Raw: Watchable, T>(&mut self, convert: &impl Fn(Raw) -> Option<T>) -> WatchEvent<T> {
        loop {
            if let Some(delay) = self.retry_delay.take() {
                sleep(delay).await;
            }
            let was_open = self.watch.is_some();
            let error = match self.try_next_event(convert).await {
                Ok(Some(event)) => return event,
                Ok(None) => continue,
                Err(error) => error,
            };
            let can_resume = match error {
                CallError::Throttled { .. } => true,
                CallError::Connection(_) => was_open,
                _ => matches!(error.code(), Some(401 | 403)),
            };
            self.resource_version.take_if(|_| !can_resume);
            self.close_watch();
            let delay = compute_retry_delay(&mut self.backoff, Backoff::MAX_READ_DELAY, error.retry_after());
            self.retry_delay = Some(delay);
            let tolerated_failures = match error {
                CallError::Throttled { .. } if delay > MAX_SILENT_PAUSE => 0,
                CallError::Throttled { .. } => 3,
                // An expired version is routine. A watch cache that has just started can report several in a row.
                _ if error.code() == Some(410) => 7,
                _ => 1,
            };
            if self.backoff.failure_count() > tolerated_failures {
                self.has_reported_failure = true;
                return WatchEvent::Failed(error);
            }
        }
    }

    fn close_watch(&mut self) {
        let Some((_, opened_at)) = self.watch.take() else { return };
        self.has_ended_early = (opened_at.elapsed() + MIN_WATCH_DURATION).as_secs() < WATCH_TIMEOUT_SECONDS.into();
        if opened_at.elapsed() > MIN_WATCH_DURATION {
            self.backoff = Backoff::default();
        }
    }

    /// Takes the next step: lists, opens the watch, or reads one line of it.
    async fn try_next_event<Raw: Watchable, T>(
        &mut self,
        convert: &impl Fn(Raw) -> Option<T>,
    ) -> Result<Option<WatchEvent<T>>, CallError> {
        let Some(resource_version) = self.resource_version else {
            if self.list_state != ListState::Needed {
                if self.list_state == ListState::Delivered {
                    self.list_state = ListState::Needed;
                }
                return Ok(Some(WatchEvent::Expired));
            }
            let listing = self.client.list(&self.collection, None, convert).await?;
            (self.resource_version, self.has_ended_early) = (Some(listing.resource_version), false);
            self.list_state = ListState::Delivered;
            return Ok(Some(WatchEvent::Listed(listing)));
        };
        let Some((lines, opened_at)) = &mut self.watch else {
            if self.has_ended_early && self.client.get_list_version(&self.collection).await? < resource_version {
                self.resource_version = None;
                return Ok(None);
            }
            self.open_watch(resource_version).await?;
            return Ok(std::mem::take(&mut self.has_reported_failure).then_some(WatchEvent::Resumed));
        };
        let line =
            timeout(IDLE_TIMEOUT, lines.try_next()).await?.map_err(|error| CallError::Connection(error.into()))?;
        let Some(line) = line else {
            // A server that is shutting down ends every watch at once.
            if opened_at.elapsed() <= MIN_WATCH_DURATION {
                return Err(CallError::Connection("it ends the watch at once".into()));
            }
            self.close_watch();
            return Ok(None);
        };
        let (object, to_event): (Raw, fn(T) -> WatchEvent<T>) = match serde_json::from_str(&line)? {
            RawEvent::Added(object) | RawEvent::Modified(object) => (object, WatchEvent::Upserted),
            RawEvent::Deleted(object) => (object, WatchEvent::Deleted),
            RawEvent::Bookmark(bookmark) => {
                self.resource_version = bookmark.metadata.resource_version.parse().ok();
                return Ok(None);
            }
            RawEvent::Error(status) => return Err((*status).into()),
        };
        self.resource_version = Some(object.resource_version());
        Ok(convert(object).map(to_event))
    }

    async fn open_watch(&mut self, resource_version: u64) -> Result<(), CallError> {
        let Collection { request, params, .. } = &self.collection;
        let (label_selector, field_selector) = (params.label_selector.clone(), params.field_selector.clone());
        let params = WatchParams { label_selector, field_selector, ..<_>::default() }.timeout(WATCH_TIMEOUT_SECONDS);
        let request = request.watch(&params, &resource_version.to_string())?.map(Body::from);
        let body = self.client.send(&self.collection, request).await?.into_body();
        let lines = body.into_data_stream().map_err(io::Error::other).into_async_read().lines();
        self.watch = Some((lines.boxed(), Instant::now()));
        Ok(())
    }
}
