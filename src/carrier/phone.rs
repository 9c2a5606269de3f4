//! A simulated caller and carrier: speaks a recording in real time, and queues and plays what it is sent as Twilio
//! does. Time is an input, so the same phone serves real sockets and tests in virtual time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::link::{Faults, Link};
use super::{Command, Event, Media};
use crate::audio::{PACKET_SAMPLES, PACKET_TIME, Packet, is_quiet, line_samples, line_time};

/// Twilio's own limit: ten minutes.
const LONGEST_QUEUE: usize = 30_000;
/// A shorter gap in playout is this process's timers, not the bridge's doing.
const SHORTEST_UNDERRUN: Duration = Duration::from_millis(2);

#[derive(Clone, Default)]
pub struct Script {
    /// What the caller says, at the line's rate. It repeats if the call is longer.
    pub speech: Arc<[f32]>,
    pub length: Duration,
    /// On the way to the bridge.
    pub faults: Faults,
    /// Sends nothing while the caller is quiet, as some carriers do.
    pub suppress_silence: bool,
    /// Returns what it plays, as a speakerphone does.
    pub echo: Option<Echo>,
    pub record: bool,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Echo {
    /// At least a packet's time.
    pub delay: Duration,
    pub decibels: f32,
}

impl Script {
    /// The caller's side of the whole call.
    pub fn spoken(&self) -> Vec<f32> {
        self.speech.iter().copied().cycle().take(line_samples(self.length) as usize).collect()
    }
}

/// The call as the caller heard it.
#[derive(Clone, Default)]
pub struct Heard {
    /// From the start of the call, if the script asked for it.
    pub recording: Vec<f32>,
    /// How much of the agent's audio was played, and how much of that was not quiet.
    pub played: Duration,
    pub speech: Duration,
    pub first_speech: Option<Duration>,
    /// How often the queue ran dry in the middle of the agent's speech.
    pub underruns: usize,
    pub deepest_queue: Duration,
    pub clears: Vec<Duration>,
}

pub struct Phone {
    script: Script,
    uplink: Link<Event>,
    packets_spoken: u64,
    packets_sent: u64,
    hung_up: bool,
    /// Audio and marks, each with the time at which its turn comes.
    queue: VecDeque<(Duration, Command)>,
    queue_end: Duration,
    in_speech: bool,
    heard: Heard,
}

impl Phone {
    pub fn new(script: Script) -> Self {
        Self {
            uplink: Link::new(script.faults.clone(), script.seed),
            script,
            packets_spoken: 0,
            packets_sent: 0,
            hung_up: false,
            queue: VecDeque::new(),
            queue_end: Duration::ZERO,
            in_speech: false,
            heard: Heard::default(),
        }
    }

    pub fn handle_command(&mut self, now: Duration, command: Command) {
        self.advance(now);
        let turn = self.queue_end.max(now);
        match command {
            Command::Clear => {
                self.queue.retain(|(_, queued)| matches!(queued, Command::Mark(_)));
                self.queue.iter_mut().for_each(|(turn, _)| *turn = now);
                (self.queue_end, self.in_speech) = (self.playing_until(now), false);
                self.heard.clears.push(now);
            }
            _ if self.queue.len() >= LONGEST_QUEUE => {}
            Command::Mark(_) => self.queue.push_back((turn, command)),
            Command::Play(packet) => {
                let is_speech = !is_quiet(&packet);
                self.heard.underruns += usize::from(self.in_speech && turn > self.queue_end + SHORTEST_UNDERRUN);
                (self.queue_end, self.in_speech) = (turn + PACKET_TIME, is_speech);
                self.heard.deepest_queue = self.heard.deepest_queue.max(self.queue_end - now);
                self.queue.push_back((turn, command));
            }
        }
    }

    /// The next event that reaches the bridge by `now`. The last is `Stop`.
    pub fn poll_event(&mut self, now: Duration) -> Option<Event> {
        self.advance(now);
        self.uplink.receive(now)
    }

    /// When there will be another event.
    pub fn deadline(&self) -> Duration {
        let mark = self.queue.iter().find(|(_, queued)| matches!(queued, Command::Mark(_))).map(|(turn, _)| *turn);
        let packet = (!self.hung_up).then(|| self.next_packet_at());
        [mark, packet, self.uplink.next_arrival()].into_iter().flatten().min().unwrap_or(Duration::MAX)
    }

    pub fn into_heard(self) -> Heard {
        self.heard
    }

    /// A packet can leave only once all of it has been spoken.
    fn next_packet_at(&self) -> Duration {
        line_time((self.packets_spoken + 1) * PACKET_SAMPLES as u64)
    }

    /// When the packet that is in the caller's ear ends.
    fn playing_until(&self, now: Duration) -> Duration {
        let left = self.queue_end.saturating_sub(now).as_nanos() % PACKET_TIME.as_nanos();
        now + Duration::from_nanos(left as u64)
    }

    fn advance(&mut self, now: Duration) {
        while !self.hung_up && self.next_packet_at() <= now {
            self.speak();
        }
        while let Some((turn, command)) = self.queue.pop_front_if(|(turn, _)| *turn <= now) {
            match command {
                Command::Play(packet) => self.play(turn, &packet),
                Command::Mark(serial) if !self.hung_up => self.uplink.send(turn, Event::Mark(serial)),
                _ => {}
            }
        }
    }

    fn speak(&mut self) {
        let (now, timestamp) = (self.next_packet_at(), self.packets_spoken * PACKET_SAMPLES as u64);
        let speech = &self.script.speech;
        let start = timestamp as usize % speech.len().max(1);
        let mut samples: Vec<f32> =
            speech[start..].iter().chain(speech.iter().cycle()).take(PACKET_SAMPLES).copied().collect();
        if let Some(Echo { delay, decibels }) = self.script.echo {
            let gain = 10_f32.powf(decibels / 20.0);
            for (sample, position) in samples.iter_mut().zip(timestamp..) {
                let played = position.checked_sub(line_samples(delay));
                *sample += gain * played.and_then(|at| self.heard.recording.get(at as usize)).unwrap_or(&0.0);
            }
        }
        self.packets_spoken += 1;
        if !(samples.is_empty() || self.script.suppress_silence && is_quiet(&samples)) {
            self.packets_sent += 1;
            self.uplink.send_media(now, Event::Media(Media { sequence: self.packets_sent, timestamp, samples }));
        }
        if now >= self.script.length {
            self.hung_up = true;
            self.uplink.send(now, Event::Stop);
        }
    }

    fn play(&mut self, at: Duration, packet: &Packet) {
        self.heard.played += PACKET_TIME;
        if !is_quiet(packet) {
            self.heard.speech += PACKET_TIME;
            self.heard.first_speech.get_or_insert(at);
        }
        if self.script.record || self.script.echo.is_some() {
            self.heard.recording.resize(line_samples(at) as usize, 0.0);
            self.heard.recording.extend_from_slice(packet);
        }
    }
}
