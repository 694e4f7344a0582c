use std::time::{Duration, Instant};

use fastrand::Rng;

/// Retry state: exponential backoff from 100 ms. Assign `Backoff::default()` after a success.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failure_count: u32,
    retry_at: Option<Instant>,
}

impl Backoff {
    pub const MAX_WRITE_DELAY: Duration = Duration::from_mins(1);
    /// Shorter, because writes wait for reads and a read changes nothing.
    pub const MAX_READ_DELAY: Duration = Duration::from_secs(4);

    /// Counts a failure and returns the delay before the next attempt, without jitter.
    pub fn next_delay(&mut self, max_delay: Duration) -> Duration {
        let delay = Duration::from_millis(100 << self.failure_count.min(20));
        self.failure_count = self.failure_count.saturating_add(1);
        delay.min(max_delay)
    }

    /// Counts a failure and schedules the retry. `retry_after` is the server's `Retry-After`, or zero. Jitter shortens
    /// the delay by up to 20%, so that requests that failed together are not retried together.
    pub fn record_failure(&mut self, now: Instant, max_delay: Duration, retry_after: Duration, rng: &mut Rng) {
        let delay = self.next_delay(max_delay) * rng.u32(80..=100) / 100;
        self.retry_at = Some(now + delay.max(retry_after));
    }

    /// Returns the time of the next attempt, or `None` if it is due.
    pub fn retry_at(self, now: Instant) -> Option<Instant> {
        self.retry_at.filter(|&retry_at| now < retry_at)
    }

    /// Makes the next attempt due, but keeps the failure count.
    pub fn skip_delay(&mut self) {
        self.retry_at = None;
    }

    /// The number of consecutive failures.
    pub fn failure_count(self) -> u32 {
        self.failure_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jitter_is_bounded_and_depends_only_on_the_seed() {
        let now = Instant::now();
        let get_delays = |seed| {
            let (mut backoff, mut rng) = (Backoff::default(), Rng::with_seed(seed));
            [(); 8].map(|()| {
                backoff.record_failure(now, Backoff::MAX_READ_DELAY, Duration::ZERO, &mut rng);
                (backoff.retry_at(now).unwrap() - now).as_millis()
            })
        };
        assert_eq!(get_delays(1), get_delays(1));
        assert_ne!(get_delays(1), get_delays(2));
        for (delay, limit) in get_delays(1).into_iter().zip([100, 200, 400, 800, 1600, 3200, 4000, 4000]) {
            assert!((limit * 4 / 5..=limit).contains(&delay), "{delay} ms for a limit of {limit} ms");
        }
    }
}
