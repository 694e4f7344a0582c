//! Decides when a write to a Node may start. Nothing queues after this, so a write is sent as soon as it is decided.
//!
//! | Limit | Applies to | Value |
//! |---|---|---|
//! | Concurrency | All writes and evictions | `--max-in-flight`, halved by each 429 |
//! | Window | Bulk writes that are not slow | Grows with the round-trip time to the API server |
//! | Slow writes | Stalled lanes | Half of the concurrency, so that a hanging webhook delays only its own pool |

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use taintsync_core::model::Name;

use super::{
    protocol::RequestId,
    work_queue::{Lane, MAX_URGENT_WRITES, Priority, QueueEntry, WorkQueue},
};

/// A write that takes longer no longer counts toward the window.
const SLOW_WRITE_THRESHOLD: Duration = Duration::from_millis(250);
/// A lane with this many slow writes is stalled.
const STALLED_WRITE_COUNT: usize = 3;
const MIN_WINDOW: usize = 5;
/// The window is sized to start a write this often. A larger one would only queue in the server, ahead of joining Nodes.
const TARGET_INTERVAL: Duration = Duration::from_micros(700);
/// After a 429, the concurrency doubles at this interval.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct InFlightWrite<T> {
    pub(super) id: RequestId,
    pub(super) queued_in: QueueEntry,
    pub(super) started_at: Instant,
    pub(super) details: T,
}

pub(super) struct WriteLimiter<T> {
    /// At most one write per Node.
    pub(super) in_flight: BTreeMap<Name, InFlightWrite<T>>,
    /// The fastest write so far waited in no queue, so it approximates the round-trip time.
    min_latency: Option<Duration>,
    throttle: Option<Throttle>,
}

/// The effect of the latest 429.
#[derive(Clone, Copy)]
struct Throttle {
    concurrency: usize,
    since: Instant,
    paused_until: Instant,
}

impl<T> Default for WriteLimiter<T> {
    fn default() -> Self {
        Self { in_flight: BTreeMap::new(), min_latency: None, throttle: None }
    }
}

impl<T> WriteLimiter<T> {
    /// Takes the next Node whose write may start now from `queue`.
    pub(super) fn admit_next(
        &self,
        queue: &mut WorkQueue,
        max_in_flight: usize,
        now: Instant,
    ) -> Option<(Name, QueueEntry)> {
        let concurrency = self.concurrency(max_in_flight, now);
        if self.in_flight.len() >= concurrency || self.throttle.is_some_and(|throttle| now < throttle.paused_until) {
            return None;
        }
        let is_slow =
            |write: &&InFlightWrite<T>| write.is_slow(now) || self.is_stalled(&write.queued_in.bulk_lane, now);
        let (slow, active): (Vec<_>, Vec<_>) = self.in_flight.values().partition(is_slow);
        let may_add_slow = slow.len() < concurrency.div_ceil(2);
        // A whole window may turn out to hang, so it leaves a quarter of the concurrency to others. It is closed during
        // an urgent write, which is usually followed by another to the same Node.
        let is_window_open = active.len() < self.window().min(concurrency - concurrency / 4)
            && active.iter().all(|write| write.queued_in.lane != Lane::Urgent);
        let admits = |lane: &Lane| match lane {
            Lane::Urgent => active.len() < MAX_URGENT_WRITES,
            _ if self.is_stalled(lane, now) => may_add_slow,
            // While half of the writes hang, a lane gets one at a time, so many small hanging pools cannot take the rest.
            _ => {
                is_window_open
                    && (may_add_slow || self.in_flight.values().all(|write| write.queued_in.bulk_lane != *lane))
            }
        };
        loop {
            let (name, entry) = queue.pop(admits)?;
            if entry.lane != Lane::Urgent || !self.is_stalled(&entry.bulk_lane, now) {
                return Some((name, entry));
            }
            queue.push(&name, entry.bulk_lane, Priority::Bulk);
        }
    }

    pub(super) fn is_stalled(&self, lane: &Lane, now: Instant) -> bool {
        let slow_writes =
            self.in_flight.values().filter(|write| write.is_slow(now) && write.queued_in.bulk_lane == *lane);
        *lane == Lane::Hung || slow_writes.count() >= STALLED_WRITE_COUNT
    }

    pub(super) fn concurrency(&self, max_in_flight: usize, now: Instant) -> usize {
        let recovered = self.throttle.map_or(usize::MAX, |throttle| {
            throttle.concurrency.saturating_mul(2_usize.saturating_pow(throttle.count_intervals(now)))
        });
        recovered.min(max_in_flight).max(1)
    }

    fn window(&self) -> usize {
        let size = self.min_latency.unwrap_or_default().as_micros() / TARGET_INTERVAL.as_micros();
        usize::try_from(size).unwrap_or(usize::MAX).max(MIN_WINDOW)
    }

    pub(super) fn remove_write(&mut self, id: RequestId) -> Option<InFlightWrite<T>> {
        self.in_flight.extract_if(.., |_, write| write.id == id).next().map(|(_, write)| write)
    }

    pub(super) fn record_latency(&mut self, latency: Duration) {
        self.min_latency = self.min_latency.into_iter().chain([latency]).min();
    }

    /// Handles a 429 for a write that has just been removed.
    pub(super) fn record_throttling(&mut self, retry_after: Duration, max_in_flight: usize, now: Instant) {
        let concurrency = ((self.in_flight.len() + 1).min(self.concurrency(max_in_flight, now)) / 2).max(1);
        let paused_until = self.throttle.map_or(now, |throttle| throttle.paused_until).max(now + retry_after);
        (self.throttle, self.min_latency) = (Some(Throttle { concurrency, since: now, paused_until }), None);
    }

