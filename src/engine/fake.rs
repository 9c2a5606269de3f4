//! A model with no weights, for measuring and testing everything around the real one.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;

use super::model::{CallSetup, FRAME_SAMPLES, Model, SAMPLE_RATE, Step};
use crate::backend::Profile;

const MAX_BATCH: usize = 32;

/// What the fake agent does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Manner {
    /// Sends back what it hears, and takes no turns.
    #[default]
    Echo,
    /// Over and over, talks for so many frames and rests for so many, whatever the caller does. Its voice is a tone,
    /// and every fourth frame of it starts a word.
    Talk { frames: usize, rest: usize },
}

#[derive(Clone, Debug, Default)]
pub struct FakeModel {
    manner: Manner,
    per_pass: Duration,
    per_call: Duration,
    slots: Vec<Slot>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    frame: usize,
    /// Each byte of a prompt stands for one token.
    prompt_left: usize,
}

impl FakeModel {
    /// It costs no time.
    pub fn new(manner: Manner, slots: usize) -> Self {
        Self { manner, slots: vec![Slot::default(); slots], ..Self::default() }
    }

    /// Makes it sleep as long as a device would take.
    pub fn costing(self, per_pass: Duration, per_call: Duration) -> Self {
        Self { per_pass, per_call, ..self }
    }

    pub fn cost(&self, calls: usize) -> Duration {
        self.per_pass * calls.div_ceil(MAX_BATCH) as u32 + self.per_call * calls as u32
    }

    fn answer(&mut self, step: &mut Step) {
        let frame = self.slots[step.slot].frame;
        self.slots[step.slot].frame += 1;
        (step.text, step.rewound) = (Bytes::new(), step.steering.rewind.min(frame));
        match self.manner {
            Manner::Echo if !step.steering.caller_lost => {}
            Manner::Talk { frames, rest } if !step.steering.silence_agent && frame % (frames + rest) < frames => {
                // A 300 Hz triangle wave, which fits a frame exactly.
                const PERIOD: usize = SAMPLE_RATE / 300;
                const _: () = assert!(FRAME_SAMPLES.is_multiple_of(PERIOD));
                for (index, sample) in step.audio.iter_mut().enumerate() {
                    *sample = ((index % PERIOD) as f32 / PERIOD as f32 - 0.5).abs() - 0.25;
                }
                if (frame % (frames + rest)).is_multiple_of(4) {
                    step.text = Bytes::from_static(b" la");
                }
            }
            _ => step.audio.fill(0.0),
        }
    }
}

impl Model for FakeModel {
    fn describe(&self) -> String {
        "a fake model with no weights".into()
    }

    fn converses(&self) -> bool {
        self.manner != Manner::Echo
    }

    fn slots(&self) -> usize {
        self.slots.len()
    }

    fn max_batch(&self) -> usize {
        MAX_BATCH
    }

    fn open(&mut self, slot: usize, setup: &CallSetup) -> Result<()> {
        self.slots[slot] = Slot { frame: 0, prompt_left: setup.prompt.as_ref().map_or(0, String::len) };
        Ok(())
    }

    fn is_ready(&self, slot: usize) -> bool {
        self.slots[slot].prompt_left == 0
    }

    fn prefill(&mut self, slot: usize) -> Result<()> {
        let tokens = self.slots[slot].prompt_left.min(MAX_BATCH);
        self.slots[slot].prompt_left -= tokens;
        std::thread::sleep(self.cost(tokens));
        Ok(())
    }

    fn step(&mut self, batch: &mut [Step]) -> Result<()> {
        batch.iter_mut().for_each(|step| self.answer(step));
        std::thread::sleep(self.cost(batch.len()));
        Ok(())
    }

    fn time_full_step(&mut self, calls: usize) -> Result<Duration> {
        Ok(self.cost(calls))
    }

    fn profile_full_step(&mut self, _calls: usize) -> Result<Profile> {
        bail!("the fake model has no kernels")
    }
}
