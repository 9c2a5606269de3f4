//! Makes up audio for a gap by repeating pitch periods, from one side or from both.

use std::ops::RangeInclusive;

/// How much audio beside a gap is used: the longest period, and the window that is matched against it.
pub const CONTEXT: usize = 240;
/// Pitch periods in samples: 400 Hz down to 67 Hz.
const PERIODS: RangeInclusive<usize> = 20..=120;
/// Repetition fades by 1/e in so many samples (60 ms), since a held pitch soon sounds like a buzzer.
const FADE_SAMPLES: f32 = 480.0;
/// Joins are smoothed over so many samples (4 ms).
const JOIN_SAMPLES: usize = 32;

/// Continues `before` into `gap`.
pub fn extend(before: &[f32], gap: &mut [f32]) {
    let before = &before[before.len().saturating_sub(CONTEXT)..];
    let period = if before.iter().any(|sample| sample.abs() > 1e-4) { pitch_period(before) } else { None };
    let Some(period) = period else { return gap.fill(0.0) };
    let (end, fade) = (before.len(), (-(period as f32) / FADE_SAMPLES).exp());
    // The repeated period starts where its own past left off, not where ours did: the difference would click.
    let step = before[end - 1] - fade * before[end - 1 - period];
    for index in 0..gap.len() {
        let earlier = if index < period { before[end - period + index] } else { gap[index - period] };
        gap[index] = fade * earlier + step * (1.0 - ramp(index, JOIN_SAMPLES));
    }
}

/// Fills a gap that has audio on both sides, fading from the continuation of one into that of the other.
pub fn interpolate(before: &[f32], gap: &mut [f32], after: &[f32]) {
    let mirrored: Vec<f32> = after.iter().take(CONTEXT).rev().copied().collect();
    let mut backward = vec![0.0; gap.len()];
    extend(&mirrored, &mut backward);
    extend(before, gap);
    let length = gap.len();
    for (index, (sample, backward)) in gap.iter_mut().zip(backward.iter().rev()).enumerate() {
        *sample += (backward - *sample) * ramp(index, length);
    }
}

/// Eases real audio in after a gap that was filled from one side only.
pub fn resume(before: &[f32], after: &mut [f32]) {
    let mut continuation = [0.0; JOIN_SAMPLES];
    extend(before, &mut continuation);
    for (index, (sample, made_up)) in after.iter_mut().zip(continuation).enumerate() {
        *sample = made_up + (*sample - made_up) * ramp(index, JOIN_SAMPLES);
    }
}

/// Rises from 0 to 1 over `length` samples.
fn ramp(index: usize, length: usize) -> f32 {
    ((index + 1) as f32 / (length + 1) as f32).min(1.0)
}

/// The lag at which the end of `samples` best matches their past, if there are enough of them to tell.
fn pitch_period(samples: &[f32]) -> Option<usize> {
    let longest = (samples.len() / 2).min(*PERIODS.end());
    let tail = &samples[longest..];
    let likeness = |period: usize| {
        let past = &samples[longest - period..samples.len() - period];
        let dot = |other: &[f32]| past.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
        dot(tail) / dot(past).sqrt().max(1e-6)
    };
    let scored = (*PERIODS.start()..=longest).map(|period| (period, likeness(period)));
    scored.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(period, _)| period)
}
