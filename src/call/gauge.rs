//! Reads the depth of the carrier's queue from how late marks return.
//!
//! Playout assumes that the carrier plays at our pace and gets our audio promptly. Clock drift breaks the first and a
//! stall on the way out breaks the second, and either would change the delay for the rest of the call.

use std::time::Duration;

use crate::audio::PACKET_TIME;

/// Only the promptest mark in so long counts, since the way back has jitter and stalls of its own.
const WINDOW: Duration = Duration::from_millis(480);
/// A first reading above this, in packets, is taken for a queue and not for the round trip.
const LONGEST_ROUND_TRIP: f32 = 15.0;

#[derive(Default)]
pub struct Gauge {
    /// When the window opened, and its least lateness. Lateness is in packets.
    window: Option<(Duration, f32)>,
    /// The lateness with no surplus.
    round_trip: Option<f32>,
    /// Marks due before this do not show the last correction.
    corrected_at: Duration,
    /// What was corrected since the last reading.
    corrected: i32,
    surplus: i32,
}

impl Gauge {
    pub fn mark_returned(&mut self, now: Duration, due: Duration) {
        if due <= self.corrected_at {
            return;
        }
        let lateness = ((now.as_secs_f64() - due.as_secs_f64()) / PACKET_TIME.as_secs_f64()) as f32;
        let (opened, least) = self.window.map_or((now, lateness), |(opened, least)| (opened, least.min(lateness)));
        self.window = (now < opened + WINDOW).then_some((opened, least));
        if self.window.is_none() {
            self.read(least);
        }
    }

    /// How many packets more than planned the carrier holds. Negative if it holds fewer.
    pub fn surplus(&self) -> i32 {
        self.surplus
    }

    /// Playout took so many packets of surplus away, with effect on what is due after `at`.
    pub fn correct(&mut self, packets: i32, at: Duration) {
        self.surplus -= packets;
        self.corrected += packets;
        (self.corrected_at, self.window) = (at, None);
    }

    fn read(&mut self, lateness: f32) {
        let round_trip = self.round_trip.get_or_insert(lateness.min(LONGEST_ROUND_TRIP));
        let surplus = (lateness - *round_trip) as i32;
        // A finished correction that changed nothing, or a drop too sudden for drift, means that the path has changed.
        let was_in_vain = self.surplus == 0 && self.corrected * surplus > 0;
        if was_in_vain || surplus < -1 {
            (*round_trip, self.surplus) = (lateness, 0);
        } else {
            self.surplus = surplus;
        }
        self.corrected = 0;
    }
}
