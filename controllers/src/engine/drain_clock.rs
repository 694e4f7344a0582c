use std::time::Instant;

use chrono::{DateTime, TimeDelta, Utc};

use super::protocol::Now;

/// A smaller difference between the two clocks is not a step.
const MAX_DRIFT: TimeDelta = TimeDelta::seconds(1);

/// The time for `workloads` and core's `drain`, which use one `DateTime` both for timers and for stored timestamps. It starts
/// at the wall-clock time and then follows the monotonic clock, so a step of the wall clock changes none of their timers.
#[derive(Clone, Copy, Debug)]
pub(super) struct DrainClock {
    pub(super) started_at: Now,
}

impl DrainClock {
    pub(super) fn to_time(self, instant: Instant) -> DateTime<Utc> {
        self.started_at.wall + (instant - self.started_at.instant)
    }

    pub(super) fn to_instant(self, time: DateTime<Utc>) -> Option<Instant> {
        self.started_at.to_instant(time)
    }

    /// Returns true if the wall clock has stepped since this clock started.
    pub(super) fn has_diverged(self, now: Now) -> bool {
        (self.to_time(now.instant) - now.wall).abs() > MAX_DRIFT
    }
}
