//! One call, as a state machine that owns no socket, thread or clock.
//!
//! Its driver passes in what happens with `handle_*`, takes out what to do with `poll_*`, and comes back by
//! [`Call::deadline`]. Times count from the start of the call.

mod counts;
mod floor;
mod gauge;
mod intake;
mod ledger;
mod playout;
mod timeline;
mod transcript;

use std::collections::VecDeque;
use std::time::Duration;

pub use counts::{Count, Counts};
use floor::{Floor, Overlap};
use intake::{Intake, Released};
use playout::Playout;
pub use transcript::Line;
use transcript::Transcript;

use crate::audio::resample::Resampler;
use crate::audio::{LINE_RATE, PACKET_SAMPLES};
use crate::carrier::{Command, Event};
use crate::engine::FRAME_TIME;
use crate::engine::model::{FRAME_SAMPLES, SAMPLE_RATE, Steering, Step};
use crate::engine::scheduler::STUCK_AFTER;
use crate::turn::vad::{Ipu, Vad};

/// The model's frame at the line's rate.
const LINE_FRAME: usize = FRAME_SAMPLES * LINE_RATE / SAMPLE_RATE;
/// Frames that wait for a slow model (640 ms). Beyond that the oldest are shed, so delay stays bounded.
const LONGEST_BACKLOG: usize = 8;
/// Even a carrier that suppresses silence returns marks.
const MEDIA_TIMEOUT: Duration = Duration::from_secs(30);
/// Hours of a caller's speech. Later runs are left out of the record.
const MOST_IPUS: usize = 4096;

/// Every call ends with exactly one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallEnd {
    HungUp,
    ConnectionLost,
    Malformed,
    MediaTimeout,
    ModelFailed,
    ModelStuck,
    ShutDown,
    InternalError,
}

impl CallEnd {
    /// With each one's label in metrics and logs, in the order of the variants.
    pub const ALL: [(Self, &str); 8] = [
        (Self::HungUp, "hung_up"),
        (Self::ConnectionLost, "connection_lost"),
        (Self::Malformed, "malformed"),
        (Self::MediaTimeout, "media_timeout"),
        (Self::ModelFailed, "model_failed"),
        (Self::ModelStuck, "model_stuck"),
        (Self::ShutDown, "shut_down"),
        (Self::InternalError, "internal_error"),
    ];

