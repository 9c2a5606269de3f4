//! What the agent played, lined up with the caller's packets.

use std::time::Duration;

use crate::audio::{PACKET_SAMPLES, Packet, line_samples};

/// How far back from each of the caller's packets the agent's audio is at hand (1.024 s).
pub const HISTORY: usize = 8192;
/// Room for that, for audio that is sent ahead, and for packets that come late.
const KEPT: usize = 3 * HISTORY;
/// How far the count of the caller's samples may run ahead of their arrival (80 ms), and behind it (20 ms). Within
/// these it is left alone, so that jitter does not move the echo.
const MOST_LEAD: i64 = 640;
const LEAST_LEAD: i64 = -160;
/// The earliest of so many packets (1 s) shows where the caller's clock stands.
const LEAD_WINDOW: u32 = 50;

/// Positions count samples on the call's clock.
pub struct Played {
    samples: Vec<f32>,
    start: i64,
    /// Where the caller's latest packet ends.
    cursor: Option<i64>,
    best_lead: i64,
    packets: u32,
}

impl Default for Played {
    fn default() -> Self {
        Self { samples: Vec::new(), start: -(KEPT as i64), cursor: None, best_lead: i64::MIN, packets: 0 }
    }
}

impl Played {
    pub fn push(&mut self, at: Duration, samples: &Packet) {
        self.end_at(line_samples(at) as i64);
        self.samples.extend_from_slice(samples);
    }

    pub fn cut(&mut self, now: Duration) {
        self.end_at(line_samples(now) as i64);
    }

    /// Moves on by one of the caller's packets. Returns the audio up to its end, and how much further than a packet
    /// that end had to move to keep up with the clock.
    pub fn advance(&mut self, now: Duration) -> (&[f32; HISTORY], i64) {
        let now = line_samples(now) as i64;
        let counted = self.cursor.map_or(now, |cursor| cursor + PACKET_SAMPLES as i64);
        self.best_lead = self.best_lead.max(counted - now);
        self.packets += 1;
        let is_behind = self.packets == LEAD_WINDOW && self.best_lead < LEAST_LEAD;
        let cursor = if is_behind || self.best_lead > MOST_LEAD { counted - self.best_lead } else { counted };
        if cursor != counted || self.packets == LEAD_WINDOW {
            (self.best_lead, self.packets) = (i64::MIN, 0);
        }
        let cursor = cursor.max(self.start + HISTORY as i64);
        if cursor > self.start + self.samples.len() as i64 {
            self.end_at(cursor);
        }
        self.cursor = Some(cursor);
        let history = self.samples[..(cursor - self.start) as usize].last_chunk();
        (history.expect("the cursor is a whole history past the start"), cursor - counted)
    }

    /// Cuts the audio off there, or pads it with silence, and forgets what is too old.
    fn end_at(&mut self, end: i64) {
        if end - self.start > 2 * KEPT as i64 {
            let forgotten = (end - self.start) as usize - KEPT;
            self.samples.drain(..forgotten.min(self.samples.len()));
            self.start += forgotten as i64;
        }
        self.samples.resize((end - self.start).max(0) as usize, 0.0);
    }
}
