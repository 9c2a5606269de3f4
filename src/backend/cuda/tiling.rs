//! How a matrix product is shared out among blocks and warps. The constants were tuned on an H100.

use super::call::{Setting, WARP};
use super::pack::{CHUNK_COLUMNS, chunk_bytes};
use crate::backend::weights::WeightFormat;

pub const MAX_WARPS: usize = 8;
const MAX_TOKEN_TILES: usize = 4;
const STAGES: usize = 4;
/// A warp that has no more than this to read asks for it all at once.
const SHORT_STREAM_BYTES: usize = 8 * 1024;
/// The rest of a multiprocessor's memory serves better as L1 for the inputs.
const SHARED_BUDGET: usize = 112 * 1024;
/// Of a thread's 255, for its sums and its inputs in flight. With more, the kernel spills.
const REGISTERS: usize = 144;
const INPUT_REGISTERS: usize = 64;
/// A block's start and end take about as long as reading this many bytes.
const BLOCK_OVERHEAD: usize = 16 * 1024;

/// What a tiling depends on.
#[derive(Clone, Copy)]
pub struct Work {
    pub format: WeightFormat,
    pub row_tiles: usize,
    pub chunks: usize,
    /// In a row.
    pub tokens: usize,
    pub input_value_bytes: usize,
    pub has_gain: bool,
    pub has_history: bool,
}

/// One block's share, and its pipeline.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub tiles: usize,
    pub token_tiles: usize,
    pub warps: usize,
    /// Turns of weights in flight.
    pub stages: usize,
    /// Turns of input in flight. It divides `stages`.
    pub ahead: usize,
    pub warp_bytes: usize,
}

impl Work {
    pub fn tile_bytes(&self) -> usize {
        self.chunks * chunk_bytes(self.format)
    }

    pub fn grid(&self, setting: Setting, tiling: Tiling) -> [usize; 3] {
        [self.row_tiles.div_ceil(tiling.tiles), (setting.rows() * self.tokens).div_ceil(8 * tiling.token_tiles), 1]
    }

    /// The cheapest tiling for a launch of its own.
    pub fn alone(&self, setting: Setting) -> Tiling {
        self.cheapest(setting, MAX_WARPS.min(self.chunks), setting.device.shared_bytes).expect("one tile fits any card")
    }

    /// The cheapest tiling that fits `shared_bytes`.
    pub fn cheapest(&self, setting: Setting, warps: usize, shared_bytes: usize) -> Option<Tiling> {
        let candidates = [1, 2, 3, 4, 6, 8, 11].into_iter().filter(|&tiles| tiles <= self.row_tiles);
        candidates
            .filter_map(|tiles| self.tiling(setting, tiles, warps, SHARED_BUDGET.min(shared_bytes) / warps))
            .min_by_key(|&tiling| self.cost(setting, tiling))
    }

    /// The deepest pipelines that a warp's shared memory and a thread's registers hold, if they hold any.
    fn tiling(&self, setting: Setting, tiles: usize, warps: usize, warp_budget: usize) -> Option<Tiling> {
        // A convolution's pointers into its history take the registers of one more token tile.
        let token_tiles =
            (setting.rows() * self.tokens).div_ceil(8).min(MAX_TOKEN_TILES - usize::from(self.has_history));
        let (turns, stage_bytes) = (self.chunks.div_ceil(warps), tiles * chunk_bytes(self.format));
        let room = (warp_budget / stage_bytes).min(STAGES.max(SHORT_STREAM_BYTES / stage_bytes));
        let stages = if turns <= room { turns } else { 1 << room.checked_ilog2()? };
        // `Partial` in `linear.cuh` takes the stages' place at the end.
        let partial_bytes = token_tiles * (tiles * WARP * 16 + 8 * 8);
        let warp_bytes = partial_bytes.max(stages * stage_bytes).next_multiple_of(128);

        let turn_registers = 4 * self.input_value_bytes * (token_tiles + usize::from(self.has_gain));
        let second_pieces = if self.format.is_quantised() { 0 } else { 8 };
        let spare_registers = REGISTERS.checked_sub((4 * tiles + second_pieces) * token_tiles)?;
        let most_ahead = spare_registers.min(INPUT_REGISTERS) / turn_registers;
        let ahead = (2..=most_ahead).rev().find(|&ahead| stages.is_multiple_of(ahead)).unwrap_or(1);

        let fits = stages >= turns.min(2) && warp_bytes <= warp_budget && turn_registers <= spare_registers;
        fits.then_some(Tiling { tiles, token_tiles, warps, stages, ahead, warp_bytes })
    }

    /// The bytes that the busiest multiprocessor takes in. Inputs come from L2, so they count for half.
    fn cost(&self, setting: Setting, tiling: Tiling) -> usize {
        let blocks: usize = self.grid(setting, tiling).iter().product();
        let tokens = (setting.rows() * self.tokens).min(8 * tiling.token_tiles);
        let input_bytes = tokens * self.chunks * CHUNK_COLUMNS * self.input_value_bytes;
        let block_bytes = tiling.tiles * self.tile_bytes() + input_bytes / 2 + BLOCK_OVERHEAD;
        blocks.div_ceil(setting.device.multiprocessors) * block_bytes
    }
}
