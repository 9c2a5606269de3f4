//! Telephone audio: codecs, resampling, concealment and files. Samples are `f32` in -1..1.

pub mod conceal;
pub mod fft;
pub mod g711;
pub mod resample;
pub mod wav;

use std::time::Duration;

/// The telephone line's sample rate.
pub const LINE_RATE: usize = 8000;
pub const PACKET_SAMPLES: usize = 160;
pub const PACKET_TIME: Duration = line_time(PACKET_SAMPLES as u64);

/// 20 ms of the line.
pub type Packet = [f32; PACKET_SAMPLES];

/// How long so many samples of the line last.
pub const fn line_time(samples: u64) -> Duration {
    Duration::from_micros(samples * (1_000_000 / LINE_RATE as u64))
}

/// How many samples of the line fit in a time.
pub const fn line_samples(time: Duration) -> u64 {
    time.as_micros() as u64 / (1_000_000 / LINE_RATE as u64)
}

/// The RMS level in dBFS; -100 for digital silence.
pub fn level(samples: &[f32]) -> f32 {
    10.0 * power(samples).max(1e-10).log10()
}

/// The mean square.
pub fn power(samples: &[f32]) -> f32 {
    dot(samples, samples) / samples.len().max(1) as f32
}

/// Of two runs of one length. Eight separate sums let the compiler use vector instructions.
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.iter().sum::<f32>() + left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum::<f32>()
}

/// Whether the samples are too faint to be speech, so that they may be dropped or stretched unnoticed.
pub fn is_quiet(samples: &[f32]) -> bool {
    level(samples) < -50.0
}

/// Rounds and clips. NaN becomes silence.
pub fn to_pcm16(sample: f32) -> i16 {
    (sample * 32768.0 + 0.5_f32.copysign(sample)) as i16
}

pub fn from_pcm16(sample: i16) -> f32 {
    f32::from(sample) / 32768.0
}
