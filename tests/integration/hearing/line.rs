//! A telephone line around a listener.

use std::f32::consts::TAU;
use std::ops::Range;
use std::path::Path;

use moshi_bridge::audio::g711::{from_mulaw, to_mulaw};
use moshi_bridge::audio::resample::resample_clip;
use moshi_bridge::audio::{LINE_RATE, PACKET_SAMPLES, PACKET_TIME, Packet, is_quiet, level, wav};
use moshi_bridge::turn::{Heard, Hearing, Listener};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Talking over a takeover costs five times as much as a needless stop.
pub const STOPS_ABOVE: f32 = 1.0 / 6.0;

pub const fn samples(milliseconds: usize) -> usize {
    milliseconds * LINE_RATE / 1000
}

/// A span of the demo's caller, in milliseconds.
pub fn caller(span: Range<usize>) -> Vec<f32> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/caller.wav");
    wav::read(Path::new(path), LINE_RATE).unwrap()[samples(span.start)..samples(span.end)].to_vec()
}

/// Speech at -20 dBFS with no long pause: the demo's caller, in a voice of another size on each round.
pub fn talker(seconds: usize, sizes: [usize; 3]) -> Vec<f32> {
    let whole = caller(0..45_000);
    let spoken: Vec<f32> = whole.chunks(samples(200)).filter(|part| !is_quiet(part)).flatten().copied().collect();
    let rounds = sizes.map(|percent| resample_clip(spoken.clone(), 100, percent).unwrap()).concat();
    at_level(&rounds.iter().copied().cycle().take(seconds * LINE_RATE).collect::<Vec<_>>(), -20.0)
}

pub fn agent(seconds: usize) -> Vec<f32> {
    talker(seconds, [70, 80, 75])
}

pub fn at_level(sound: &[f32], dbfs: f32) -> Vec<f32> {
    let gain = 10_f32.powf((dbfs - level(sound)) / 20.0);
    sound.iter().map(|sample| sample * gain).collect()
}

pub fn add(line: &mut [f32], start: usize, sound: &[f32]) {
    line[samples(start)..].iter_mut().zip(sound).for_each(|(line, sample)| *line += sample);
}

pub fn through_mulaw(sound: &[f32]) -> Vec<f32> {
    sound.iter().map(|&sample| from_mulaw(to_mulaw(sample))).collect()
}

pub fn hiss(length: usize, random: &mut StdRng) -> Vec<f32> {
    (0..length).map(|_| random.random::<f32>() - random.random::<f32>()).collect()
}

pub fn resonate(sound: &[f32], hertz: f32, width: f32) -> Vec<f32> {
    let radius = (-TAU / 2.0 * width / LINE_RATE as f32).exp();
    let feedback = 2.0 * radius * (TAU * hertz / LINE_RATE as f32).cos();
    let mut past = [0.0; 2];
    let ring = |sample: &f32| {
        past = [sample + feedback * past[0] - radius * radius * past[1], past[0]];
        past[0]
    };
    sound.iter().map(ring).collect()
}

/// Road rumble that swells and fades, at -30 dBFS.
pub fn car(length: usize) -> Vec<f32> {
    let rumble = resonate(&hiss(length, &mut StdRng::seed_from_u64(1)), 150.0, 700.0);
    let swell = |index: usize| 1.0 + 0.3 * (index as f32 / LINE_RATE as f32).sin();
    at_level(&rumble.iter().enumerate().map(|(index, sample)| sample * swell(index)).collect::<Vec<_>>(), -30.0)
}

/// The sound 15 dB down and so many milliseconds late.
pub fn echo(sound: &[f32], delay: usize) -> Vec<f32> {
    let mut line = vec![0.0; sound.len()];
    add(&mut line, delay, &at_level(&through_mulaw(sound), level(sound) - 15.0));
    line
}

/// Through a speakerphone that saturates, in a room whose reflections are as strong as the direct sound.
pub fn speakerphone(sound: &[f32]) -> Vec<f32> {
    let driven = resonate(&sound.iter().map(|sample| (2.0 * sample).tanh()).collect::<Vec<_>>(), 900.0, 2000.0);
    let (mut heard, mut random) = (driven.clone(), StdRng::seed_from_u64(2));
    for _ in 0..80 {
        let late = random.random_range(8..samples(150));
        let gain = random.random_range(-0.5..0.5) * (-(late as f32) / samples(40) as f32).exp();
        heard[late..].iter_mut().zip(&driven).for_each(|(heard, sample)| *heard += gain * sample);
    }
    at_level(&heard, level(sound))
}

/// What a listener made of a line.
pub struct Outcome {
    /// What the model would hear.
    pub audio: Vec<f32>,
    pub packets: Vec<Heard>,
    pub listener: Listener,
}

impl Outcome {
    /// When the agent would first be stopped, in milliseconds.
    pub fn stop(&self) -> Option<usize> {
        self.packets.iter().position(|heard| heard.takeover > STOPS_ABOVE).map(|packet| 20 * (packet + 1))
    }

    pub fn runs_of_speech(&self) -> usize {
        self.packets.iter().filter(|heard| heard.closed.is_some()).count()
            + usize::from(self.listener.speech().is_some())
    }
}

pub fn listen(hearing: Hearing, played: &[f32], line: &[f32]) -> Outcome {
    listen_over(hearing, played, line, |_| (0, false))
}

/// `fate` says of each packet how many milliseconds late it is, and whether it was concealed.
pub fn listen_over(
    hearing: Hearing,
    played: &[f32],
    line: &[f32],
    mut fate: impl FnMut(usize) -> (u32, bool),
) -> Outcome {
    let (mut listener, mut audio) = (Listener::new(hearing), through_mulaw(line));
    let mut unsent = (0..).map(|index| PACKET_TIME * index).zip(played.as_chunks::<PACKET_SAMPLES>().0).peekable();
    let hear = |(index, packet): (usize, &mut Packet)| {
        let (late, is_concealed) = fate(index);
        let now = PACKET_TIME * (index as u32 + 1) + PACKET_TIME * late / 20;
        while let Some((at, packet)) = unsent.next_if(|(at, _)| *at <= now + 2 * PACKET_TIME) {
            listener.played(at, packet);
        }
        listener.hear(now, packet, is_concealed)
    };
    let packets = audio.as_chunks_mut().0.iter_mut().enumerate().map(hear).collect();
    Outcome { audio, packets, listener }
}
