//! One echo that has been found: subtracts it, and judges whether what is left is the caller.

use super::filter::{Filter, LEAD, SPAN};
use super::finder::Peak;
use super::played::HISTORY;
use crate::audio::{PACKET_SAMPLES, Packet, dot, power};

/// How strong an echo may be of each packet from 40 ms before the delay to 240 ms after it. The flat part allows for a
/// jitter buffer that moves the delay, and the rest for a room.
const SPREAD: [f32; 15] = [1.0, 1.0, 1.0, 1.0, 1.0, 0.6, 0.4, 0.25, 0.15, 0.1, 0.06, 0.04, 0.02, 0.01, 0.005];
const EARLY: usize = 2 * PACKET_SAMPLES;
/// Against the loudest that the echo should be, a packet is surely the caller's at 6 dB more. Once subtraction works,
/// 10 dB less will do.
const SURELY_CALLER: f32 = 4.0;
const POSSIBLY_CALLER: f32 = 0.1;
/// A packet's residue may stand 10 dB above the average.
const RESIDUE_SPREAD: f32 = 10.0;
/// The estimate of that average may rise 5 dB a second.
const RESIDUE_RISE: f32 = 1.023;
/// An error that correlates this well with the prediction, in one packet or on average, is the filter's own fault.
const WRONG_AT_ONCE: f32 = 0.6;
const WRONG_OVER_TIME: f32 = 0.3;
/// The share of the way that an average moves with each packet.
const AVERAGING: f32 = 0.1;
/// After two packets of the caller's, so many pass unjudged (120 ms), to keep the ends of words.
const HANGOVER: u32 = 6;

pub struct Path {
    pub delay: usize,
    filter: Filter,
    /// The echo's power against that of what was played.
    coupling: f32,
    /// The share of the echo's power that subtraction leaves.
    residue: f32,
    /// The recent correlation of the error with the prediction.
    likeness: f32,
    was_wrong: bool,
    was_caller: bool,
    hangover: u32,
}

impl Path {
    pub fn new(peak: Peak, played: &[f32; HISTORY], samples: &Packet) -> Self {
        // Reflections make an echo louder than its strongest tap, but a much louder packet holds the caller too.
        let direct = peak.gain * peak.gain;
        let coupling = (power(samples) / source_power(played, peak.delay).max(1e-10)).clamp(direct, 16.0 * direct);
        let filter = Filter::new(peak.gain, coupling);
        Self {
            delay: peak.delay,
            filter,
            coupling,
            residue: 1.0,
            likeness: 0.0,
            was_wrong: false,
            was_caller: false,
            hangover: 0,
        }
    }

    /// The same echo at another delay. One packet says less about its level than the past does.
    pub fn moved(self, peak: Peak, played: &[f32; HISTORY], samples: &Packet) -> Self {
        let fresh = Self::new(peak, played, samples);
        Self { coupling: fresh.coupling.max(self.coupling), ..fresh }
    }

    /// Whether subtraction took nearly all of the last packet's echo away.
    pub fn fits(&self) -> bool {
        self.residue < 0.1 && !self.was_caller && !self.was_wrong
    }

    /// Subtracts the echo, and says whether the rest could be only its residue and the line's noise.
    pub fn cancel(&mut self, played: &[f32; HISTORY], samples: &mut Packet, noise: f32, is_concealed: bool) -> bool {
        let aligned: &[f32; SPAN] =
            played[..HISTORY - self.delay.saturating_sub(LEAD)].last_chunk().expect("delays leave room for the span");
        let echo = self.filter.predict(aligned);
        let error: Packet = std::array::from_fn(|index| samples[index] - echo[index]);
        let (heard, predicted, left) = (power(samples), power(&echo), power(&error));
        let source = source_power(played, self.delay);
        if !is_concealed {
            self.filter.adapt(&error);
            if left < 0.25 * heard && source > 0.1 * self.loudest_source(played) {
                self.coupling += AVERAGING * ((heard / source).min(2.0 * self.coupling) - self.coupling);
            }
        }
        // Where the echo failed to come, subtracting it would put it in.
        if left < 2.0 * heard {
            *samples = error;
        }

        let loudest = predicted.max(self.coupling * self.loudest_source(played)).max(1e-12);
        let excess = (left.min(heard) - 2.0 * noise).max(0.0) / loudest;
        let is_telling = predicted > noise.max(0.1 * loudest) && !is_concealed && excess < SURELY_CALLER;
        let likeness = dot(&error, &echo) / (dot(&error, &error) * dot(&echo, &echo)).sqrt().max(1e-20);
        self.was_wrong = is_telling && likeness.abs() > WRONG_AT_ONCE;
        let is_residue = excess < (RESIDUE_SPREAD * self.residue).max(POSSIBLY_CALLER);
        if is_telling {
            self.follow_residue(excess, likeness);
        }
        let is_caller = excess >= SURELY_CALLER || !(is_residue || is_concealed || self.was_wrong);
        self.hangover = if is_caller && self.was_caller { HANGOVER } else { self.hangover.saturating_sub(1) };
        self.was_caller = is_caller;
        !is_caller && self.hangover == 0
    }

    /// The caller's speech must not pass for residue, so the estimate leaps only for an error that is like the echo.
    fn follow_residue(&mut self, excess: f32, likeness: f32) {
        self.likeness += AVERAGING * (likeness - self.likeness);
        self.residue = if self.likeness.abs() > WRONG_OVER_TIME {
            self.residue.max(excess)
        } else {
            (self.residue + AVERAGING * (excess - self.residue)).min(RESIDUE_RISE * self.residue).max(1e-3)
        };
    }

    fn loudest_source(&self, played: &[f32; HISTORY]) -> f32 {
        let packets = played[..HISTORY - self.delay.saturating_sub(EARLY)].rchunks(PACKET_SAMPLES);
        packets.zip(SPREAD).map(|(packet, share)| share * power(packet)).fold(0.0, f32::max)
    }
}

/// The power of what was played `delay` samples before the latest packet.
pub fn source_power(played: &[f32; HISTORY], delay: usize) -> f32 {
    power(&played[HISTORY - delay - PACKET_SAMPLES..][..PACKET_SAMPLES])
}
