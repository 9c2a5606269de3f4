//! Launches `linear.cu`, and chooses how a product is cut up.

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::call::{Call, Setting, WARP, knob};
use super::device::{Address, Device};
use super::memory::{Batch, Buffers, SlotLayout, State, View, upload_new};
use super::pack::{CHUNK_COLUMNS, RowOrder, TILE_ROWS, chunk_bytes, pack};
use crate::backend::program::{After, Before, Linear, Padding, REWIND_STEPS};
use crate::backend::weights::WeightFormat;

/// As in `linear_input.cuh`.
const HISTORY_POSITIONS: usize = REWIND_STEPS + 2;
pub const MAX_WARPS: usize = 8;
/// Under half of a Hopper multiprocessor's, so that the next kernel can fill its pipeline beside this one.
const SHARED_BUDGET: usize = 112 * 1024;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Arguments {
    batch: Batch,
    input: View,
    history: State,
    gain: Address,
    tokens: u32,
    stride: u32,
    columns: u32,
    repeated_channels: u32,
    elu: u32,
    epsilon: f32,
    weights: Address,
    tiles: u32,
    chunks: u32,
    residual: View,
    row_scale: Address,
    bias: Address,
    output: View,
    after: u32,
    warp_bytes: u32,
}

/// A product whose weights are on the device.
pub struct Product {
    pub name: &'static str,
    format: WeightFormat,
    /// One of the kernel's `Input`.
    input: &'static str,
    history_offset: usize,
    arguments: Arguments,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    tiles: usize,
    token_tiles: usize,
    stages: usize,
    pub warp_bytes: usize,
}

impl Product {
    /// `packed` is scratch memory, kept between calls.
    pub fn place(
        device: &mut dyn Device,
        op: Linear,
        buffers: &Buffers,
        slot: &mut SlotLayout,
        packed: &mut Vec<u8>,
    ) -> Result<Self> {
        let (matrix, input) = (&op.matrix, buffers.view(op.input));
        let shaped = matrix.rows % TILE_ROWS == 0 && matrix.columns % 16 == 0 && op.stride().is_multiple_of(8);
        ensure!(shaped, "the kernels cannot take `{}`, which is {} x {}", op.name, matrix.rows, matrix.columns);
        let order = RowOrder { rows: matrix.rows, paired: op.after == After::SwiGlu };
        pack(matrix, order, packed);
        let weights = upload_new(device, packed)?;
        let mut per_row =
            |values: Option<&[f32]>| values.map_or(Ok(0), |values| upload_new(device, &order.apply(values)));
        let (row_scale, bias) = (per_row(matrix.row_scale.as_deref())?, per_row(op.bias.as_deref())?);
        let (kind, gain, epsilon) = match &op.before {
            Before::RmsNorm { gain, epsilon } => ("RMS_NORM", upload_new(device, gain)?, *epsilon),
            Before::Standardise { epsilon } => ("STANDARDISE", 0, *epsilon),
            Before::Nothing if op.history() == 0 => (if input.narrow == 1 { "NARROW" } else { "WIDE" }, 0, 0.0),
            Before::Nothing | Before::Elu => ("CONVOLVED", 0, 0.0),
        };
        let arguments = Arguments {
            input,
            gain,
            tokens: op.tokens as u32,
            stride: op.stride() as u32,
            columns: matrix.columns as u32,
            repeated_channels: match op.padding {
                Padding::Zeros => 0,
                Padding::RepeatFirst { channels } => channels as u32,
            },
            elu: matches!(op.before, Before::Elu).into(),
            epsilon,
            weights,
            tiles: (matrix.rows / TILE_ROWS) as u32,
            chunks: matrix.columns.div_ceil(CHUNK_COLUMNS) as u32,
            residual: buffers.optional_view(op.residual),
            row_scale,
            bias,
            output: buffers.view(op.output),
            after: match op.after {
                After::Nothing => 0,
                After::Elu => 1,
                After::Gelu => 2,
                After::SwiGlu => 3,
            },
            ..Arguments::zeroed()
        };
        let history_offset = slot.reserve(HISTORY_POSITIONS * op.history() * size_of::<f32>());
        Ok(Self { name: op.name, format: matrix.format, input: kind, history_offset, arguments })
    }

