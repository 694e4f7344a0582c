//! Creates Events one at a time, at lower priority than all other writes. One that fails is logged and dropped.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use taintsync_core::support::Backoff;
use tracing::{debug, warn};

use super::{
    context::{Context, Timer},
    event::Event,
    protocol::{Request, RequestId},
};
use crate::client::CallError;

/// Beyond this length, the oldest Events are dropped.
const MAX_QUEUE_LENGTH: usize = 1000;
/// The time between two Events while other writes are in progress.
const BUSY_INTERVAL: Duration = Duration::from_millis(500);
/// Other writes count as in progress until there has been none for this long, as between joining Nodes.
const IDLE_THRESHOLD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct EventQueue {
    queue: VecDeque<Event>,
    request: Option<RequestId>,
    last_sent_at: Option<Instant>,
    /// When a Node or a status was last being written.
    pub(super) last_busy_at: Option<Instant>,
    backoff: Backoff,
}

impl EventQueue {
    pub(super) fn poll(&mut self, cx: &mut Context) {
        self.queue.extend(std::mem::take(&mut cx.events));
        self.queue.drain(..self.queue.len().saturating_sub(MAX_QUEUE_LENGTH));
        if self.request.is_some() || self.queue.is_empty() {
            return;
        }
        let due_at = self
            .last_sent_at
            .zip(self.last_busy_at)
            .map(|(sent, busy)| (sent + BUSY_INTERVAL).min(busy + IDLE_THRESHOLD));
        if cx.poll_deadline(&Timer::EventQueue, due_at.max(self.backoff.retry_at(cx.now.instant))) {
            self.request = self.queue.pop_front().map(|event| cx.send_request(Request::CreateEvent(event)));
            self.last_sent_at = Some(cx.now.instant);
        }
    }

    pub(super) fn handle_reply(&mut self, id: RequestId, result: Result<(), CallError>, cx: &mut Context) {
        if self.request.take_if(|request| *request == id).is_none() {
            return;
        }
        let Err(error) = result else { return self.backoff = Backoff::default() };
        if self.backoff.failure_count() == 0 {
            warn!("cannot record an Event: {error}");
        } else {
            debug!("cannot record an Event: {error}");
        }
        cx.record_failure(&mut self.backoff, Backoff::MAX_READ_DELAY, error.retry_after());
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.request.is_none()
    }
}

#[cfg(test)]
mod tests {
    use taintsync_core::model::NodeView;

    use super::*;
    use crate::engine::protocol::Command;

    #[test]
    fn a_short_gap_between_writes_does_not_release_the_queue() {
        let mut cx = Context::for_test();
        let mut queue = EventQueue { last_busy_at: Some(cx.now.instant), ..EventQueue::default() };
        cx.events = vec![Event::for_node(&NodeView::default(), "TaintsChanged", String::new()); 2];
        queue.poll(&mut cx);
        let [Command::Request(first, _)] = std::mem::take(&mut cx.commands)[..] else { panic!("expected one request") };
        queue.handle_reply(first, Ok(()), &mut cx);
        queue.poll(&mut cx);
        assert_eq!((cx.commands.len(), cx.timers.next_deadline()), (0, Some(cx.now.instant + IDLE_THRESHOLD)));
        cx.now.instant += IDLE_THRESHOLD;
        queue.poll(&mut cx);
        assert_eq!(cx.commands.len(), 1);
    }
}
