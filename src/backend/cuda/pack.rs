//! Permutes a matrix into the order that `weights.cuh` describes.

use rayon::prelude::*;

use crate::backend::weights::{GROUP, Matrix, WeightFormat};

pub const TILE_ROWS: usize = 16;
pub const CHUNK_COLUMNS: usize = 64;
const WARP_LOAD_BYTES: usize = 512;

pub fn chunk_bytes(format: WeightFormat) -> usize {
    match format {
        WeightFormat::Int4 => WARP_LOAD_BYTES + TILE_ROWS * CHUNK_COLUMNS / GROUP * 4,
        WeightFormat::Int8 => 2 * WARP_LOAD_BYTES,
        WeightFormat::Bf16 | WeightFormat::F16 => 4 * WARP_LOAD_BYTES,
    }
}

/// Which of a matrix's rows stands at each packed place.
#[derive(Clone, Copy)]
pub struct RowOrder {
    pub rows: usize,
    /// For SwiGLU: each tile is eight rows of the first half, over their partners in the second.
    pub paired: bool,
}

impl RowOrder {
    fn source(self, place: usize) -> usize {
        if self.paired { place % TILE_ROWS / 8 * (self.rows / 2) + place / TILE_ROWS * 8 + place % 8 } else { place }
    }

    pub fn apply(self, per_row: &[f32]) -> Vec<f32> {
        (0..self.rows).map(|place| per_row[self.source(place)]).collect()
    }
}

/// Columns past the end are packed as zeros.
pub fn pack(matrix: &Matrix, order: RowOrder, packed: &mut Vec<u8>) {
    let chunk_bytes = chunk_bytes(matrix.format);
    let tile_bytes = matrix.columns.div_ceil(CHUNK_COLUMNS) * chunk_bytes;
    packed.resize(matrix.rows / TILE_ROWS * tile_bytes, 0);
    packed.par_chunks_mut(tile_bytes).enumerate().for_each(|(tile, chunks)| {
        chunks.fill(0);
        for row in 0..TILE_ROWS {
            pack_row(matrix, order.source(tile * TILE_ROWS + row), Place { quad: row % 8, half: row / 8 }, chunks);
        }
    });
}

/// A row's place in its tile: `half` is 0 for the upper eight rows.
#[derive(Clone, Copy)]
struct Place {
    quad: usize,
    half: usize,
}

fn pack_row(matrix: &Matrix, row: usize, place: Place, chunks: &mut [u8]) {
    let row_bytes = matrix.values.len() / matrix.rows;
    let values = &matrix.values[row * row_bytes..][..row_bytes];
    let chunk_bytes = chunk_bytes(matrix.format);
    match matrix.format {
        WeightFormat::Int4 => {
            for_each_step::<2>(values, place, chunks, chunk_bytes, |&[first, second], step, lane| {
                // Register i of a fragment is nibbles i and i + 4; the rows take alternate registers.
                let spread = |pair: u8| u32::from(pair & 15) | u32::from(pair >> 4) << 16;
                or_word(lane, 4 * step, (spread(first) | spread(second) << 8) << (4 * place.half));
            });
            let groups = matrix.columns / GROUP;
            for (group, line) in matrix.groups[row * groups * 4..][..groups * 4].chunks_exact(4).enumerate() {
                let at = group / 2 * chunk_bytes + WARP_LOAD_BYTES + 16 * place.quad + 8 * (group % 2) + 4 * place.half;
                chunks[at..at + 4].copy_from_slice(line);
            }
        }
        WeightFormat::Int8 => for_each_step::<4>(values, place, chunks, chunk_bytes, |four, step, lane| {
            // Each word is two registers, in its even and its odd bytes.
            for (index, &value) in four.iter().enumerate() {
                lane[step / 2 * WARP_LOAD_BYTES + step % 2 * 8 + 2 * index + place.half] = value;
            }
        }),
        WeightFormat::Bf16 | WeightFormat::F16 => {
            for_each_step::<8>(values, place, chunks, chunk_bytes, |four, step, lane| {
                for (index, pair) in four.chunks_exact(4).enumerate() {
                    lane[step * WARP_LOAD_BYTES + 8 * index + 4 * place.half..][..4].copy_from_slice(pair);
                }
            })
        }
    }
}

/// Gives `store` each four columns of a row, their mma step, and the chunk from their lane's first byte on.
fn for_each_step<const BYTES: usize>(
    values: &[u8],
    place: Place,
    chunks: &mut [u8],
    chunk_bytes: usize,
    store: impl Fn(&[u8; BYTES], usize, &mut [u8]),
) {
    for (fours, chunk) in values.as_chunks::<BYTES>().0.chunks(CHUNK_COLUMNS / 4).zip(chunks.chunks_mut(chunk_bytes)) {
        for (index, four) in fours.iter().enumerate() {
            let (step, quad_lane) = (index / 8 * 2 + index % 2, index % 8 / 2);
            store(four, step, &mut chunk[16 * (4 * place.quad + quad_lane)..]);
        }
    }
}

fn or_word(bytes: &mut [u8], at: usize, bits: u32) {
    let word = bytes[at..].first_chunk_mut().expect("a word lies inside its chunk");
    *word = (u32::from_le_bytes(*word) | bits).to_le_bytes();
}
