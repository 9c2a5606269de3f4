//! Launches `fused.cu`: turns a stage's ops into its table of phases.

use anyhow::Result;
use bytemuck::{Pod, Zeroable, bytes_of};

use super::call::{Call, Setting, WARP, knob};
use super::device::{Address, Device, Start};
use super::linear::{self, MAX_WARPS};
use super::memory::upload_new;
use super::placed::PlacedOp;

// As in `fused.cu`.
const EMBED: u32 = 1;
const SAMPLE: u32 = 2;
const ATTEND_STEPS: u32 = 3;
const FIRST_LINEAR: u32 = 4;
const SCRATCH_BYTES: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Phase {
    kind: u32,
    grid_barrier: u32,
    next_linear: u32,
    ahead_bytes: u32,
    ahead: Address,
    arguments: [u8; size_of::<linear::Arguments>()],
}

impl Phase {
    fn new(kind: u32, arguments: &[u8]) -> Self {
        let mut phase = Self { kind, grid_barrier: 1, ..Self::zeroed() };
        phase.arguments[..arguments.len()].copy_from_slice(arguments);
        phase
    }

    fn is_by_row(&self) -> bool {
        self.kind == EMBED || self.kind == SAMPLE
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    phases: Address,
    arrivals: Address,
    phase_count: u32,
    table_bytes: u32,
}

/// One launch for all of `ops`, or none if they keep state or do not fit the card's shared memory.
pub fn call(device: &mut dyn Device, ops: &[PlacedOp], setting: Setting) -> Result<Option<Call>> {
    let table_bytes = ((ops.len() + 1) * size_of::<Phase>()).next_multiple_of(128);
    let budget = setting.device.shared_bytes.saturating_sub(SCRATCH_BYTES + table_bytes);
    let warps = knob("FUSED_WARPS", MAX_WARPS);
    // The first phase only starts the first product's weights.
    let mut phases = vec![Phase::zeroed()];
    let (mut variants, mut products, mut warp_bytes) = (Vec::new(), Vec::new(), 0);
    for op in ops {
        phases.push(match op {
            PlacedOp::Embed(_) => Phase::new(EMBED, &op.call(setting).arguments),
            PlacedOp::Sample(_) => Phase::new(SAMPLE, &op.call(setting).arguments),
            PlacedOp::AttendSteps(_) => Phase::new(ATTEND_STEPS, &op.call(setting).arguments),
            PlacedOp::Linear(product) if product.is_simple() => {
                let Some(tiling) = product.tiling(setting, warps, budget) else { return Ok(None) };
                let variant = product.variant(tiling);
                let index = variants.iter().position(|known| *known == variant).unwrap_or_else(|| {
                    variants.push(variant);
                    variants.len() - 1
                });
                warp_bytes = tiling.warp_bytes.max(warp_bytes);
                products.push((phases.len(), product.weights()));
                Phase::new(FIRST_LINEAR + index as u32, bytes_of(&product.arguments(setting, tiling)))
            }
            _ => return Ok(None),
        });
    }
    if products.is_empty() {
        return Ok(None);
    }
    schedule_weights(&mut phases, &products);
    drop_needless_barriers(&mut phases);

    let phase_count = phases.len() as u32;
    let mut table = bytemuck::cast_slice(&phases).to_vec();
    table.resize(table_bytes, 0u8);
    let (phases, arrivals) = (upload_new(device, &table)?, upload_new(device, &[0u32])?);
    let arguments = Arguments { phases, arrivals, phase_count, table_bytes: table_bytes as u32 };
    let call =
        Call::new("fused", [knob("FUSED_BLOCKS", setting.device.multiprocessors), 1, 1], warps * WARP, &arguments)
            .define("VARIANTS", variants.join(","))
            .define("THREADS", warps * WARP)
            .define("PHASE_BYTES", size_of::<Phase>())
            .shared_bytes(SCRATCH_BYTES + table_bytes + warps * warp_bytes);
    Ok(Some(Call { start: Start::Cooperative, ..call }))
}

/// As soon as a product has left shared memory, the next one's weights go there, and a later one's go to L2.
fn schedule_weights(phases: &mut [Phase], products: &[(usize, (Address, usize))]) {
    let mut earlier = 0;
    for (order, &(phase, _)) in products.iter().enumerate() {
        phases[earlier].next_linear = phase as u32;
        if let Some(&(_, (address, bytes))) = products.get(order + knob("AHEAD", 1)) {
            (phases[earlier].ahead, phases[earlier].ahead_bytes) = (address, bytes as u32);
        }
        earlier = phase;
    }
}

fn drop_needless_barriers(phases: &mut [Phase]) {
    for index in 0..phases.len() {
        if phases.get(index + 1).is_none_or(|next| next.is_by_row() && phases[index].is_by_row()) {
            phases[index].grid_barrier = 0;
        }
    }
}
