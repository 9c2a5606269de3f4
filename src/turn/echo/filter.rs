//! Learns the echo's shape around a known delay: a partitioned Kalman filter in the frequency domain.
//!
//! Each bin weighs its own doubt against the error that it sees, so learning slows by itself while the caller talks.

use std::sync::LazyLock;

use crate::audio::fft::{Complex, Fft};
use crate::audio::{PACKET_SAMPLES, Packet};

/// A packet's length each: 120 ms of echo, enough for a car or a small room.
const PARTITIONS: usize = 6;
/// How much of what was played one prediction reads.
pub const SPAN: usize = (PARTITIONS + 1) * PACKET_SAMPLES;
/// Taps ahead of the strongest one (5 ms).
pub const LEAD: usize = 40;
const BINS: usize = PACKET_SAMPLES + 1;
/// At first each partition is expected to hold this share of the power of the one before.
const TAIL_DECAY: f32 = 0.3;
/// The share of the echo's power that may change from one packet to the next.
const DRIFT: f32 = 2e-3;

static FFT: LazyLock<Fft> = LazyLock::new(|| Fft::new(2 * PACKET_SAMPLES));

struct Partition {
    weights: Vec<Complex>,
    /// The expected squared error of each weight.
    doubt: [f32; BINS],
    played: Vec<Complex>,
}

pub struct Filter {
    partitions: [Partition; PARTITIONS],
    /// The recent power in each bin that the filter did not explain.
    unexplained: [f32; BINS],
}

impl Filter {
    /// Starts as a plain delay with this gain, for an echo that has `coupling` times the power of its source.
    pub fn new(gain: f32, coupling: f32) -> Self {
        let partitions = std::array::from_fn(|index| {
            let mut taps = [0.0; LEAD + 1];
            taps[LEAD] = if index == 0 { gain } else { 0.0 };
            let doubt = [coupling * TAIL_DECAY.powi(index as i32); BINS];
            Partition { weights: FFT.forward(&taps), doubt, played: Vec::new() }
        });
        Self { partitions, unexplained: [0.0; BINS] }
    }

    /// The echo of audio that ends `LEAD` samples after the source of the packet's strongest echo does.
    pub fn predict(&mut self, played: &[f32; SPAN]) -> Packet {
        let mut echo = vec![Complex::ZERO; BINS];
        let blocks = played.windows(2 * PACKET_SAMPLES).rev().step_by(PACKET_SAMPLES);
        for (partition, block) in self.partitions.iter_mut().zip(blocks) {
            partition.played = FFT.forward(block);
            let parts = partition.weights.iter().zip(&partition.played);
            echo.iter_mut().zip(parts).for_each(|(echo, (weight, played))| *echo += weight * played);
        }
        *FFT.inverse(echo).last_chunk().expect("a block is two packets")
    }

    /// Learns from what the last prediction left.
    pub fn adapt(&mut self, error: &Packet) {
        let error = FFT.forward(&[[0.0; PACKET_SAMPLES], *error].concat());
        let expected: [f32; BINS] = std::array::from_fn(|bin| {
            self.unexplained[bin] = 0.5 * (self.unexplained[bin] + error[bin].norm_sqr());
            let doubted = self.partitions.iter().map(|each| each.doubt[bin] * each.played[bin].norm_sqr());
            // The error fills half of a block, so its power counts double.
            doubted.sum::<f32>() + 2.0 * self.unexplained[bin] + 1e-9
        });
        for Partition { weights, doubt, played } in &mut self.partitions {
            for bin in 0..BINS {
                let step = doubt[bin] / expected[bin];
                weights[bin] += played[bin].conj() * error[bin] * step;
                doubt[bin] *= 1.0 - 0.5 * step * played[bin].norm_sqr();
                doubt[bin] += DRIFT * (weights[bin].norm_sqr() + 1e-6 - doubt[bin]).max(0.0);
            }
            // Taps in the block's second half would wrap around.
            *weights = FFT.forward(&FFT.inverse(std::mem::take(weights))[..PACKET_SAMPLES]);
        }
    }
}