    pub(super) fn has_active_write(&self, now: Instant) -> bool {
        self.in_flight.values().any(|write| !write.is_slow(now))
    }

    /// Returns when a limit may rise even if no write ends.
    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let throttle = self.throttle.into_iter().flat_map(|throttle| {
            [
                throttle.paused_until,
                throttle.since + RECOVERY_INTERVAL * throttle.count_intervals(now).saturating_add(1),
            ]
        });
        self.in_flight
            .values()
            .map(|write| write.started_at + SLOW_WRITE_THRESHOLD)
            .chain(throttle)
            .filter(|time| now < *time)
            .min()
    }
}

impl<T> InFlightWrite<T> {
    fn is_slow(&self, now: Instant) -> bool {
        self.started_at + SLOW_WRITE_THRESHOLD <= now
    }
}

impl Throttle {
    fn count_intervals(self, now: Instant) -> u32 {
        u32::try_from((now - self.since).as_secs() / RECOVERY_INTERVAL.as_secs()).unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use taintsync_api::Kind;
    use taintsync_core::model::{ObjectRef, Origin};

    use super::*;

    struct Fixture {
        queue: WorkQueue,
        limiter: WriteLimiter<()>,
        now: Instant,
    }

    impl Fixture {
        fn with_pool(pool: &str, priority: Priority) -> Self {
            let mut fixture = Self { queue: <_>::default(), limiter: <_>::default(), now: Instant::now() };
            fixture.enqueue_pool(pool, priority);
            fixture
        }

        fn enqueue_pool(&mut self, pool: &str, priority: Priority) {
            let lane = Lane::Groups(
                [ObjectRef { kind: Kind::MachinePool, origin: Origin::Taintsync, name: pool.into() }].into(),
            );
            (0..100).for_each(|index| self.queue.push(&format!("{pool}-{index}").into(), lane.clone(), priority));
        }

        /// Starts writes that never end, and returns how many are in flight.
        fn start_writes(&mut self) -> usize {
            while let Some((name, queued_in)) = self.limiter.admit_next(&mut self.queue, 32, self.now) {
                let write = InFlightWrite { id: RequestId(0), queued_in, started_at: self.now, details: () };
                self.limiter.in_flight.insert(name, write);
            }
            self.now += SLOW_WRITE_THRESHOLD;
            self.limiter.in_flight.len()
        }

        fn assert_admits_another_pool(mut self) {
            self.enqueue_pool("healthy", Priority::Bulk);
            let (name, entry) = self.limiter.admit_next(&mut self.queue, 32, self.now).unwrap();
            assert_eq!((&*name, entry.lane == Lane::Urgent), ("healthy-0", false));
        }
    }

    #[test]
    fn a_pool_whose_writes_hang_leaves_capacity_for_another() {
        let mut fixture = Fixture::with_pool("hanging", Priority::Bulk);
        assert_eq!((0..20).map(|_| fixture.start_writes()).max(), Some(16));
        fixture.assert_admits_another_pool();
    }

    #[test]
    fn a_large_window_leaves_capacity_if_all_of_it_hangs() {
        let mut fixture = Fixture::with_pool("hanging", Priority::Bulk);
        fixture.limiter.record_latency(Duration::from_millis(100));
        assert_eq!(fixture.start_writes(), 24);
        fixture.assert_admits_another_pool();
    }

    #[test]
    fn joining_nodes_whose_writes_hang_leave_capacity_for_another_pool() {
        let mut fixture = Fixture::with_pool("hanging", Priority::Critical);
        assert_eq!((0..20).map(|_| fixture.start_writes()).max(), Some(16));
        fixture.assert_admits_another_pool();
    }

    #[test]
    fn an_urgent_node_is_first_and_lanes_alternate() {
        let mut fixture = Fixture::with_pool("a", Priority::Bulk);
        fixture.enqueue_pool("b", Priority::Bulk);
        fixture.queue.push(&"a-50".into(), Lane::Groups([].into()), Priority::Urgent);
        let order: Vec<_> =
            std::iter::from_fn(|| fixture.queue.pop(|_| true)).map(|(name, _)| name.to_string()).collect();
        assert_eq!(order[..4], ["a-50", "a-0", "b-0", "a-1"]);
        assert_eq!(order.len(), 200);
    }

    #[test]
    fn the_window_grows_with_the_minimum_latency() {
        for (latencies, expected) in [(&[][..], 5), (&[9, 2, 40, 80], 5), (&[60, 21, 45], 30)] {
            let mut limiter = WriteLimiter::<()>::default();
            for &latency in latencies {
                limiter.record_latency(Duration::from_millis(latency));
            }
            assert_eq!(limiter.window(), expected, "{latencies:?}");
        }
    }

    #[test]
    fn a_429_halves_the_concurrency_until_it_recovers() {
        let mut fixture = Fixture::with_pool("a", Priority::Bulk);
        assert_eq!(fixture.start_writes(), 5);
        fixture.limiter.record_throttling(Duration::from_secs(1), 32, fixture.now);
        let concurrency =
            [0, 1, 2, 4].map(|count| fixture.limiter.concurrency(32, fixture.now + RECOVERY_INTERVAL * count));
        assert_eq!(concurrency, [3, 6, 12, 32]);
    }
}
