//! Queues and sends the patches of `status_writer` and `template_writer`. Each patch is conditional on the object's
//! resourceVersion, so an object has at most one in flight.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, Hash},
    time::{Duration, Instant},
};

use foldhash::{HashMap, fast::FixedState};
use taintsync_api::Kind;
use taintsync_core::{model::ObjectRef, status::DeclarationStatus, support::Backoff};
use tracing::warn;

use super::{
    context::{Context, Timer},
    event::Event,
    protocol::{Request, RequestId},
    status_writer::{StatusInputs, StatusPatch, StatusWriter},
    template_writer,
    work_queue::Priority,
};
use crate::{
    client::{CallError, PatchKind},
    watched::WatchedKind,
};

/// The time between two bulk patches while Nodes are being written.
const BUSY_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CONCURRENT_PATCHES: usize = 4;
/// Beyond this many, urgent Machines are queued as bulk work.
const MAX_URGENT_OBJECTS: usize = 16;
/// How many objects one poll processes, so that new inputs are handled in between.
const BATCH_SIZE: usize = 128;

#[derive(Default)]
pub(super) struct ObjectWriter {
    states: HashMap<ObjectRef, ObjectState>,
    /// All groups, and the Machines that a user is probably waiting for.
    urgent: BTreeSet<ObjectRef>,
    bulk: BTreeSet<ObjectRef>,
    /// Each patch, with the Event to create unless it meets a conflict.
    in_flight: BTreeMap<RequestId, (ObjectRef, Option<Event>)>,
    pub(super) paused_until: Option<Instant>,
    last_bulk_patch_at: Option<Instant>,
}

#[derive(Default)]
struct ObjectState {
    /// The next patch waits until the cache has at least this resourceVersion.
    min_version: u64,
    /// The generation of the latest status patch, unless that failed.
    status_generation: Option<i64>,
    backoff: Backoff,
    status_repeats: RepeatDetector,
    template_repeats: RepeatDetector,
    status_writer: StatusWriter,
}

/// Backs off when the same content is written repeatedly, which means that a competing writer undoes it.
#[derive(Default)]
struct RepeatDetector {
    content_hash: u64,
    backoff: Backoff,
}

impl RepeatDetector {
    fn record_write(&mut self, content: impl Hash, cx: &mut Context) {
        let content_hash = FixedState::default().hash_one(content);
        if self.content_hash == content_hash {
            cx.record_failure(&mut self.backoff, Backoff::MAX_WRITE_DELAY, Duration::ZERO);
        } else {
            *self = Self { content_hash, backoff: Backoff::default() };
        }
    }
}

impl ObjectWriter {
    pub(super) fn enqueue(&mut self, id: &ObjectRef, priority: Priority) {
        if id.kind != Kind::Machine || (priority != Priority::Bulk && self.urgent.len() < MAX_URGENT_OBJECTS) {
            self.bulk.remove(id);
            self.urgent.insert(id.clone());
        } else if !self.urgent.contains(id) {
            self.bulk.insert(id.clone());
        }
    }

    /// Clears the object's repeat backoffs and status timers, unless its patches are failing.
    pub(super) fn handle_new_generation(&mut self, id: &ObjectRef) {
        if let Some(state) = self.states.get_mut(id).filter(|state| state.backoff.failure_count() == 0) {
            state.status_repeats.backoff.skip_delay();
            state.template_repeats.backoff.skip_delay();
            (state.status_writer.recompute_at, state.status_writer.progress_due_at) = (None, None);
        }
        self.enqueue(id, Priority::Urgent);
    }

    pub(super) fn remove(&mut self, id: &ObjectRef, cx: &mut Context) {
        self.states.remove(id);
        self.urgent.remove(id);
        self.bulk.remove(id);
        // The reply must not be applied to a new object with the same name.
        self.in_flight.retain(|_, (patched, _)| patched != id);
        cx.timers.set(&Timer::Object(id.clone()), None);
    }

    /// After a restore of etcd, a `min_version` may never be reached.
    pub(super) fn handle_relist(&mut self, kind: WatchedKind) {
        self.in_flight.retain(|_, (id, _)| WatchedKind::of(id) != kind);
        self.states
            .iter_mut()
            .filter(|(id, _)| WatchedKind::of(id) == kind)
            .for_each(|(_, state)| state.min_version = 0);
    }

    pub(super) fn poll(&mut self, inputs: &mut StatusInputs<'_>, cx: &mut Context) {
        if !cx.poll_deadline(&Timer::ObjectWriter, self.paused_until) {
            return;
        }
        let is_busy = inputs.reconciler.is_busy(cx.now.instant);
        for _ in 0..BATCH_SIZE {
            if self.in_flight.len() >= MAX_CONCURRENT_PATCHES {
                return;
            }
            // Groups sort last, and are what `kubectl wait` usually waits for.
            if let Some(id) = self.urgent.pop_last() {
                self.sync_object(&id, inputs, cx);
                continue;
            }
            let next_bulk_patch_at = self.last_bulk_patch_at.filter(|_| is_busy).map(|time| time + BUSY_INTERVAL);
            if self.bulk.is_empty() || !cx.poll_deadline(&Timer::ObjectWriter, next_bulk_patch_at) {
                return;
            }
            if self.bulk.pop_first().and_then(|id| self.sync_object(&id, inputs, cx)).is_some() {
                self.last_bulk_patch_at = Some(cx.now.instant);
            }
        }
        cx.timers.set(&Timer::ObjectWriter, Some(cx.now.instant));
    }