    /// The packed weights' address and size.
    pub fn weights(&self) -> (Address, usize) {
        let Arguments { weights, tiles, chunks, .. } = self.arguments;
        (weights, tiles as usize * chunks as usize * chunk_bytes(self.format))
    }

    /// Whether a fused stage can hold it.
    pub fn is_simple(&self) -> bool {
        self.arguments.tokens == 1 && self.input != "CONVOLVED"
    }

    pub fn call(&self, setting: Setting) -> Call {
        let warps = knob("WARPS", MAX_WARPS).min(self.arguments.chunks as usize);
        let budget = knob("BUDGET", SHARED_BUDGET).min(setting.device.shared_bytes);
        let tiling = self.tiling(setting, warps, budget).expect("one tile fits any card");
        Call::new("linear", self.grid(setting, tiling), warps * WARP, &self.arguments(setting, tiling))
            .define("VARIANT", self.variant(tiling))
            .define("THREADS", knob("WARPS", MAX_WARPS) * WARP)
            .define("RESIDENT_BLOCKS", knob("RESIDENT", 1))
            .shared_bytes(warps * tiling.warp_bytes)
    }

    pub fn arguments(&self, setting: Setting, tiling: Tiling) -> Arguments {
        let history = setting.state.offset(self.history_offset);
        Arguments { batch: setting.batch, history, warp_bytes: tiling.warp_bytes as u32, ..self.arguments }
    }

    /// The kernel's `Linear<...>`.
    pub fn variant(&self, Tiling { tiles, token_tiles, stages, .. }: Tiling) -> String {
        format!("Linear<{:?},{},{tiles},{token_tiles},{stages}>", self.format, self.input)
    }

    fn tokens(&self, setting: Setting) -> usize {
        setting.rows() * self.arguments.tokens as usize
    }

    fn grid(&self, setting: Setting, tiling: Tiling) -> [usize; 3] {
        [
            (self.arguments.tiles as usize).div_ceil(tiling.tiles),
            self.tokens(setting).div_ceil(8 * tiling.token_tiles),
            1,
        ]
    }

    /// The cheapest tiling that fits `budget` bytes of shared memory.
    pub fn tiling(&self, setting: Setting, warps: usize, budget: usize) -> Option<Tiling> {
        /// What fits a thread's registers.
        const MAX_ACCUMULATOR_TILES: usize = 24;
        let token_tiles = self.tokens(setting).div_ceil(8).min(knob("TOKEN_TILES", 4));
        let warp_chunks = (self.arguments.chunks as usize).div_ceil(warps);
        let forced = knob("TILES", 0);
        [1, 2, 3, 4, 6, 8, 11]
            .into_iter()
            .filter(|tiles| tiles * token_tiles <= MAX_ACCUMULATOR_TILES && (forced == 0 || forced == *tiles))
            .filter_map(|tiles| {
                let stage_bytes = tiles * chunk_bytes(self.format);
                let stages = (budget / warps / stage_bytes).min(warp_chunks.next_power_of_two()).min(knob("STAGES", 8));
                // `Partial` in `linear.cuh`.
                let partial_bytes = token_tiles * (tiles * WARP * 16 + 8 * 8);
                let warp_bytes = (stages * stage_bytes).max(partial_bytes).next_multiple_of(128);
                let fits = stages >= warp_chunks.min(2) && warps * warp_bytes <= budget;
                fits.then_some(Tiling { tiles, token_tiles, stages, warp_bytes })
            })
            .min_by_key(|&tiling| self.cost(setting, tiling))
    }

    /// The bytes that the busiest multiprocessor takes in. Inputs come from L2, so they count for less than weights.
    fn cost(&self, setting: Setting, tiling: Tiling) -> usize {
        /// A block's start and end take about as long as this many bytes.
        const BLOCK_OVERHEAD: usize = 16 * 1024;
        let blocks: usize = self.grid(setting, tiling).iter().product();
        let tokens = self.tokens(setting).min(8 * tiling.token_tiles);
        let input_bytes = tokens * CHUNK_COLUMNS * self.arguments.input.value_bytes();
        let chunk = tiling.tiles * chunk_bytes(self.format) + input_bytes / 2;
        blocks.div_ceil(setting.device.multiprocessors) * (self.arguments.chunks as usize * chunk + BLOCK_OVERHEAD)
    }
}
