//! One direction of a seeded bad network, for the simulator.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Losses come in runs of this many packets on average.
const MEAN_BURST: f64 = 2.5;

#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// The share of media that never arrives, at most a half.
    pub loss: f64,
    /// The share of media that arrives twice.
    pub duplicates: f64,
    pub delay: Duration,
    /// Each message is delayed by up to this much more, so media can overtake one another.
    pub jitter: Duration,
    /// Whatever is sent in this time arrives at its end.
    pub stall: Range<Duration>,
}

pub struct Link<T> {
    faults: Faults,
    random: StdRng,
    losing: bool,
    /// In order of arrival.
    in_flight: VecDeque<(Duration, T)>,
}

impl<T: Clone> Link<T> {
    pub fn new(faults: Faults, seed: u64) -> Self {
        Self { faults, random: StdRng::seed_from_u64(seed), losing: false, in_flight: VecDeque::new() }
    }

    /// Sends something that may be lost, repeated or overtaken.
    pub fn send_media(&mut self, now: Duration, message: T) {
        // Gilbert's two states, with the chance of entering a burst set to give the wanted share of loss.
        let (loss, recovery) = (self.faults.loss, 1.0 / MEAN_BURST);
        self.losing =
            self.random.random_bool(if self.losing { 1.0 - recovery } else { recovery * loss / (1.0 - loss) });
        if self.losing {
            return;
        }
        if self.random.random_bool(self.faults.duplicates) {
            self.insert(now, message.clone());
        }
        self.insert(now, message);
    }

    /// Sends something that arrives once, after all that was sent before it.
    pub fn send(&mut self, now: Duration, message: T) {
        let arrival = self.arrival(now).max(self.in_flight.back().map_or(now, |last| last.0));
        self.in_flight.push_back((arrival, message));
    }

    pub fn receive(&mut self, now: Duration) -> Option<T> {
        self.in_flight.pop_front_if(|(arrival, _)| *arrival <= now).map(|(_, message)| message)
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.front().map(|first| first.0)
    }

    fn insert(&mut self, now: Duration, message: T) {
        let arrival = self.arrival(now);
        self.in_flight.insert(self.in_flight.partition_point(|other| other.0 <= arrival), (arrival, message));
    }

    fn arrival(&mut self, now: Duration) -> Duration {
        let Faults { delay, jitter, stall, .. } = &self.faults;
        if stall.contains(&now) { stall.end + *delay } else { now + *delay + jitter.mul_f64(self.random.random()) }
    }
}
