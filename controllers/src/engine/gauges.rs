use std::ops::{Add, Sub};

/// `driver::metrics` has the name and description of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gauge {
    OutOfSync,
    WithStartupTaint,
    InRollout,
    Blocked,
    WithOrphans,
    WithOverdueTaint,
    UnreachableClusters,
}

/// What one Node or one cluster contributes to each [`Gauge`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GaugeValues([i32; 7]);

impl GaugeValues {
    pub fn get(self, gauge: Gauge) -> i32 {
        self.0[gauge as usize]
    }
}

impl FromIterator<Gauge> for GaugeValues {
    fn from_iter<I: IntoIterator<Item = Gauge>>(gauges: I) -> Self {
        let mut values = Self::default();
        gauges.into_iter().for_each(|gauge| values.0[gauge as usize] += 1);
        values
    }
}

impl Add for GaugeValues {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + other.0[index]))
    }
}

impl Sub for GaugeValues {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] - other.0[index]))
    }
}
