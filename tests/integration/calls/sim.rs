//! Whole calls in virtual time: the simulated phone, a seeded link each way, the call, and a fake model.

use std::ops::Range;
use std::time::Duration;

use moshi_bridge::audio::{LINE_RATE, line_time};
use moshi_bridge::call::{Call, Record};
use moshi_bridge::carrier::link::{Faults, Link};
use moshi_bridge::carrier::phone::{Heard, Phone, Script};
use moshi_bridge::carrier::{Command, Event};
use moshi_bridge::engine::fake::{FakeModel, Manner};
use moshi_bridge::engine::model::{Model, Steering, Step};

use super::signals::ms;

/// Rewrites what reaches the bridge.
pub type Tamper = Box<dyn FnMut(Duration, Event) -> Vec<Event>>;

pub struct Sim {
    pub script: Script,
    pub downlink: Faults,
    pub manner: Manner,
    pub step_time: Duration,
    /// A step that starts in this time ends with it.
    pub model_stall: Range<Duration>,
    /// How much faster the carrier's clock runs than the bridge's, in parts per million.
    pub drift: f64,
    /// The carrier returns a mark when it gets it, not when it has played it.
    pub instant_marks: bool,
    pub tamper: Tamper,
}

pub struct Run {
    pub heard: Heard,
    pub record: Record,
    /// Of each step, with its time.
    pub steering: Vec<(Duration, Steering)>,
}

impl Sim {
    pub fn new(manner: Manner, speech: Vec<f32>, seconds: u64) -> Self {
        let length = Duration::from_secs(seconds);
        Self {
            script: Script { speech: speech.into(), length, record: true, seed: 11, ..Script::default() },
            downlink: Faults::default(),
            manner,
            step_time: ms(15),
            model_stall: Range::default(),
            drift: 0.0,
            instant_marks: false,
            tamper: Box::new(|_, event| vec![event]),
        }
    }

    pub fn echo(speech: Vec<f32>, seconds: u64) -> Self {
        Self::new(Manner::Echo, speech, seconds)
    }

    pub fn faults(mut self, faults: Faults) -> Self {
        self.script.faults = faults;
        self
    }

    /// Rewrites or drops each media message, given its time.
    pub fn tamper_media(
        mut self,
        mut change: impl FnMut(Duration, &mut moshi_bridge::carrier::Media) -> bool + 'static,
    ) -> Self {
        self.tamper = Box::new(move |now, mut event| {
            let is_kept = if let Event::Media(media) = &mut event { change(now, media) } else { true };
            Vec::from_iter(is_kept.then_some(event))
        });
        self
    }

    pub fn run(mut self) -> Run {
        let (mut model, mut batch) = (FakeModel::new(self.manner, 1), [Step::default()]);
        let (mut call, mut phone) = (Call::new(model.converses()), Phone::new(self.script.clone()));
        let (mut downlink, rate) = (Link::new(self.downlink.clone(), 5), 1.0 + self.drift / 1e6);
        let (mut now, mut reply_at, mut steering) = (Duration::ZERO, None, Vec::new());
        loop {
            while let Some(command) = downlink.receive(now) {
                match command {
                    Command::Mark(number) if self.instant_marks => call.handle_event(now, Event::Mark(number)),
                    command => phone.handle_command(now.mul_f64(rate), command),
                }
            }
            while let Some(event) = phone.poll_event(now.mul_f64(rate)) {
                (self.tamper)(now, event).into_iter().for_each(|event| call.handle_event(now, event));
            }
            if reply_at.take_if(|at| *at <= now).is_some() {
                call.handle_reply(now, &batch[0]);
            }
            call.handle_time(now);
            if let Some(end) = call.poll_end() {
                return Run { heard: phone.into_heard(), record: call.finish(now, end), steering };
            }
            if call.poll_frame(&mut batch[0]).is_some() {
                steering.push((now, batch[0].steering));
                model.step(&mut batch).unwrap();
                reply_at =
                    Some(if self.model_stall.contains(&now) { self.model_stall.end } else { now + self.step_time });
            }
            std::iter::from_fn(|| call.poll_command()).for_each(|command| downlink.send(now, command));
            // The extra microsecond keeps rounding between the two clocks from stopping time.
            let phone_due = phone.deadline().min(now + ms(60_000)).div_f64(rate) + Duration::from_micros(1);
            let next = [reply_at, downlink.next_arrival()].into_iter().flatten().fold(call.deadline(), Duration::min);
            now = now.max(next.min(phone_due));
        }
    }
}

impl Run {
    /// From mouth to ear, for the beep that was spoken at the start of this second.
    pub fn delay_at(&self, second: usize) -> Duration {
        let heard = self.heard.recording[second * LINE_RATE..].iter().position(|sample| sample.abs() > 0.1);
        line_time(heard.expect("the beep comes back") as u64)
    }
}
