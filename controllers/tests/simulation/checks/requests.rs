//! The request count is bounded by the number of changes. A lasting fault is one change, however many requests it
//! fails.

use std::collections::BTreeMap;

use chrono::TimeDelta;

use super::{Invariant, Violation, ensure};
use crate::{
    model::{Name, Time},
    run::RunConfig,
};

/// An eviction that a PDB refuses is repeated without a change. It is not counted if it comes this long after the last
/// one for its Pod. The engine's backoff reaches a minute, less its jitter.
const MIN_EVICTION_RETRY_INTERVAL: TimeDelta = TimeDelta::seconds(45);
/// A DaemonSet is not watched, but read at this interval while a Node waits for it.
const DAEMON_SET_POLL_INTERVAL: TimeDelta = TimeDelta::seconds(3);

/// The requests allowed per edit or fault, and in addition per Node and per idle Machine.
const PER_CHANGE: usize = 15;
const PER_NODE: usize = 4;
const PER_IDLE_MACHINE: usize = 2;
/// The requests allowed per Pod state change, and per randomly failed request.
const PER_SMALL_CHANGE: usize = 3;
/// The number of changes that startup counts as.
const STARTUP_CHANGE_COUNT: usize = 6;

pub(crate) struct RequestLimit {
    per_change: usize,
    limit: usize,
    request_count: usize,
    is_closed: bool,
    refused_at: BTreeMap<Name, Time>,
    daemon_set_read_at: Time,
}

impl RequestLimit {
    pub(crate) fn new(config: &RunConfig) -> Self {
        let leader_count = if config.has_election { 1 } else { 2 };
        let per_change =
            leader_count * (PER_CHANGE + PER_NODE * config.node_count + PER_IDLE_MACHINE * config.idle_machine_count);
        Self {
            per_change,
            limit: STARTUP_CHANGE_COUNT * per_change,
            request_count: 0,
            is_closed: false,
            refused_at: BTreeMap::new(),
            daemon_set_read_at: Time::default(),
        }
    }

    pub(crate) fn record_change(&mut self) {
        self.limit += self.per_change;
    }

    pub(crate) fn record_small_change(&mut self) {
        self.limit += PER_SMALL_CHANGE;
    }

    pub(crate) fn record_pdb_refusal(&mut self, pod_uid: &Name, now: Time) {
        let previous = self.refused_at.insert(pod_uid.clone(), now);
        self.limit += usize::from(previous.is_some_and(|previous| now - previous >= MIN_EVICTION_RETRY_INTERVAL));
    }

    pub(crate) fn record_daemon_set_read(&mut self, now: Time) {
        self.limit +=
            usize::from(now - std::mem::replace(&mut self.daemon_set_read_at, now) >= DAEMON_SET_POLL_INTERVAL);
    }

    /// Allows no further request. Call it once the cluster has converged.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
    }

    pub(crate) fn record_request(&mut self, request_name: &str) -> Result<(), Violation> {
        self.request_count += 1;
        ensure(!self.is_closed, Invariant::RequestsAreBounded, || format!("after convergence, {request_name}"))?;
        ensure(self.request_count <= self.limit, Invariant::RequestsAreBounded, || {
            format!("{} requests, the last {request_name}", self.request_count)
        })
    }
}
