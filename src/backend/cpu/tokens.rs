//! The ops between tokens and vectors: [`Embed`] and [`Sample`]. Both are too small to share between threads.

use super::batch::Batch;
use crate::backend::program::{Embed, Sample};
use crate::backend::row::{gumbel, noise_key};
use crate::backend::weights::{Table, TableFormat};
use crate::backend::{Row, Sampler};

pub fn row_bytes(table: &Table) -> usize {
    table.values.len() / table.rows
}

#[inline(always)]
pub fn embed<S>(op: &Embed, batch: Batch<S>, rows: &[Row]) {
    for active in batch.active {
        // SAFETY: no other thread is at work.
        let output = unsafe { batch.buffers.write(op.output, active.row) };
        match op.base {
            None => output.fill(0.0),
            Some(base) if base == op.output => {}
            // SAFETY: a base that is not the output is apart from it.
            Some(base) => output.copy_from_slice(unsafe { batch.buffers.read(base, active.row) }),
        }
        for (table, cell) in &op.terms {
            let Ok(token) = usize::try_from(rows[active.row].cells[*cell]) else { continue };
            let bytes = &table.values[token * row_bytes(table)..][..row_bytes(table)];
            match table.format {
                TableFormat::Bf16 => {
                    for (sum, &bytes) in output.iter_mut().zip(bytes.as_chunks().0) {
                        *sum += f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
                    }
                }
                TableFormat::F32 => {
                    for (sum, &bytes) in output.iter_mut().zip(bytes.as_chunks().0) {
                        *sum += f32::from_le_bytes(bytes);
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub fn sample<S>(op: &Sample, batch: Batch<S>, rows: &mut [Row]) {
    for active in batch.active {
        let row = &mut rows[active.row];
        if row.cells[op.cell] >= 0 {
            continue;
        }
        // SAFETY: this op writes no buffer.
        let logits = unsafe { batch.buffers.read(op.logits, active.row) };
        let sampler = op.sampler.map_or(Sampler::GREEDY, |index| row.samplers[index]);
        let key = noise_key(row.seed, active.position as i32, op.cell);
        let least = kth_largest(logits, sampler.top_k);
        let mut best: Option<(usize, f32)> = None;
        for (index, &logit) in logits.iter().enumerate() {
            if logit >= least {
                let score = logit + sampler.temperature * gumbel(key, index);
                if best.map_or(!score.is_nan(), |(_, best)| score > best) {
                    best = Some((index, score));
                }
            }
        }
        row.cells[op.cell] = best.map_or(0, |(index, _)| index as i32);
    }
}

/// A bound that exactly the `k` largest logits and their ties reach. It bisects the floats with vectorised counts,
/// which needs no copy of the logits.
#[inline(always)]
fn kth_largest(logits: &[f32], k: u32) -> f32 {
    // Maps a float's bits to an integer in the same order, and back.
    let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let rank = |value: f32| flip(value.to_bits() as i32);
    let value = |rank: i32| f32::from_bits(flip(rank) as u32);
    if k == 1 {
        let mut largest = rank(f32::NEG_INFINITY);
        for &logit in logits {
            largest = largest.max(if logit.is_nan() { i32::MIN } else { rank(logit) });
        }
        return value(largest);
    }
    let (mut low, mut high) = (rank(f32::NEG_INFINITY), rank(f32::INFINITY) + 1);
    while low + 1 < high {
        let middle = low.midpoint(high);
        let (bound, mut reached) = (value(middle), 0);
        for &logit in logits {
            reached += u32::from(logit >= bound);
        }
        if reached == k {
            return bound;
        }
        if reached > k { low = middle } else { high = middle }
    }
    value(low)
}
