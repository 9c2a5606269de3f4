//! Turns Silero's probabilities into runs of speech.

use std::time::Duration;

use super::energy::{self, EnergyVad};
use super::silero::{CHUNK, Silero};
use crate::audio::line_time;

const ENTER_ABOVE: f32 = 0.5;
const LEAVE_BELOW: f32 = 0.35;
const CHUNK_TIME: Duration = line_time(CHUNK as u64);
/// Anything shorter is a click.
const SHORTEST_SPEECH: Duration = Duration::from_millis(96);
/// The silence that ends an inter-pausal unit.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);

/// An inter-pausal unit: one speaker's run of speech, on the call's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipu {
    pub start: Duration,
    /// Up to the last sound of speech so far.
    pub length: Duration,
}

impl Ipu {
    pub fn end(&self) -> Duration {
        self.start + self.length
    }
}

#[derive(Default)]
pub struct Vad {
    energy: EnergyVad,
    silero: Silero,
    unheard: Vec<f32>,
    voiced: bool,
    run: Option<Ipu>,
    pause: Duration,
}

impl Vad {
    /// Takes audio that ends at `now`, and returns the run of speech that it closed, if any.
    pub fn hear(&mut self, now: Duration, samples: &[f32]) -> Option<Ipu> {
        samples.chunks(energy::FRAME).for_each(|frame| self.energy.hear(frame));
        self.unheard.extend_from_slice(samples);
        let mut closed = None;
        while let Some(chunk) = self.unheard.first_chunk() {
            let threshold = if self.voiced { LEAVE_BELOW } else { ENTER_ABOVE };
            // The network is over half of a call's CPU time, and between runs a quiet line does not need it.
            let is_idle = self.run.is_none() && self.energy.rules_out_speech();
            if is_idle {
                self.silero = Silero::default();
            }
            self.voiced = !is_idle && self.silero.speech_probability(chunk) > threshold;
            let start = now.saturating_sub(line_time(self.unheard.len() as u64));
            self.unheard.drain(..CHUNK);
            closed = closed.or(self.advance(start));
        }
        closed
    }

    /// The run of speech in progress.
    pub fn speech(&self) -> Option<Ipu> {
        self.run.filter(|run| run.length >= SHORTEST_SPEECH)
    }

    /// Drops the run in progress, which was not the caller's.
    pub fn forget(&mut self) {
        self.unheard.fill(0.0);
        (self.silero, self.voiced, self.run, self.pause) = Default::default();
    }

    /// Whether the latest sound was speech, however short.
    pub fn is_voiced(&self) -> bool {
        self.voiced
    }

    fn advance(&mut self, start: Duration) -> Option<Ipu> {
        if self.voiced {
            let pause = std::mem::take(&mut self.pause);
            self.run.get_or_insert(Ipu { start, length: Duration::ZERO }).length += pause + CHUNK_TIME;
        } else if self.run.is_some() {
            self.pause += CHUNK_TIME;
        }
        if self.pause < SHORTEST_PAUSE {
            return None;
        }
        let closed = self.speech();
        (self.run, self.pause) = (None, Duration::ZERO);
        closed
    }
}