    /// Sends the next patch that the object `id` needs, if any.
    fn sync_object(&mut self, id: &ObjectRef, inputs: &mut StatusInputs<'_>, cx: &mut Context) -> Option<RequestId> {
        let (cache, now) = (inputs.cache, cx.now.instant);
        let (served, object) = cache.declarations.served_kind(id).zip(cache.declarations.get(id))?;
        let state = self.states.entry(id.clone()).or_default();
        // The reply, or its watch event, enqueues the object again.
        if self.in_flight.values().any(|(patched, _)| patched == id) || object.resource_version < state.min_version {
            return None;
        }
        let backoffs = [state.backoff, state.status_repeats.backoff, state.template_repeats.backoff];
        let retry_at = backoffs.into_iter().filter_map(|backoff| backoff.retry_at(now)).max();
        if !cx.poll_deadline(&Timer::Object(id.clone()), retry_at.max(state.status_writer.recompute_at)) {
            return None;
        }
        let template_patch = template_writer::build_next_patch(object, cache);
        // A template patch that keeps failing alternates with the status, which would otherwise starve.
        let is_status_next = template_patch.is_none() || state.backoff.failure_count() % 2 == 1;
        // Another controller may serve a cluster that we reject, so we report that once per generation.
        let is_rejection_reported = cache.rejection.is_some() && state.status_generation == Some(object.generation);
        let status_patch = (is_status_next && !is_rejection_reported)
            .then(|| state.status_writer.sync_status(served, object, inputs, cx));

        let (kind, patch, event) = if let Some(StatusPatch { patch, status, event }) = status_patch.flatten() {
            let DeclarationStatus { cause, node_count, up_to_date_count, .. } = status;
            let content = (object.generation, cause.reason(), cause.to_string(), node_count, up_to_date_count);
            state.status_repeats.record_write(content, cx);
            // A retry of a failed patch is no sign of a competing writer.
            if state.status_generation.replace(object.generation).is_none() {
                state.status_repeats.backoff.skip_delay();
            }
            (PatchKind::Status, patch, event)
        } else {
            let patch = template_patch?;
            if patch["metadata"]["managedFields"].is_null() {
                state.template_repeats.record_write((&patch["spec"], &patch["metadata"]["labels"]), cx);
            }
            (PatchKind::Merge, patch, None)
        };
        state.min_version = object.resource_version;
        let request_id = cx.send_request(Request::PatchObject { id: id.clone(), served, kind, patch });
        self.in_flight.insert(request_id, (id.clone(), event));
        Some(request_id)
    }

    /// Handles [`Reply::NotSent`](super::protocol::Reply::NotSent).
    pub(super) fn cancel_write(&mut self, request_id: RequestId, now: Instant) {
        let Some((id, _)) = self.in_flight.remove(&request_id) else { return };
        // Nothing was written, so there is nothing to delay or to detect a repetition of.
        if let Some(state) = self.states.get_mut(&id) {
            *state = ObjectState { backoff: state.backoff, ..<_>::default() };
            state.status_writer.progress_due_at = Some(now);
        }
        self.enqueue(&id, Priority::Urgent);
    }

    pub(super) fn finish_write(&mut self, request_id: RequestId, result: Result<u64, CallError>, cx: &mut Context) {
        let Some((id, event)) = self.in_flight.remove(&request_id) else { return };
        let Some(state) = self.states.get_mut(&id) else { return };
        let has_changed = |error: &CallError| error.has_status(|status| status.is_not_found() || status.is_conflict());
        cx.events.extend(event.filter(|_| !result.as_ref().is_err_and(has_changed)));
        match result {
            Ok(version) if version > state.min_version => {
                (state.min_version, state.backoff) = (version, Backoff::default());
            }
            // The object has changed, and the watch will deliver it.
            Err(error) if has_changed(&error) => {
                (state.min_version, state.status_generation) = (state.min_version + 1, None);
            }
            result => {
                let retry_after = result.as_ref().err().map_or_default(CallError::retry_after);
                if state.backoff.failure_count() == 0 {
                    let cause = result.map_or_else(|error| error.to_string(), |_| "the server drops our fields".into());
                    warn!("cannot write {id}: {cause}");
                }
                cx.record_failure(&mut state.backoff, Backoff::MAX_WRITE_DELAY, retry_after);
                state.status_generation = None;
            }
        }
        self.enqueue(&id, Priority::Bulk);
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }
}
