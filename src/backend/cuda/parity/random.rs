//! Made-up weights and inputs for the cases.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use half::{bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, RngExt};

use crate::backend::weights::{GROUP, Matrix, Table, TableFormat, WeightFormat};

/// Near enough to normal: the sum of four bytes.
pub fn normal(random: &mut SmallRng, count: usize, deviation: f32) -> Vec<f32> {
    let mut draw = || random.next_u32().to_le_bytes().map(f32::from).iter().sum::<f32>() + random.random::<f32>();
    (0..count).map(|_| (draw() - 510.5) / 147.8 * deviation).collect()
}

/// Between a half and one and a half times `typical`.
pub fn around(random: &mut SmallRng, count: usize, typical: f32) -> Arc<[f32]> {
    (0..count).map(|_| typical * random.random_range(0.5..1.5)).collect()
}

/// Its outputs are about as large as its inputs.
pub fn matrix(random: &mut SmallRng, format: WeightFormat, rows: usize, columns: usize) -> Matrix {
    let (count, size) = (rows * columns, (columns as f32).sqrt().recip());
    let mut noise = |count| {
        let mut noise = vec![0u8; count];
        random.fill_bytes(&mut noise);
        noise
    };
    let (values, row_scale) = match format {
        WeightFormat::Int4 => (noise(count / 2).into(), None),
        WeightFormat::Int8 => (noise(count).into(), Some(around(random, rows, size / 74.0))),
        WeightFormat::Bf16 => (halves(&noise(count), size, bf16::from_f32), None),
        WeightFormat::F16 => (halves(&noise(count), size, f16::from_f32), Some(around(random, rows, 1.0))),
    };
    let groups = if format == WeightFormat::Int4 { count / GROUP } else { 0 };
    let line = |_| [0.5..1.5, 0.0..1.0].map(|range| bf16::from_f32(random.random_range(range) * size / 4.6));
    let groups = bytes_of(&(0..groups).map(line).collect::<Vec<_>>());
    Matrix { rows, columns, format, values, groups, row_scale }
}

pub fn table(random: &mut SmallRng, format: TableFormat, rows: usize, columns: usize) -> Table {
    let values = normal(random, rows * columns, 1.0);
    let values = match format {
        TableFormat::F32 => bytes_of(&values),
        TableFormat::Bf16 => bytes_of(&values.into_iter().map(bf16::from_f32).collect::<Vec<_>>()),
    };
    Table { rows, columns, format, values }
}

fn halves<T: Pod>(noise: &[u8], size: f32, narrow: fn(f32) -> T) -> Bytes {
    let levels: [T; 256] = std::array::from_fn(|byte| narrow((byte as f32 - 127.5) / 74.0 * size));
    bytes_of(&noise.iter().map(|&byte| levels[usize::from(byte)]).collect::<Vec<_>>())
}

fn bytes_of<T: Pod>(values: &[T]) -> Bytes {
    Bytes::copy_from_slice(bytemuck::cast_slice(values))
}
