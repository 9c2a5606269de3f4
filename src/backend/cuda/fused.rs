//! Launches `fused.cu`: turns a stage's ops into its table of phases.

use anyhow::Result;
use bytemuck::{Pod, Zeroable, bytes_of};

use super::call::{Call, Setting, WARP};
use super::device::{Address, Device, Start};
use super::linear;
use super::memory::upload_new;
use super::placed::PlacedOp;
use super::tiling::MAX_WARPS;

// As in `fused.cu`.
const EMBED: u32 = 0;
const SAMPLE: u32 = 1;
const ATTEND_STEPS: u32 = 2;
const FIRST_LINEAR: u32 = 3;
const SCRATCH_BYTES: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Slabs {
    matrix: Address,
    matrix_bytes: u32,
    slab_bytes: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Phase {
    kind: u32,
    waits: u32,
    offset: u32,
    next_offset: u32,
    next: Slabs,
    later: Slabs,
    arguments: [u8; size_of::<linear::Arguments>()],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    phases: Address,
    counters: Address,
    first: Slabs,
    phase_count: u32,
    table_bytes: u32,
}

/// A product's stay in shared memory.
struct Tenant {
    phase: usize,
    slabs: Slabs,
    /// For its weights, and then for its sums.
    bytes: usize,
}

#[derive(Default)]
struct Plan {
    phases: Vec<Phase>,
    shapes: Vec<String>,
    tenants: Vec<Tenant>,
}

/// One launch for all of `ops`, or none if they keep state or do not fit the card.
pub fn call(device: &mut dyn Device, ops: &[PlacedOp], setting: Setting) -> Result<Option<Call>> {
    let Some(mut plan) = Plan::of(ops, setting) else { return Ok(None) };
    let Some(arena_bytes) = plan.place_weights() else { return Ok(None) };
    let mut table: Vec<u8> = bytemuck::cast_slice(&plan.phases).to_vec();
    table.resize(table.len().next_multiple_of(128), 0);
    let shared_bytes = SCRATCH_BYTES + table.len() + arena_bytes;
    if shared_bytes > setting.device.shared_bytes {
        return Ok(None);
    }
    let arguments = Arguments {
        phases: upload_new(device, &table)?,
        counters: upload_new(device, &[0u32; 2])?,
        first: plan.tenants[0].slabs,
        phase_count: ops.len() as u32,
        table_bytes: table.len() as u32,
    };
    let names: Vec<_> = (0..plan.shapes.len()).map(linear::shape_name).collect();
    let threads = MAX_WARPS * WARP;
    let call = Call::new("fused", [setting.device.multiprocessors, 1, 1], threads, &arguments)
        .define("SHAPES", linear::declare_shapes(&plan.shapes))
        .define("SHAPE_NAMES", names.join(", "))
        .define("FUSED_THREADS", threads)
        .define("PHASE_BYTES", size_of::<Phase>())
        .shared_bytes(shared_bytes);
    Ok(Some(Call { start: Start::Cooperative, ..call }))
}

impl Plan {
    fn of(ops: &[PlacedOp], setting: Setting) -> Option<Self> {
        let mut plan = Self::default();
        for op in ops {
            match op {
                PlacedOp::Embed(_) => plan.push(EMBED, &op.call(setting).arguments),
                PlacedOp::Sample(_) => plan.push(SAMPLE, &op.call(setting).arguments),
                PlacedOp::AttendSteps(_) => plan.push(ATTEND_STEPS, &op.call(setting).arguments),
                PlacedOp::Linear(product) if product.is_simple() => plan.push_product(product, setting)?,
                _ => return None,
            }
        }
        Some(plan)
    }

    fn push(&mut self, kind: u32, arguments: &[u8]) {
        let is_by_row = |kind| kind == EMBED || kind == SAMPLE;
        let waits = self.phases.last().is_some_and(|last| !(is_by_row(last.kind) && is_by_row(kind)));
        let mut phase = Phase { kind, waits: waits.into(), ..Phase::zeroed() };
        phase.arguments[..arguments.len()].copy_from_slice(arguments);
        self.phases.push(phase);
    }

    fn push_product(&mut self, product: &linear::Product, setting: Setting) -> Option<()> {
        let tiling = product.work.resident(setting)?;
        let shape = product.shape(tiling);
        let index = self.shapes.iter().position(|known| *known == shape).unwrap_or_else(|| {
            self.shapes.push(shape);
            self.shapes.len() - 1
        });
        let ((matrix, matrix_bytes), slab_bytes) = (product.weights(), tiling.tiles * product.work.tile_bytes());
        let slabs = Slabs { matrix, matrix_bytes: matrix_bytes.try_into().ok()?, slab_bytes: slab_bytes as u32 };
        self.tenants.push(Tenant {
            phase: self.phases.len(),
            slabs,
            bytes: slab_bytes.max(tiling.warps * tiling.warp_bytes),
        });
        self.push(FIRST_LINEAR + index as u32, bytes_of(&product.arguments(setting)));
        Some(())
    }

    /// Tells each product where it lies and what to fetch. Gives the arena's size, if there are products to overlap.
    fn place_weights(&mut self) -> Option<usize> {
        let arena_bytes = self.tenants.windows(2).map(|pair| pair[0].bytes + pair[1].bytes).max()?;
        let tenant = |order: usize| self.tenants.get(order);
        let offset = |order| tenant(order).filter(|_| order % 2 == 1).map_or(0, |top| (arena_bytes - top.bytes) as u32);
        let slabs = |order| tenant(order).map_or(Slabs::zeroed(), |tenant| tenant.slabs);
        for (order, tenant) in self.tenants.iter().enumerate() {
            let phase = &mut self.phases[tenant.phase];
            (phase.offset, phase.next_offset) = (offset(order), offset(order + 1));
            (phase.next, phase.later) = (slabs(order + 1), slabs(order + 2));
        }
        Some(arena_bytes)
    }
}