    pub fn label(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

/// What is left of a call when it is over.
#[derive(Clone, Debug)]
pub struct Record {
    pub end: CallEnd,
    pub length: Duration,
    pub agent: Vec<Line>,
    pub caller: Vec<Ipu>,
    pub counts: Counts,
}

struct CallerFrame {
    samples: [f32; LINE_FRAME],
    lost: bool,
    complete_at: Duration,
}

/// The frame that the model has.
struct InFlight {
    complete_at: Duration,
    /// The caller has taken the floor, so the reply must not be played.
    muted: bool,
}

pub struct Call {
    intake: Intake,
    /// The frame being put together, and how much of it is there.
    frame: CallerFrame,
    filled: usize,
    backlog: VecDeque<CallerFrame>,
    in_flight: Option<InFlight>,
    upsampler: Resampler,
    downsampler: Resampler,
    playout: Playout,
    /// A model that takes no turns has none.
    vad: Option<Vad>,
    floor: Floor,
    transcript: Transcript,
    caller_speech: Vec<Ipu>,
    commands: VecDeque<Command>,
    counts: Counts,
    last_event: Duration,
    end: Option<CallEnd>,
}

impl Call {
    pub fn new(takes_turns: bool) -> Self {
        Self {
            intake: Intake::default(),
            frame: CallerFrame { samples: [0.0; LINE_FRAME], lost: true, complete_at: Duration::ZERO },
            filled: 0,
            backlog: VecDeque::new(),
            in_flight: None,
            upsampler: Resampler::new(LINE_RATE, SAMPLE_RATE),
            downsampler: Resampler::new(SAMPLE_RATE, LINE_RATE),
            playout: Playout::default(),
            vad: takes_turns.then(Vad::default),
            floor: Floor::default(),
            transcript: Transcript::default(),
            caller_speech: Vec::new(),
            commands: VecDeque::new(),
            counts: Counts::default(),
            last_event: Duration::ZERO,
            end: None,
        }
    }

    pub fn handle_event(&mut self, now: Duration, event: Event) {
        self.last_event = now;
        match event {
            Event::Media(media) => {
                self.intake.accept(now, &media, &mut self.counts);
                self.take_in(now);
            }
            Event::Mark(number) => {
                self.playout.mark_returned(now, number, &mut self.counts);
                if self.playout.is_backed_up() {
                    self.counts.bump(Count::BacklogClears);
                    self.clear(now);
                }
            }
            Event::Digit(_) => self.counts.bump(Count::Digits),
            Event::Stop => self.end = Some(CallEnd::HungUp),
        }
    }

    /// Takes the model's answer to the last frame, and returns the time at which that frame was complete.
    pub fn handle_reply(&mut self, now: Duration, step: &Step) -> Duration {
        let InFlight { complete_at, muted } = self.in_flight.take().expect("a reply follows a frame");
        self.counts.bump(Count::Frames);
        self.counts.add(Count::FramesMissed, u64::from(now > complete_at + FRAME_TIME));
        let mut samples = [0.0; LINE_FRAME];
        self.downsampler.process(if muted { &[0.0; FRAME_SAMPLES] } else { &step.audio }, &mut samples);
        if muted {
            // The filter still held the tail of what was cut.
            samples.fill(0.0);
        }
        let position = self.playout.position();
        let plays_at = self.playout.push(now, &samples, &mut self.counts);
        if !step.text.is_empty() {
            self.transcript.add(&step.text, position, plays_at, muted);
            self.floor.agent_writes(plays_at);
        }
        complete_at
    }

    /// Acts on the passing of time. Hand in the events that have arrived first, or their audio is made up for nothing.
    pub fn handle_time(&mut self, now: Duration) {
        while self.intake.deadline() <= now {
            self.intake.fill_gap();
            self.take_in(now);
        }
        self.playout.set_gain(self.floor.agent_gain());
        self.playout.send(now, &mut self.commands, &mut self.counts, |sent| {
            if !sent.is_quiet {
                self.floor.agent_sounds(sent.plays_at);
            }
        });
        if now >= self.last_event + MEDIA_TIMEOUT {
            self.end.get_or_insert(CallEnd::MediaTimeout);
        }
        if self.in_flight.as_ref().is_some_and(|frame| now >= frame.complete_at + STUCK_AFTER) {
            self.end.get_or_insert(CallEnd::ModelStuck);
        }
    }

    /// Puts the model's next frame into `step`, and returns the time at which it was complete. One frame is out at a
    /// time, so each is steered by the latest state of the floor.
    pub fn poll_frame(&mut self, step: &mut Step) -> Option<Duration> {
        let frame = self.backlog.pop_front_if(|_| self.in_flight.is_none())?;
        self.upsampler.process(&frame.samples, &mut step.audio);
        let muted = self.floor.silences_agent();
        step.steering = Steering { caller_lost: frame.lost, silence_agent: muted, rewind: 0 };
        self.in_flight = Some(InFlight { complete_at: frame.complete_at, muted });
        Some(frame.complete_at)
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    /// Why the call is over, once it is.
    pub fn poll_end(&self) -> Option<CallEnd> {
        self.end
    }

    /// When `handle_time` next has something to do.
    pub fn deadline(&self) -> Duration {
        self.intake.deadline().min(self.playout.deadline().unwrap_or(Duration::MAX))
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    pub fn finish(mut self, now: Duration, end: CallEnd) -> Record {
        self.transcript.drop_from(self.playout.heard(now));
        self.caller_speech.extend(self.vad.and_then(|vad| vad.speech()));
        Record { end, length: now, agent: self.transcript.lines(), caller: self.caller_speech, counts: self.counts }
    }

    fn take_in(&mut self, now: Duration) {
        while let Some(packet) = self.intake.release(&mut self.counts) {
            self.listen(now, &packet.samples);
            self.add_to_frame(now, &packet);
        }
    }

    fn add_to_frame(&mut self, now: Duration, packet: &Released) {
        self.frame.samples[self.filled..][..PACKET_SAMPLES].copy_from_slice(&packet.samples);
        // Silence tokens in place of a frame that is only damaged would treble the word errors.
        self.frame.lost &= packet.lost;
        self.filled += PACKET_SAMPLES;
        if self.filled < LINE_FRAME {
            return;
        }
        if self.backlog.len() == LONGEST_BACKLOG {
            self.backlog.pop_front();
            self.counts.bump(Count::FramesMissed);
        }
        self.counts.add(Count::FramesLost, u64::from(self.frame.lost));
        self.backlog.push_back(CallerFrame { complete_at: now, ..self.frame });
        (self.filled, self.frame.lost) = (0, true);
    }

    fn listen(&mut self, now: Duration, samples: &[f32]) {
        let Some(vad) = &mut self.vad else { return };
        self.caller_speech.extend(vad.hear(now, samples).filter(|_| self.caller_speech.len() < MOST_IPUS));
        match self.floor.update(now, vad.speech()) {
            Some(Overlap::Backchannel) => self.counts.bump(Count::Backchannels),
            Some(Overlap::Takeover) => self.barge_in(now),
            None => {}
        }
    }

    fn barge_in(&mut self, now: Duration) {
        self.counts.bump(Count::BargeIns);
        self.clear(now);
        self.transcript.interrupt();
        if let Some(frame) = &mut self.in_flight {
            frame.muted = true;
        }
    }

    fn clear(&mut self, now: Duration) {
        self.transcript.drop_from(self.playout.heard(now));
        self.playout.clear(now, &mut self.commands);
    }
}
