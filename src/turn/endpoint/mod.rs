//! Decides when the caller's turn is over, from the silence so far and the probability that the turn is complete.
//!
//! The probability is slow to get, so the endpointer only asks for it. Someone else answers, or does not.

mod features;
mod pool;
mod smart_turn;

use std::collections::VecDeque;
use std::time::Duration;

pub use features::log_mel;
pub use pool::Pool;
pub use smart_turn::{SmartTurn, sound_length};

use super::vad::Ipu;
use crate::audio::{LINE_RATE, PACKET_TIME, Packet, line_samples};

/// Smart Turn hears the last 8 s.
const CONTEXT: usize = 8 * LINE_RATE;
const SHORTEST_SILENCE: Duration = Duration::from_millis(120);
/// An answer that is not here by then is not waited for.
const LATE_ANSWER: Duration = Duration::from_millis(500);
/// This much silence ends a turn whatever was said.
pub const LONGEST_PAUSE: Duration = Duration::from_millis(1500);

/// Why a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Complete,
    LateAnswer,
    Silence,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Question {
    #[default]
    None,
    Due,
    Asked,
    Answered(f32),
}

#[derive(Default)]
pub struct Endpointer {
    /// The turn's audio. Without it nothing is asked, and only silence ends a turn.
    audio: Option<VecDeque<f32>>,
    /// Since the last speech of a turn that has not ended. It counts audio, so a stalled link is no pause.
    silence: Option<Duration>,
    last_speech: Option<Ipu>,
    question: Question,
}

/// Whether a turn is over, given the probability that it is complete. The longer the silence, the less that takes.
pub fn is_complete(silence: Duration, probability: f32) -> bool {
    let patience = (silence.as_secs_f32() / 1.2).min(1.0);
    silence >= SHORTEST_SILENCE && probability > 0.9 - 0.6 * patience
}

impl Endpointer {
    pub fn new(asks: bool) -> Self {
        Self { audio: asks.then(|| VecDeque::with_capacity(CONTEXT)), ..Self::default() }
    }

    /// Takes each packet, with the run of speech in progress.
    pub fn hear(&mut self, samples: &Packet, speech: Option<Ipu>) -> Option<Endpoint> {
        if let Some(audio) = &mut self.audio {
            // Between turns only the last half second is kept, which covers the VAD's delay.
            let kept = if self.silence.is_some() { CONTEXT } else { LINE_RATE / 2 };
            audio.drain(..(audio.len() + samples.len()).saturating_sub(kept));
            audio.extend(samples);
        }
        if speech.is_some() && speech != self.last_speech {
            (self.last_speech, self.silence, self.question) = (speech, Some(Duration::ZERO), Question::None);
            return None;
        }
        let silence = *self.silence.insert(self.silence? + PACKET_TIME);
        if self.question == Question::None && silence >= SHORTEST_SILENCE && self.audio.is_some() {
            self.question = Question::Due;
        }
        let endpoint = match self.question {
            Question::Answered(probability) if is_complete(silence, probability) => Endpoint::Complete,
            Question::Due | Question::Asked if silence >= LATE_ANSWER => Endpoint::LateAnswer,
            _ if silence >= LONGEST_PAUSE => Endpoint::Silence,
            _ => return None,
        };
        (self.silence, self.question) = (None, Question::None);
        Some(endpoint)
    }

    /// The silence so far in a turn that has not ended.
    pub fn silence(&self) -> Option<Duration> {
        self.silence
    }

    /// The audio of a turn up to the end of its speech, when its completeness is wanted: once for each pause.
    pub fn poll_question(&mut self) -> Option<Vec<f32>> {
        let audio = self.audio.as_ref().filter(|_| self.question == Question::Due)?;
        self.question = Question::Asked;
        let spoken = audio.len().saturating_sub(line_samples(self.silence?) as usize);
        Some(audio.range(..spoken).copied().collect())
    }

    /// Whether the last question still matters.
    pub fn awaits_answer(&self) -> bool {
        self.question == Question::Asked
    }

    pub fn handle_answer(&mut self, probability: f32) {
        if self.awaits_answer() {
            self.question = Question::Answered(probability);
        }
    }
}
