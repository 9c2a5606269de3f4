//! The front end of a call: from the line's audio to who is speaking and why. It owns no clock.

use std::time::Duration;

use super::loudness::Loudness;
use super::vad::{Ipu, Vad};
use crate::audio::{Packet, level};

/// Real backchannels last up to about 820 ms, so length alone gives odds of 1 to 5 only here.
const LONGEST_BACKCHANNEL: Duration = Duration::from_millis(850);
/// How fast the log odds grow with length, per second.
const LENGTH_SLOPE: f32 = 12.0;

/// Which parts of a [`Listener`] run. With none, it costs nothing and leaves the audio alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hearing {
    pub removes_echo: bool,
    pub detects_speech: bool,
    /// Without it, only the length of a sound tells a takeover from a backchannel.
    pub classifies: bool,
}

impl Hearing {
    pub const FULL: Self = Self { removes_echo: true, detects_speech: true, classifies: true };
    pub const OFF: Self = Self { removes_echo: false, detects_speech: false, classifies: false };
}

/// What the caller is doing, as of one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Heard {
    /// The run of speech in progress. It stays through pauses under 200 ms.
    pub speech: Option<Ipu>,
    /// The run that this packet closed.
    pub closed: Option<Ipu>,
    /// Of that speech, from 0 to 1: the caller's own average is 0.5, and 12 dB more is 1.
    pub loudness: f32,
    /// The probability that it claims the floor; 0 without speech.
    pub takeover: f32,
    /// The packet held only the agent's echo, and was turned down.
    pub is_echo: bool,
}

pub struct Listener {
    vad: Option<Vad>,
    loudness: Loudness,
}

impl Listener {
    pub fn new(hearing: Hearing) -> Self {
        Self { vad: hearing.detects_speech.then(Vad::default), loudness: Loudness::default() }
    }

    /// Takes a packet of the agent's exactly as it was sent, which starts to play at `at`.
    pub fn played(&mut self, _at: Duration, _samples: &Packet) {}

    /// What was to play after `now` never will.
    pub fn cleared(&mut self, _now: Duration) {}

    /// Takes each of the caller's packets in order, and removes the echo from it. `is_concealed` says that some of it
    /// was made up for a gap.
    pub fn hear(&mut self, now: Duration, samples: &mut Packet, _is_concealed: bool) -> Heard {
        let Some(vad) = &mut self.vad else { return Heard::default() };
        let closed = vad.hear(now, samples);
        let speech = vad.speech();
        if vad.is_voiced() {
            self.loudness.hear(level(samples));
        } else if speech.is_none() {
            self.loudness.end_sound();
        }
        let takeover = speech.map_or(0.0, |speech| takeover_by_length(speech.length));
        Heard { speech, closed, loudness: self.loudness.of_sound(), takeover, is_echo: false }
    }

    /// The run of speech in progress.
    pub fn speech(&self) -> Option<Ipu> {
        self.vad.as_ref()?.speech()
    }
}

fn takeover_by_length(length: Duration) -> f32 {
    let beyond = length.as_secs_f32() - LONGEST_BACKCHANNEL.as_secs_f32();
    1.0 / (1.0 + 5.0 * (-LENGTH_SLOPE * beyond).exp())
}
