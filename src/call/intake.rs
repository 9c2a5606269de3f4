//! Turns the caller's media, however it arrives, into an unbroken run of 20 ms packets.
//!
//! Audio that is in order passes at once. Only a gap makes it wait, and a gap that is still there at its deadline is
//! filled, so late audio never adds delay to the rest of the call.

use std::collections::VecDeque;
use std::time::Duration;

use super::LINE_FRAME;
use super::counts::{Count, Counts};
use super::timeline::Timeline;
use crate::audio::conceal::{self, CONTEXT};
use crate::audio::{PACKET_SAMPLES, PACKET_TIME, Packet, level};
use crate::carrier::Media;

/// A carrier that suppresses silence stops only below this level, in dBFS.
const SUPPRESSED_BELOW: f32 = -40.0;
/// Across a gap longer than this (120 ms), the far side says nothing about the near one.
const LONGEST_INTERPOLATION: usize = 960;

pub struct Released {
    pub samples: Packet,
    /// None of it is the caller's own, and the carrier did not leave it out on purpose.
    pub lost: bool,
    /// Some of it is made up.
    pub concealed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Sample {
    Missing,
    Heard(f32),
    Concealed(f32),
}

impl Sample {
    fn value(self) -> f32 {
        match self {
            Self::Missing => 0.0,
            Self::Heard(value) | Self::Concealed(value) => value,
        }
    }

    fn is_heard(&self) -> bool {
        matches!(self, Self::Heard(_))
    }
}

pub struct Intake {
    timeline: Timeline,
    /// The position of the next packet to release.
    cursor: i64,
    /// From the cursor on.
    pending: VecDeque<Sample>,
    /// What came just before the cursor.
    history: [f32; CONTEXT],
    /// The last gap was filled from its near side only, and no real audio has followed yet.
    in_loss: bool,
}

impl Default for Intake {
    fn default() -> Self {
        let (timeline, pending) = Default::default();
        Self { timeline, cursor: 0, pending, history: [0.0; CONTEXT], in_loss: false }
    }
}

impl Intake {
    pub fn accept(&mut self, now: Duration, media: &Media, counts: &mut Counts) {
        let Some(position) = self.timeline.place(now, media, self.cursor, counts) else { return };
        let late = (self.cursor - position).clamp(0, media.samples.len() as i64) as usize;
        let samples = media.samples[late..].iter().map(|&value| Sample::Heard(value));
        self.write((position - self.cursor).max(0) as usize, samples);
    }

    /// The next packet, if all of it is here.
    pub fn release(&mut self, counts: &mut Counts) -> Option<Released> {
        if self.first_missing().is_some() {
            return None;
        }
        let starts_heard = self.pending[0].is_heard();
        let (mut samples, mut heard) = ([0.0; PACKET_SAMPLES], 0);
        for (value, sample) in samples.iter_mut().zip(self.pending.drain(..PACKET_SAMPLES)) {
            *value = sample.value();
            heard += usize::from(sample.is_heard());
        }
        if starts_heard && std::mem::take(&mut self.in_loss) {
            conceal::resume(&self.history, &mut samples);
        }
        let concealed = heard < PACKET_SAMPLES;
        counts.add(Count::PacketsConcealed, concealed.into());
        self.cursor += PACKET_SAMPLES as i64;
        self.history.copy_within(PACKET_SAMPLES.., 0);
        self.history[CONTEXT - PACKET_SAMPLES..].copy_from_slice(&samples);
        Some(Released { samples, lost: heard == 0, concealed })
    }

    /// When to give up on the gap that holds the next packet back.
    pub fn deadline(&self) -> Duration {
        let gap = self.cursor + self.first_missing().unwrap_or(0) as i64;
        // The model cannot start before the frame's last packet is due, so an earlier gap may wait that long for free.
        let last_packet = self.cursor - self.cursor % LINE_FRAME as i64 + (LINE_FRAME - PACKET_SAMPLES) as i64;
        (self.timeline.expected(gap) + self.timeline.wait()).max(self.timeline.expected(last_packet) + PACKET_TIME / 2)
    }

    /// Fills that gap.
    pub fn fill_gap(&mut self) {
        let Some(start) = self.first_missing() else { return };
        let known = self.pending.range(..start).map(|sample| sample.value());
        let before: Vec<f32> = self.history.into_iter().chain(known).collect();
        let resumes = self.pending.range(start..).take(LONGEST_INTERPOLATION).position(|&next| next != Sample::Missing);
        let mut gap = vec![0.0; resumes.unwrap_or(PACKET_SAMPLES - start)];

        // A sender that paused in silence lost nothing (RFC 3551, 4.1), and concealment would invent speech.
        let was_quiet = level(&before[before.len() - PACKET_SAMPLES..]) < SUPPRESSED_BELOW;
        if was_quiet && !self.in_loss && !self.timeline.has_holes() {
            return self.write(start, gap.into_iter().map(Sample::Heard));
        }
        if resumes.is_some() {
            let after = self.pending.range(start + gap.len()..).take(CONTEXT).take_while(|sample| sample.is_heard());
            conceal::interpolate(&before, &mut gap, &after.map(|sample| sample.value()).collect::<Vec<_>>());
        } else {
            conceal::extend(&before, &mut gap);
        }
        self.in_loss = resumes.is_none();
        self.write(start, gap.into_iter().map(Sample::Concealed));
    }

    fn first_missing(&self) -> Option<usize> {
        let here = self.pending.iter().take(PACKET_SAMPLES).take_while(|&&sample| sample != Sample::Missing).count();
        (here < PACKET_SAMPLES).then_some(here)
    }

    fn write(&mut self, start: usize, samples: impl ExactSizeIterator<Item = Sample>) {
        self.pending.resize(self.pending.len().max(start + samples.len()), Sample::Missing);
        self.pending.range_mut(start..).zip(samples).for_each(|(place, sample)| *place = sample);
    }
}
