//! What the reconciler remembers about one Node.

use std::time::{Duration, Instant};

use taintsync_core::{
    index::DesiredState,
    model::{Cause, Diagnostic, Name, NodeView, Rules, Taint},
    reconcile::{
        WriteRisk,
        patch::{self, Precondition},
    },
    support::Backoff,
};
use tracing::warn;

use super::{
    context::Context,
    gauges::{Gauge, GaugeValues},
    work_queue::Priority,
    write_conflict::{ChangeHash, WriteHistory},
};
use crate::client::CallError;

/// After this many failed preconditions in a row, writes back off.
const MAX_PRECONDITION_FAILURES: u8 = 4;

#[derive(Default)]
pub(super) struct NodeState {
    /// When it was enqueued. `None` while it needs no write, or its write is backed off.
    pub(super) enqueued_at: Option<Instant>,
    pub(super) priority: Priority,
    /// From the latest decision.
    pub(super) diagnostics: Box<[Diagnostic]>,
    pub(super) gauges: GaugeValues,
    pub(super) write_history: WriteHistory,
    /// The taints that we have seen declared for it. See `AnnotationTrust::OnlyObserved`.
    pub(super) observed_taints: Vec<Taint>,
    pub(super) has_unselected_event: bool,
    failure: Option<Box<WriteFailure>>,
    precondition_failure_count: u8,
    /// Whether a test of its content has failed although the content was unchanged.
    needs_version_precondition: bool,
}

struct WriteFailure {
    diagnostic: Diagnostic,
    /// No write starts before this.
    retry_at: Option<Instant>,
    backoff: Backoff,
    has_hung: bool,
}

impl NodeState {
    pub(super) fn write_failure(&self) -> Option<&Diagnostic> {
        self.failure.as_ref().map(|failure| &failure.diagnostic)
    }

    /// Returns true if a write has hung since the last successful one.
    pub(super) fn has_hung(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.has_hung)
    }

    /// Returns `None` if a write may start now.
    pub(super) fn retry_at(&self, now: Instant) -> Option<Instant> {
        self.failure.as_ref()?.retry_at.filter(|retry_at| now < *retry_at)
    }

    pub(super) fn choose_precondition(&self, node: &NodeView, risk: WriteRisk) -> Precondition {
        let is_version_current = self.precondition_failure_count == 0 && node.written_version.is_none();
        if self.needs_version_precondition || (is_version_current && patch::has_many_taints(node)) {
            Precondition::ResourceVersion
        } else if risk == WriteRisk::HarmfulIfStale {
            Precondition::ManagedFieldsAndLabels
        } else {
            Precondition::ManagedFields
        }
    }

    /// Returns until when a write of `changes` must wait, after errors or a write conflict.
    pub(super) fn check_backoff(&mut self, node: &Name, changes: &[ChangeHash], now: Instant) -> Option<Instant> {
        if self.failure.as_ref().is_some_and(|failure| failure.backoff.failure_count() > 0) {
            return self.retry_at(now);
        }
        let retry_at = self.write_history.retry_at(changes, now)?;
        self.set_failure(Cause::WriteConflict(node.clone())).retry_at = Some(retry_at);
        Some(retry_at)
    }

    pub(super) fn skip_backoff(&mut self) {
        self.failure.iter_mut().for_each(|failure| failure.retry_at = None);
    }

    pub(super) fn record_success(&mut self, node: &Name, changes: &[ChangeHash], now: Instant) {
        self.write_history.record_write(changes, now);
        (self.precondition_failure_count, self.needs_version_precondition, self.failure) = (0, false, None);
        if self.write_history.has_conflict(changes) {
            self.check_backoff(node, changes, now);
        }
    }

    pub(super) fn require_version_precondition(&mut self) {
        self.needs_version_precondition = true;
    }

    pub(super) fn record_failed_precondition(&mut self, node: &Name, cx: &mut Context) {
        self.precondition_failure_count = self.precondition_failure_count.saturating_add(1);
        if self.precondition_failure_count > MAX_PRECONDITION_FAILURES {
            self.back_off(Cause::PreconditionKeepsFailing(node.clone()), cx);
        }
    }

    pub(super) fn record_error(&mut self, node: &Name, error: &CallError, cx: &mut Context) {
        let cause = match error {
            CallError::Timeout(_) => Cause::WriteTimedOut(node.clone()),
            CallError::Refused(_) => Cause::WriteRefused(node.clone(), error.to_string()),
            _ => Cause::WriteFailed(node.clone(), error.to_string()),
        };
        self.back_off(cause, cx);
    }

    pub(super) fn record_hanging_write(&mut self, node: &Name, now: Instant) {
        let failure = self.set_failure(Cause::WriteTimedOut(node.clone()));
        (failure.retry_at, failure.has_hung) = (Some(now), true);
    }

    /// For a Node that needs no write: clears its failure, or returns when to try that again.
    ///
    /// During a drain or a write conflict the failure is kept between writes, so that the status does not flap.
    pub(super) fn expire_failure(&mut self, now: Instant) -> Option<Instant> {
        let failure = self.failure.as_ref()?;
        let expires_at = match failure.diagnostic.cause {
            Cause::WriteConflict(_) | Cause::PreconditionKeepsFailing(_) => failure.retry_at,
            _ if self.gauges.get(Gauge::InRollout) > 0 => failure.retry_at.map(|time| time + Backoff::MAX_WRITE_DELAY),
            _ => None,
        };
        self.failure.take_if(|_| expires_at <= Some(now));
        self.failure.as_ref().and(self.retry_at(now).or(expires_at))
    }

    fn back_off(&mut self, cause: Cause, cx: &mut Context) {
        let failure = self.set_failure(cause);
        cx.record_failure(&mut failure.backoff, Backoff::MAX_WRITE_DELAY, Duration::ZERO);
        failure.retry_at = failure.backoff.retry_at(cx.now.instant);
    }

    /// Replaces the failure's cause, and logs it if it is new.
    fn set_failure(&mut self, cause: Cause) -> &mut WriteFailure {
        if self.write_failure().is_none_or(|old| old.cause != cause) {
            warn!("{cause}");
        }
        let (backoff, has_hung) = self.failure.as_ref().map_or_default(|old| (old.backoff, old.has_hung));
        self.failure.insert(Box::new(WriteFailure { diagnostic: cause.into(), retry_at: None, backoff, has_hung }))
    }

    /// Adds the currently declared taints to `observed_taints`, and drops those that are no longer managed.
    pub(super) fn record_observed_taints(&mut self, node: &NodeView, desired: &DesiredState<'_>, rules: &Rules) {
        let managed: Vec<_> = node.managed.taint_ids_in(rules.conventions.names().managed_taints).collect();
        self.observed_taints.retain(|taint| managed.contains(&taint.id()));
        for declared in desired.declarations.iter().flat_map(|declaration| &declaration.taints) {
            if self.observed_taints.iter().all(|taint| taint.id() != declared.into()) {
                self.observed_taints.push(Taint::new(&declared.key, declared.effect));
            }
        }
    }
}
