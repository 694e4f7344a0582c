//! The simulation's only source of randomness.

use std::ops::RangeInclusive;

use chrono::TimeDelta;

pub(crate) struct Rng(fastrand::Rng);

impl Rng {
    pub(crate) fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub(crate) fn gen_bool_percent(&mut self, percent: u32) -> bool {
        self.0.u32(..100) < percent
    }

    pub(crate) fn gen_range(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.usize(range)
    }

    pub(crate) fn gen_millis(&mut self, range: RangeInclusive<i64>) -> TimeDelta {
        TimeDelta::milliseconds(self.0.i64(range))
    }

    /// Returns a delay of up to `max_ms`, skewed towards 0 so that events also coincide.
    pub(crate) fn gen_delay(&mut self, max_ms: i64) -> TimeDelta {
        let max_ms = max_ms / self.choose_from_array([1, 10, 200]);
        self.gen_millis(0..=max_ms)
    }

    pub(crate) fn choose_from_array<T, const N: usize>(&mut self, items: [T; N]) -> T {
        self.choose(items).unwrap()
    }

    pub(crate) fn choose<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        self.0.choice(items.into_iter().collect::<Vec<_>>())
    }
}
