//! Launches `fused.cu`: turns a stage's ops into its table of phases.

use anyhow::Result;
use bytemuck::{Pod, Zeroable, bytes_of};

use super::call::{Call, Setting, WARP};
use super::device::{Address, Device, Start};
use super::linear;
use super::memory::upload_new;
use super::placed::PlacedOp;
use super::tiling::{MAX_WARPS, Tiling};

// As in `fused.cu`.
const EMBED: u32 = 0;
const SAMPLE: u32 = 1;
const ATTEND_STEPS: u32 = 2;
const FIRST_LINEAR: u32 = 3;
const SCRATCH_BYTES: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Phase {
    kind: u32,
    waits: u32,
    next_weights: Address,
    next_bytes: u32,
    next_share: u32,
    arguments: [u8; size_of::<linear::Arguments>()],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    phases: Address,
    counters: Address,
    phase_count: u32,
    table_bytes: u32,
}

#[derive(Default)]
struct Plan {
    phases: Vec<Phase>,
    shapes: Vec<String>,
    warp_bytes: usize,
}

/// One launch for all of `ops`, or none if they keep state or do not fit the card's shared memory.
pub fn call(device: &mut dyn Device, ops: &[PlacedOp], setting: Setting) -> Result<Option<Call>> {
    let table_bytes = (ops.len() * size_of::<Phase>()).next_multiple_of(128);
    let spare_bytes = setting.device.shared_bytes.saturating_sub(SCRATCH_BYTES + table_bytes);
    let Some(plan) = Plan::of(ops, setting, spare_bytes) else { return Ok(None) };
    let mut table: Vec<u8> = bytemuck::cast_slice(&plan.phases).to_vec();
    table.resize(table_bytes, 0);
    let arguments = Arguments {
        phases: upload_new(device, &table)?,
        counters: upload_new(device, &[0u32; 2])?,
        phase_count: ops.len() as u32,
        table_bytes: table_bytes as u32,
    };
    let names: Vec<_> = (0..plan.shapes.len()).map(linear::shape_name).collect();
    let (blocks, threads) = (setting.device.multiprocessors, MAX_WARPS * WARP);
    let call = Call::new("fused", [blocks, 1, 1], threads, &arguments)
        .define("SHAPES", linear::declare_shapes(&plan.shapes))
        .define("SHAPE_NAMES", names.join(", "))
        .define("BLOCKS", blocks)
        .define("FUSED_THREADS", threads)
        .define("PHASE_BYTES", size_of::<Phase>())
        .shared_bytes(SCRATCH_BYTES + table_bytes + MAX_WARPS * plan.warp_bytes);
    Ok(Some(Call { start: Start::Cooperative, ..call }))
}

impl Plan {
    fn of(ops: &[PlacedOp], setting: Setting, spare_bytes: usize) -> Option<Self> {
        let mut plan = Self::default();
        for op in ops {
            match op {
                PlacedOp::Embed(_) => plan.push(EMBED, &op.call(setting).arguments),
                PlacedOp::Sample(_) => plan.push(SAMPLE, &op.call(setting).arguments),
                PlacedOp::AttendSteps(_) => plan.push(ATTEND_STEPS, &op.call(setting).arguments),
                PlacedOp::Linear(product) if product.is_simple() => {
                    plan.push_product(product, product.work.cheapest(setting, MAX_WARPS, spare_bytes)?, setting);
                }
                _ => return None,
            }
        }
        (!plan.shapes.is_empty()).then_some(plan)
    }

    fn push(&mut self, kind: u32, arguments: &[u8]) {
        let is_by_row = |kind| kind == EMBED || kind == SAMPLE;
        let waits = self.phases.last().is_some_and(|last| !(is_by_row(last.kind) && is_by_row(kind)));
        let mut phase = Phase { kind, waits: waits.into(), ..Phase::zeroed() };
        phase.arguments[..arguments.len()].copy_from_slice(arguments);
        self.phases.push(phase);
    }

    fn push_product(&mut self, product: &linear::Product, tiling: Tiling, setting: Setting) {
        let shape = product.shape(tiling);
        let index = self.shapes.iter().position(|known| *known == shape).unwrap_or_else(|| {
            self.shapes.push(shape);
            self.shapes.len() - 1
        });
        self.warp_bytes = self.warp_bytes.max(tiling.warp_bytes);
        if let Some(earlier) = self.phases.iter_mut().rfind(|phase| phase.kind >= FIRST_LINEAR) {
            let (weights, bytes) = product.weights();
            (earlier.next_weights, earlier.next_bytes) = (weights, bytes as u32);
            earlier.next_share = bytes.div_ceil(setting.device.multiprocessors).next_multiple_of(128) as u32;
        }
        self.push(FIRST_LINEAR + index as u32, bytes_of(&product.arguments(setting)));
    }
}
