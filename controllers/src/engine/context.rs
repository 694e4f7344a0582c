//! What every component of the engine shares: the time, the timer queue and the outgoing commands.

use std::time::{Duration, Instant};

use fastrand::Rng;
use taintsync_core::{
    model::{Name, ObjectRef},
    support::{Backoff, TimerQueue},
};

use super::{
    event::Event,
    protocol::{Command, Now, Request, RequestId},
};

/// A position in the sequence of requests. A request with a greater ID was sent later.
pub(super) type LogicalTime = RequestId;

/// `Node` and `Object` enqueue their subject when they expire. The others only cause a poll.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Node(Name),
    Object(ObjectRef),
    AdmissionPolicy,
    EventQueue,
    NodeReconciler,
    ObjectWriter,
    ReadBarrier,
    Recovery,
    WatchCatchUp,
    Workloads,
}

pub(crate) struct Context {
    pub(super) now: Now,
    pub(super) timers: TimerQueue<Timer, Instant>,
    pub(super) commands: Vec<Command>,
    /// Kubernetes Events for the [`EventQueue`](super::event_queue::EventQueue).
    pub(super) events: Vec<Event>,
    last_id: RequestId,
    jitter: Rng,
}

impl Context {
    pub(super) fn new(now: Now, seed: u64) -> Self {
        let (timers, commands, events, last_id) = <_>::default();
        Self { now, timers, commands, events, last_id, jitter: Rng::with_seed(seed) }
    }

    /// Returns a time after every request so far, and before every later one.
    pub(super) fn next_logical_time(&mut self) -> LogicalTime {
        self.last_id.0 += 1;
        self.last_id
    }

    pub(super) fn send_request(&mut self, request: Request) -> RequestId {
        let id = self.next_logical_time();
        self.commands.push(Command::Request(id, request));
        id
    }

    /// Returns true if `time` is `None` or has passed. Otherwise sets `timer` to it.
    pub(super) fn poll_deadline(&mut self, timer: &Timer, time: Option<Instant>) -> bool {
        let pending = time.filter(|&time| self.now.instant < time);
        if pending.is_some() {
            self.timers.set(timer, pending);
        }
        pending.is_none()
    }

    pub(super) fn record_failure(&mut self, backoff: &mut Backoff, max_delay: Duration, retry_after: Duration) {
        backoff.record_failure(self.now.instant, max_delay, retry_after, &mut self.jitter);
    }

    #[cfg(test)]
    pub(super) fn for_test() -> Self {
        Self::new(Now { instant: Instant::now(), wall: "2026-01-01T00:00:00Z".parse().unwrap() }, 0)
    }
}
