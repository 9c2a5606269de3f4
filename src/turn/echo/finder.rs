//! Finds how late the agent's voice comes back, if it does, by correlating each packet with every delay at once.

use std::sync::LazyLock;

use super::played::HISTORY;
use crate::audio::fft::Fft;
use crate::audio::{PACKET_SAMPLES, Packet, dot};

/// Delays up to 800 ms are searched.
pub const DELAYS: usize = 6400;
/// The order of the predictor that whitens both sides. Unwhitened, any two vowels of one pitch look alike.
const ORDER: usize = 8;
/// The whitener lifts no band by more than 40 dB, or it would bring up nothing but the codec's noise.
const WHITE_FLOOR: f32 = 1e-4;
/// The share of the evidence that outlives a packet.
const MEMORY: f32 = 0.985;
/// Evidence is scaled down to this, so that a new delay overtakes an old one within a few packets.
const MOST_EVIDENCE: f32 = 12.0;
/// The caller's side of the search: a packet, and the samples that the whitener needs before it.
const NEAR: usize = ORDER + PACKET_SAMPLES;
const FAR: usize = DELAYS - 1 + PACKET_SAMPLES;

static FFT: LazyLock<Fft> = LazyLock::new(|| Fft::new(HISTORY));

/// The delay with the most evidence.
#[derive(Clone, Copy)]
pub struct Peak {
    pub delay: usize,
    pub evidence: f32,
    /// The echo's amplitude against what was played, in the latest packet.
    pub gain: f32,
}

pub struct Finder {
    /// Signed, since a line may invert. Longest delay first, which is the order of the audio.
    evidence: Vec<f32>,
    near: [f32; NEAR],
}

impl Default for Finder {
    fn default() -> Self {
        Self { evidence: vec![0.0; DELAYS], near: [0.0; NEAR] }
    }
}

impl Finder {
    pub fn push(&mut self, samples: &Packet) {
        self.near.copy_within(PACKET_SAMPLES.., 0);
        self.near[ORDER..].copy_from_slice(samples);
    }

    /// Weighs the latest packet against what was played.
    pub fn search(&mut self, played: &[f32; HISTORY]) -> Peak {
        let whitener = whitener(&self.near);
        let (near, far) = (filtered(&self.near, &whitener), filtered(&played[HISTORY - FAR - ORDER..], &whitener));
        let (near_energy, far_energies) = (dot(&near, &near), running_energies(&far));
        let mut spectrum = FFT.forward(&far);
        spectrum.iter_mut().zip(FFT.forward(&near)).for_each(|(far, near)| *far *= near.conj());
        let products = FFT.inverse(spectrum);

        for ((evidence, product), far_energy) in self.evidence.iter_mut().zip(&products).zip(&far_energies) {
            // An echo is no louder than its source, so fainter audio explains only a part of the packet.
            let most = near_energy * far_energy.max(near_energy);
            // What the delay explains over what it leaves, so that one near-perfect match outweighs many fair ones.
            *evidence = MEMORY * *evidence + product / (1.02 * most - product * product).max(1e-30).sqrt();
        }
        let evidence = self.evidence.iter().fold(0.0, |most, evidence| evidence.abs().max(most));
        let best = self.evidence.iter().position(|each| each.abs() == evidence).unwrap_or(0);
        if evidence > MOST_EVIDENCE {
            self.evidence.iter_mut().for_each(|each| *each *= MOST_EVIDENCE / evidence);
        }
        let gain = products[best] / far_energies[best].max(near_energy).max(1e-20);
        Peak { delay: DELAYS - 1 - best, evidence: evidence.min(MOST_EVIDENCE), gain }
    }

    pub fn evidence_at(&self, delay: usize) -> f32 {
        self.evidence[DELAYS - 1 - delay].abs()
    }

    pub fn forget(&mut self) {
        self.evidence.fill(0.0);
    }
}

/// The taps that leave only what cannot be predicted of the samples, by Levinson's recursion.
fn whitener(samples: &[f32; NEAR]) -> [f32; ORDER + 1] {
    let taper = |index: usize| 1.0 - (2.0 * (index as f32 + 0.5) / NEAR as f32 - 1.0).powi(2);
    let tapered: [f32; NEAR] = std::array::from_fn(|index| samples[index] * taper(index));
    let likeness: [f32; ORDER + 1] = std::array::from_fn(|lag| dot(&tapered[lag..], &tapered[..NEAR - lag]));
    let mut taps = [0.0; ORDER + 1];
    taps[0] = 1.0;
    let mut error = likeness[0] * (1.0 + WHITE_FLOOR) + 1e-12;
    for order in 1..=ORDER {
        let reflection = -(0..order).map(|tap| taps[tap] * likeness[order - tap]).sum::<f32>() / error;
        let before = taps;
        (1..=order).for_each(|tap| taps[tap] += reflection * before[order - tap]);
        error *= 1.0 - reflection * reflection;
    }
    taps
}

/// The first `ORDER` samples only fill the filter.
fn filtered(samples: &[f32], taps: &[f32; ORDER + 1]) -> Vec<f32> {
    let mut output = vec![0.0; samples.len() - ORDER];
    for (lag, tap) in taps.iter().enumerate() {
        output.iter_mut().zip(&samples[ORDER - lag..]).for_each(|(output, sample)| *output += tap * sample);
    }
    output
}

/// The energy of a packet's length from each sample on.
fn running_energies(samples: &[f32]) -> Vec<f32> {
    let square = |sample: f32| f64::from(sample * sample);
    let mut energy: f64 = samples[..PACKET_SAMPLES - 1].iter().copied().map(square).sum();
    let slide = |(&first, &last): (&f32, &f32)| {
        let whole = energy + square(last);
        energy = whole - square(first);
        whole as f32
    };
    samples.iter().zip(&samples[PACKET_SAMPLES - 1..]).map(slide).collect()
}
