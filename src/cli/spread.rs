//! Percentiles of a set of timings.

use std::fmt;
use std::time::Duration;

use crate::call::rhythm::percentile;

/// In milliseconds.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Spread {
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

impl Spread {
    /// By nearest rank, so each figure is one that was seen.
    pub fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let at = |percent| Some(percentile(&times, percent)?.as_micros() as f64 / 1e3);
        Some(Self { p50: at(50)?, p99: at(99)?, max: at(100)? })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "p50 {:.1} ms, p99 {:.1} ms, max {:.1} ms", self.p50, self.p99, self.max)
    }
}
