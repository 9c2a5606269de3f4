//! Repacks a matrix into panels of [`LANES`] rows, so that one load gives one column of a panel.
//!
//! At 8 and 16 bits a panel is `[columns, LANES]`. At 4 bits it is `[groups, 5, LANES]` of 32-bit words: four words
//! of eight weights each, then the scale and offset.

use rayon::prelude::*;

use super::simd::LANES;
use crate::backend::weights::{GROUP, Matrix, WeightFormat};

/// One 32-bit word for each row of a panel.
pub type Words = [u8; 4 * LANES];
pub const WEIGHTS_IN_WORD: usize = 8;
pub const WORDS_IN_GROUP: usize = GROUP / WEIGHTS_IN_WORD;

/// Which of a matrix's rows each lane of each panel holds.
#[derive(Clone, Copy)]
pub struct Layout {
    pub format: WeightFormat,
    pub columns: usize,
    rows: usize,
    /// A panel of the first half of the rows is followed by its partner from the second half.
    gated: bool,
}

impl Layout {
    pub fn new(matrix: &Matrix, gated: bool) -> Self {
        Self { format: matrix.format, columns: matrix.columns, rows: matrix.rows, gated }
    }

    pub fn panels(self) -> usize {
        if self.gated { self.rows.div_ceil(2 * LANES) * 2 } else { self.rows / LANES }
    }

    pub fn panel_bytes(self) -> usize {
        match self.format {
            WeightFormat::Int4 => self.columns / GROUP * (WORDS_IN_GROUP + 1) * size_of::<Words>(),
            WeightFormat::Int8 => self.columns * LANES,
            WeightFormat::Bf16 | WeightFormat::F16 => self.columns * LANES * 2,
        }
    }

    pub fn bytes(self) -> usize {
        self.panels() * self.panel_bytes()
    }

    /// Lanes past the end of a gated half repeat its last row, and their results are dropped.
    fn row(self, panel: usize, lane: usize) -> usize {
        let half = self.rows / 2;
        if self.gated { panel % 2 * half + (panel / 2 * LANES + lane).min(half - 1) } else { panel * LANES + lane }
    }

    /// Puts one value for each row in the panels' order.
    pub fn arrange(self, values: &[f32]) -> Vec<f32> {
        (0..self.panels() * LANES).map(|index| values[self.row(index / LANES, index % LANES)]).collect()
    }

    pub fn pack(self, matrix: &Matrix, packed: &mut [u8]) {
        packed.par_chunks_exact_mut(self.panel_bytes()).enumerate().for_each(|(panel, packed)| {
            let rows = |bytes| self.panel_rows(panel, bytes);
            match self.format {
                WeightFormat::Int4 => {
                    let (values, groups) = (rows(&matrix.values), rows(&matrix.groups));
                    for (group, packed) in
                        packed.chunks_exact_mut((WORDS_IN_GROUP + 1) * size_of::<Words>()).enumerate()
                    {
                        let (weights, scales) = packed.split_at_mut(WORDS_IN_GROUP * size_of::<Words>());
                        interleave::<4>(&values, group * WORDS_IN_GROUP, weights);
                        interleave::<4>(&groups, group, scales);
                    }
                }
                WeightFormat::Int8 => interleave::<1>(&rows(&matrix.values), 0, packed),
                WeightFormat::Bf16 | WeightFormat::F16 => interleave::<2>(&rows(&matrix.values), 0, packed),
            }
        });
    }

    fn panel_rows(self, panel: usize, bytes: &[u8]) -> [&[u8]; LANES] {
        let width = bytes.len() / self.rows;
        std::array::from_fn(|lane| &bytes[self.row(panel, lane) * width..][..width])
    }
}

/// Fills `packed` with elements of `BYTES` bytes: element `first` of each row, then the next of each, and so on.
fn interleave<const BYTES: usize>(rows: &[&[u8]; LANES], first: usize, packed: &mut [u8]) {
    let columns = packed.as_chunks_mut::<BYTES>().0.as_chunks_mut::<LANES>().0;
    for (index, column) in (first..).zip(columns) {
        for (element, row) in column.iter_mut().zip(rows) {
            *element = row.as_chunks().0[index];
        }
    }
}
