//! Where a program's buffers and state lie on the device, and the structs of `row.cuh` that point at them.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::device::{Address, Device};
use crate::backend::program::{Before, Op};
use crate::backend::{Program, Row, Span};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Batch {
    pub rows: Address,
    pub size: u32,
    pub clock: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct View {
    pub first_row: Address,
    pub row_bytes: u32,
    pub narrow: u32,
}

impl View {
    pub fn value_bytes(&self) -> usize {
        if self.narrow == 1 { 2 } else { 4 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct State {
    pub first_slot: Address,
    pub slot_bytes: u64,
}

impl State {
    pub fn offset(self, bytes: usize) -> Self {
        Self { first_slot: self.first_slot + bytes as u64, ..self }
    }
}

/// Hands out the parts of a slot, whose state is one block.
#[derive(Default)]
pub struct SlotLayout {
    pub bytes: usize,
}

impl SlotLayout {
    /// Gives the part's offset.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(256);
        offset
    }
}

pub struct Buffers {
    views: Vec<View>,
    /// The row table ends where the exchange buffer begins, so one copy moves both, however many rows there are.
    table_end: Address,
    exchange_row_bytes: usize,
}

impl Buffers {
    pub fn allocate(device: &mut dyn Device, program: &Program, rows: usize) -> Result<Self> {
        let exchange = program.exchange.map(|span| span.buffer);
        let exchange_row_bytes = exchange.map_or(0, |buffer| 4 * program.buffers[buffer]);
        anyhow::ensure!(exchange_row_bytes.is_multiple_of(16), "the exchange buffer's width must be a multiple of 4");
        let table_bytes = (rows * size_of::<Row>()).next_multiple_of(256);
        let table_end = device.allocate(table_bytes + rows * exchange_row_bytes)? + table_bytes as u64;

        let mut views = Vec::new();
        for (buffer, (width, narrow)) in program.buffers.iter().zip(narrow_buffers(program)).enumerate() {
            views.push(if exchange == Some(buffer) {
                View { first_row: table_end, row_bytes: exchange_row_bytes as u32, narrow: 0 }
            } else {
                let row_bytes = (width * if narrow { 2 } else { 4 }).next_multiple_of(32);
                View {
                    first_row: device.allocate(rows * row_bytes)?,
                    row_bytes: row_bytes as u32,
                    narrow: narrow.into(),
                }
            });
        }
        Ok(Self { views, table_end, exchange_row_bytes })
    }

    pub fn view(&self, span: Span) -> View {
        let whole = self.views[span.buffer];
        View { first_row: whole.first_row + (span.start * whole.value_bytes()) as u64, ..whole }
    }

    /// A null view for no span.
    pub fn optional_view(&self, span: Option<Span>) -> View {
        span.map(|span| self.view(span)).unwrap_or_default()
    }

    pub fn row_table(&self, rows: usize) -> Address {
        self.table_end - (rows * size_of::<Row>()) as u64
    }

    /// The row table and the exchange buffer together.
    pub fn exchange_bytes(&self, rows: usize) -> usize {
        rows * (size_of::<Row>() + self.exchange_row_bytes)
    }
}

/// The buffers that only feed quantised products. Every block of a product reads its whole input, so they are bf16.
fn narrow_buffers(program: &Program) -> Vec<bool> {
    let (mut feeds_product, mut needs_f32) = (vec![false; program.buffers.len()], vec![false; program.buffers.len()]);
    for op in program.ops() {
        let wide = match op {
            Op::Linear(op) => {
                let plain = matches!(op.before, Before::Nothing) && op.history() == 0;
                let narrow = plain && op.matrix.format.is_quantised();
                feeds_product[op.input.buffer] = true;
                [(!narrow).then_some(op.input), op.residual]
            }
            Op::Embed(op) => [Some(op.output), op.base],
            Op::Remember(op) => [Some(op.qkv), None],
            Op::Attend(op) => [Some(op.qkv), None],
            Op::AttendSteps(op) => [Some(op.qkv), None],
            Op::Sample(op) => [Some(op.logits), None],
        };
        wide.into_iter().flatten().for_each(|span| needs_f32[span.buffer] = true);
    }
    feeds_product.into_iter().zip(needs_f32).map(|(feeds, wide)| feeds && !wide).collect()
}

pub fn upload_new<T: Pod>(device: &mut dyn Device, values: &[T]) -> Result<Address> {
    let bytes = bytemuck::cast_slice(values);
    let address = device.allocate(bytes.len())?;
    device.upload(address, bytes)?;
    Ok(address)
}
