//! Who holds the floor, and what to do when the caller talks over the agent.
//!
//! Moshi takes turns by itself, so this is only a guard. It ducks the agent under any overlap, and stops it when the
//! overlap outlasts a backchannel.

use std::time::Duration;

use crate::audio::PACKET_TIME;
use crate::turn::vad::Ipu;

/// With less sound than this the agent is only saying "mm-hm".
const HOLDS_AFTER: Duration = Duration::from_millis(400);
/// The agent keeps the floor through its own pauses up to this long.
const LONGEST_PAUSE: Duration = Duration::from_millis(600);
/// An agent that has been quiet for this long needs neither ducking nor stopping.
const AUDIBLE_FOR: Duration = Duration::from_millis(300);
/// The model writes a word up to this long before it sounds.
const TEXT_LEAD: Duration = Duration::from_secs(1);
const DUCK_AFTER: Duration = Duration::from_millis(120);
/// 12 dB down.
const DUCKED_GAIN: f32 = 0.25;
/// Real backchannels last up to about 820 ms.
const TAKEOVER_AFTER: Duration = Duration::from_millis(850);
/// By then the model has yielded by itself, and a television must not mute it for ever.
const LONGEST_SILENCING: Duration = Duration::from_millis(1500);

/// How an overlap turned out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    Backchannel,
    Takeover,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// Under the caller's speech that began then.
    Ducked {
        since: Duration,
    },
    Silenced {
        until: Duration,
    },
}

/// Times are when the audio plays.
#[derive(Clone, Copy)]
struct AgentTurn {
    start: Duration,
    end: Duration,
    sound: Duration,
}

#[derive(Default)]
pub struct Floor {
    state: State,
    turn: Option<AgentTurn>,
    last_word: Option<Duration>,
}

impl Floor {
    /// A packet of the agent's that is not quiet will play at this time.
    pub fn agent_sounds(&mut self, at: Duration) {
        let ongoing = self.turn.filter(|turn| at < turn.end + LONGEST_PAUSE);
        let (start, sound) = ongoing.map_or((at, Duration::ZERO), |turn| (turn.start, turn.sound));
        self.turn = Some(AgentTurn { start, end: at + PACKET_TIME, sound: sound + PACKET_TIME });
    }

    pub fn agent_writes(&mut self, at: Duration) {
        self.last_word = Some(at);
    }

    /// Takes the caller's speech in progress, and says if that settles an overlap.
    pub fn update(&mut self, now: Duration, caller: Option<Ipu>) -> Option<Overlap> {
        let is_audible = self.turn.is_some_and(|turn| now < turn.end + AUDIBLE_FOR);
        let is_over_agent = |speech: Ipu, long| speech.length >= long && self.holds(now, speech.start) && is_audible;
        let (state, overlap) = match (self.state, caller) {
            (State::Open, Some(speech)) if is_over_agent(speech, DUCK_AFTER) => {
                (State::Ducked { since: speech.start }, None)
            }
            (State::Ducked { since }, _) if !self.holds(now, since) => (State::Open, None),
            (State::Ducked { .. }, None) => (State::Open, Some(Overlap::Backchannel)),
            (State::Ducked { .. }, Some(speech)) if is_over_agent(speech, TAKEOVER_AFTER) => {
                self.turn = None;
                (State::Silenced { until: now + LONGEST_SILENCING }, Some(Overlap::Takeover))
            }
            (State::Silenced { until }, _) if caller.is_none() || now >= until => (State::Open, None),
            (state, _) => (state, None),
        };
        self.state = state;
        overlap
    }

    pub fn agent_gain(&self) -> f32 {
        if matches!(self.state, State::Ducked { .. }) { DUCKED_GAIN } else { 1.0 }
    }

    pub fn silences_agent(&self) -> bool {
        matches!(self.state, State::Silenced { .. })
    }

    /// Whether the agent holds the floor against speech that began at `caller_start`.
    fn holds(&self, now: Duration, caller_start: Duration) -> bool {
        self.turn.zip(self.last_word).is_some_and(|(turn, last_word)| {
            let is_speech = turn.sound >= HOLDS_AFTER && last_word + TEXT_LEAD >= turn.start;
            is_speech && turn.start < caller_start && now < turn.end + LONGEST_PAUSE
        })
    }
}
