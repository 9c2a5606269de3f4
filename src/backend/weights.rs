//! Weights in the plain row-major form that every back end repacks from. All numbers are little-endian.

use std::sync::Arc;

use bytes::Bytes;

/// Columns that share one scale and offset at 4 bits.
pub const GROUP: usize = 32;

/// `rows` and `columns` are multiples of 16; at 4 and 8 bits, `columns` is a multiple of [`GROUP`].
#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub format: WeightFormat,
    pub values: Bytes,
    /// At 4 bits, a bf16 scale then a bf16 offset for each group: `[rows, columns / GROUP, 2]`. Otherwise empty.
    pub groups: Bytes,
    /// Multiplies each row's product.
    pub row_scale: Option<Arc<[f32]>>,
}

impl Matrix {
    /// What one pass over the matrix reads.
    pub fn bytes(&self) -> usize {
        self.values.len() + self.groups.len()
    }
}

/// A back end may round activations to bf16 before a product with quantised weights. With the others they keep 16
/// bits or more, and with f16 they must be within its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// Two to a byte, the even column in the low half. `q` stands for `(q - 8) * scale + offset`.
    Int4,
    /// Two's complement.
    Int8,
    Bf16,
    F16,
}

impl WeightFormat {
    pub fn is_quantised(self) -> bool {
        matches!(self, Self::Int4 | Self::Int8)
    }
}

/// An embedding table. `columns` is a multiple of 16.
#[derive(Clone)]
pub struct Table {
    pub rows: usize,
    pub columns: usize,
    pub format: TableFormat,
    pub values: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableFormat {
    Bf16,
    F32,
}
