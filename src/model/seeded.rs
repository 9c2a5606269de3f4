//! Made-up weights in the real shapes, generated straight in their final format.
//!
//! A weight is an odd number from -127 to 127 times a power of two. Its high four bits come from one stream of noise
//! and the rest from another, so every format holds the same weights: exactly, or at 4 bits correctly rounded.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use half::{bf16, f16};
use rayon::prelude::*;

use super::cells::{CODEBOOK_SIZE, STREAMS};
use super::config::Config;
use super::dense::into_bytes;
use super::precision::Precision;
use super::weights::{DepthStep, Heads, Layer, Weights};
use crate::backend::weights::{GROUP, Matrix, Table, TableFormat, WeightFormat};
use crate::engine::model::CODEBOOKS;

/// The standard deviation of the odd numbers.
const DEVIATION: f32 = 73.9;
/// Weights that one word of noise serves.
const BLOCK: usize = 16;
/// The fewest blocks worth handing to a thread.
const BLOCKS_PER_TASK: usize = 4096;

/// The memory that [`language`] takes, leaving out the embeddings and the heads' own matrices.
pub fn layer_bytes(config: &Config, precision: Precision) -> usize {
    let layer = |width: usize, format| {
        let weights = width * (4 * width + 3 * hidden_width(width));
        match format {
            WeightFormat::Int4 => weights / 2 + weights / GROUP * 4,
            WeightFormat::Int8 => weights,
            WeightFormat::Bf16 | WeightFormat::F16 => 2 * weights,
        }
    };
    config.num_layers * layer(config.dim, precision.weights)
        + CODEBOOKS * config.depformer_num_layers * layer(config.depformer_dim, precision.heads())
}

pub fn language(config: &Config, precision: Precision) -> Weights<Matrix> {
    let (width, depth_width, format) = (config.dim, config.depformer_dim, precision.heads());
    let vocabulary = |stream| 1 + if stream == 0 { config.text_card } else { CODEBOOK_SIZE };
    let depth_step = |step| DepthStep {
        embedding: table(("depth", step), vocabulary(step), depth_width),
        layers: (0..config.depformer_num_layers).map(|index| layer((step, index), depth_width, format)).collect(),
        logits: matrix(("logits", step), CODEBOOK_SIZE, depth_width, format),
    };
    Weights {
        embeddings: (0..STREAMS).map(|stream| table(("helium", stream), vocabulary(stream), width)).collect(),
        helium: (0..config.num_layers).into_par_iter().map(|index| layer(index, width, precision.weights)).collect(),
        heads: Heads {
            norm: vec![1.0; width].into(),
            text: matrix("text", config.text_card, width, format),
            depth_inputs: matrix("depth inputs", CODEBOOKS * depth_width, width, format),
            depth: (0..CODEBOOKS).into_par_iter().map(depth_step).collect(),
        },
    }
}

/// A tensor of Mimi's, by Kyutai's name, sized so that the signal neither grows nor dies on its way through.
pub fn mimi_tensor(name: &str, shape: &[usize]) -> Vec<f32> {
    let count = shape.iter().product();
    let inputs = match shape {
        [_] if name.ends_with("bias") => return vec![0.0; count],
        [_] if name.ends_with("scale") => return vec![0.1; count],
        [_] => return vec![1.0; count],
        [_, 1, _] if name.contains("convtr") => 2,
        [channels, ..] if name.contains("convtr") => 2 * channels,
        // The last layer brings the sound down to the level of speech.
        [1, ..] => count << 10,
        _ => count / shape[0],
    };
    let unit = unit(inputs);
    blocks(key(name), count, |odd| f32::from(odd) * unit).into_flattened()
}

fn hidden_width(width: usize) -> usize {
    width * 11 / 4
}

fn layer(name: impl Hash + Copy, width: usize, format: WeightFormat) -> Layer<Matrix> {
    let (hidden, gain) = (hidden_width(width), Arc::<[f32]>::from(vec![1.0; width]));
    Layer {
        attention_norm: gain.clone(),
        qkv: matrix((name, "qkv"), 3 * width, width, format),
        attention_out: matrix((name, "attention out"), width, width, format),
        gate_norm: gain,
        gate: matrix((name, "gate"), 2 * hidden, width, format),
        down: matrix((name, "down"), width, hidden, format),
    }
}

fn matrix(name: impl Hash, rows: usize, columns: usize, format: WeightFormat) -> Matrix {
    let (key, count, unit) = (key(name), rows * columns, unit(columns));
    let (mut groups, mut row_scale) = (Bytes::new(), None);
    let values = match format {
        WeightFormat::Int4 => {
            groups = into_bytes(vec![[16.0 * unit, 8.0 * unit].map(bf16::from_f32); count / GROUP]);
            into_bytes(each_block(count, |block| noise(key, 2 * block)))
        }
        WeightFormat::Int8 => {
            row_scale = Some(vec![unit; rows].into());
            into_bytes(blocks(key, count, |odd| odd))
        }
        WeightFormat::Bf16 => bf16_values(key, count, unit),
        WeightFormat::F16 => into_bytes(blocks(key, count, |odd| f16::from_f32(f32::from(odd) * unit))),
    };
    Matrix { rows, columns, format, values, groups, row_scale }
}

fn table(name: impl Hash, rows: usize, columns: usize) -> Table {
    Table { rows, columns, format: TableFormat::Bf16, values: bf16_values(key(name), rows * columns, unit(STREAMS)) }
}

fn bf16_values(key: u64, count: usize, unit: f32) -> Bytes {
    // The product has at most 7 significant bits, so truncating it is exact.
    into_bytes(blocks(key, count, |odd| ((f32::from(odd) * unit).to_bits() >> 16) as u16))
}

/// The power of two that best keeps a sum over `inputs` terms as large as each input.
fn unit(inputs: usize) -> f32 {
    (-(DEVIATION * (inputs as f32).sqrt()).log2().round()).exp2()
}

fn blocks<T: Send>(key: u64, count: usize, convert: impl Fn(i8) -> T + Sync) -> Vec<[T; BLOCK]> {
    each_block(count, |block| {
        let (high, low) = (noise(key, 2 * block).to_le_bytes(), noise(key, 2 * block + 1).to_le_bytes());
        let mut odd = [0; BLOCK];
        for byte in 0..BLOCK / 2 {
            odd[2 * byte] = high[byte] << 4 | low[byte] & 0x0f;
            odd[2 * byte + 1] = high[byte] & 0xf0 | low[byte] >> 4;
        }
        odd.map(|bits| convert(((bits | 1) ^ 0x80) as i8))
    })
}

fn each_block<T: Send>(count: usize, make: impl Fn(usize) -> T + Send + Sync) -> Vec<T> {
    (0..count / BLOCK).into_par_iter().with_min_len(BLOCKS_PER_TASK).map(make).collect()
}

fn key(name: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}

/// SplitMix64, which gives any word of its stream directly.
fn noise(key: u64, index: usize) -> u64 {
    let mut x = key.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
