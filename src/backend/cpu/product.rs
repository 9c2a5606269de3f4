//! The inner loops of a matrix product: a few tokens against a few panels, with the sums in registers.
//!
//! Weights are widened as they are loaded, and activations stay `f32`. Every tile shape adds an output's terms in the
//! same order, so a token's result does not depend on what shares its batch.
#![expect(clippy::needless_range_loop, reason = "loops over constant ranges unroll into registers")]

use super::panels::{Layout, WEIGHTS_IN_WORD, WORDS_IN_GROUP, Words};
use super::simd::{LANES, Simd};
use crate::backend::weights::{GROUP, WeightFormat};

/// The most panels in one call.
pub const BLOCK_PANELS: usize = 4;
/// The most tokens in one call: their sums fill 12 of AVX2's 16 registers.
pub const TILE_TOKENS: usize = 6;
/// How far ahead of its use a panel is fetched, in bytes.
const PREFETCH: usize = 1024;

/// One token's products with a block of panels.
pub type Sums = [[f32; LANES]; BLOCK_PANELS];

#[derive(Clone, Copy, Default)]
pub struct Token<'a> {
    pub values: &'a [f32],
    /// For 4-bit weights: see [`prepare_for_int4`].
    pub group_sums: &'a [f32],
}

/// Readies activations for 4-bit weights. `group_sums[i]` becomes the sum of the [`GROUP`] values from `8 * i` on,
/// which is what a group's offset multiplies. Each value is then divided by its nibble's place in the word, so that
/// the product masks nibbles without shifting them.
#[inline(always)]
pub fn prepare_for_int4<S: Simd>(simd: S, values: &mut [f32], group_sums: &mut [f32]) {
    for (sum, group) in group_sums.iter_mut().zip(values.windows(GROUP).step_by(WEIGHTS_IN_WORD)) {
        *sum = simd.total(group);
    }
    for word in values.as_chunks_mut::<WEIGHTS_IN_WORD>().0 {
        for nibble in 0..WEIGHTS_IN_WORD {
            word[nibble] *= 1.0 / (1 << nibble_place(nibble)) as f32;
        }
    }
}

/// The bit at which a nibble is used. The top one is moved down, as it would otherwise hold the sign.
#[inline(always)]
fn nibble_place(nibble: usize) -> u32 {
    4 * (nibble % (WEIGHTS_IN_WORD - 1)) as u32
}

/// Multiplies up to [`TILE_TOKENS`] tokens by a block of up to [`BLOCK_PANELS`] panels.
pub fn multiply<S: Simd>(simd: S, layout: Layout, block: &[u8], tokens: &[Token], sums: &mut [Sums]) {
    let tile = Tile { layout, block, tokens };
    match layout.format {
        WeightFormat::Int4 => tile.run_int4(simd, sums),
        WeightFormat::Int8 => tile.run_dense::<S, Int8>(simd, sums),
        WeightFormat::Bf16 => tile.run_dense::<S, Bf16>(simd, sums),
        WeightFormat::F16 => tile.run_dense::<S, F16>(simd, sums),
    }
}

#[derive(Clone, Copy)]
struct Tile<'a> {
    layout: Layout,
    block: &'a [u8],
    tokens: &'a [Token<'a>],
}

impl Tile<'_> {
    /// Few tokens take several panels at once, so that enough sums are in flight to hide an addition's latency.
    fn run_dense<S: Simd, F: Dense>(self, simd: S, sums: &mut [Sums]) {
        match self.tokens.len() {
            1 => self.run::<S, F, 1, 4>(simd, sums),
            2 => self.run::<S, F, 2, 2>(simd, sums),
            3 => self.run::<S, F, 3, 1>(simd, sums),
            4 => self.run::<S, F, 4, 1>(simd, sums),
            5 => self.run::<S, F, 5, 1>(simd, sums),
            _ => self.run::<S, F, TILE_TOKENS, 1>(simd, sums),
        }
    }

    /// The words of weights take registers too, so the tiles are smaller.
    fn run_int4<S: Simd>(self, simd: S, sums: &mut [Sums]) {
        match self.tokens.len() {
            1 => self.run::<S, Int4, 1, 2>(simd, sums),
            2 => self.run::<S, Int4, 2, 2>(simd, sums),
            3 => self.run::<S, Int4, 3, 1>(simd, sums),
            4 => self.run::<S, Int4, 4, 1>(simd, sums),
            _ => {
                for (tokens, sums) in self.tokens.chunks(3).zip(sums.chunks_mut(3)) {
                    Self { tokens, ..self }.run_int4(simd, sums);
                }
            }
        }
    }

    fn run<S: Simd, F: Format, const T: usize, const P: usize>(self, simd: S, sums: &mut [Sums]) {
        let (columns, panel_bytes) = (self.layout.columns, self.layout.panel_bytes());
        let tokens: &[Token; T] = self.tokens.try_into().expect("a tile has 1 to TILE_TOKENS tokens");
        assert!(tokens.iter().all(|token| F::fits(token, columns)), "a token is as wide as the matrix");
        let count = self.block.len() / panel_bytes;
        for first in (0..count).step_by(P) {
            // A short block repeats its last panel.
            let panels: [_; P] =
                std::array::from_fn(|p| self.block[(first + p).min(count - 1) * panel_bytes..].as_ptr());
            simd.enter(
                #[inline(always)]
                || {
                    // SAFETY: each panel is whole and of the format `F`, and the tokens fit.
                    let products = unsafe { F::products(simd, panels, tokens, columns) };
                    for t in 0..T {
                        for p in 0..P {
                            sums[t][first + p] = simd.lanes(products[t][p]);
                        }
                    }
                },
            );
        }
    }
}

trait Format {
    fn fits(token: &Token, columns: usize) -> bool;

    /// # Safety
    /// Each pointer is to a whole panel of this format with `columns` columns, and each token [`fits`](Self::fits).
    unsafe fn products<S: Simd, const T: usize, const P: usize>(
        simd: S,
        panels: [*const u8; P],
        tokens: &[Token; T],
        columns: usize,
    ) -> [[S::Floats; P]; T];
}

/// A format with one whole number for each weight.
trait Dense {
    /// One column of a panel, as bytes.
    type Column;
    fn widen<S: Simd>(simd: S, column: &Self::Column) -> S::Floats;
}

struct Int4;
struct Int8;
struct Bf16;
struct F16;

impl Dense for Int8 {
    type Column = [u8; LANES];
    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Self::Column) -> S::Floats {
        simd.convert(simd.load_i8(column))
    }
}

impl Dense for Bf16 {
    type Column = [u8; 2 * LANES];
    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Self::Column) -> S::Floats {
        simd.load_bf16(column)
    }
}

impl Dense for F16 {
    type Column = [u8; 2 * LANES];
    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Self::Column) -> S::Floats {
        simd.load_f16(column)
    }
}

impl<D: Dense> Format for D {
    fn fits(token: &Token, columns: usize) -> bool {
        token.values.len() == columns
    }

    #[inline(always)]
    unsafe fn products<S: Simd, const T: usize, const P: usize>(
        simd: S,
        panels: [*const u8; P],
        tokens: &[Token; T],
        columns: usize,
    ) -> [[S::Floats; P]; T] {
        let mut sums = [[simd.splat(0.0); P]; T];
        for pair in 0..columns / 2 {
            for p in 0..P {
                simd.prefetch(panels[p].wrapping_add(2 * pair * size_of::<D::Column>() + PREFETCH));
            }
            for half in 0..2 {
                let column = 2 * pair + half;
                for p in 0..P {
                    // SAFETY: the column is inside the panel.
                    let weights = D::widen(simd, unsafe { &*panels[p].cast::<D::Column>().add(column) });
                    for t in 0..T {
                        // SAFETY: the token has a value for each column.
                        let value = simd.splat(unsafe { *tokens[t].values.get_unchecked(column) });
                        sums[t][p] = simd.mul_add(weights, value, sums[t][p]);
                    }
                }
            }
        }
        sums
    }
}

impl Format for Int4 {
    fn fits(token: &Token, columns: usize) -> bool {
        token.values.len() == columns && token.group_sums.len() == columns / WEIGHTS_IN_WORD
    }

    /// A group adds `scale * (sum of q * x - 8 * sum of x) + offset * sum of x`, so a weight costs a mask, a
    /// conversion and a multiply-add.
    #[inline(always)]
    unsafe fn products<S: Simd, const T: usize, const P: usize>(
        simd: S,
        panels: [*const u8; P],
        tokens: &[Token; T],
        columns: usize,
    ) -> [[S::Floats; P]; T] {
        let mut sums = [[simd.splat(0.0); P]; T];
        for group in 0..columns / GROUP {
            let (first_word, first_line) = (group * WORDS_IN_GROUP, group * (WORDS_IN_GROUP + 1));
            let mut unscaled = sums;
            for t in 0..T {
                unscaled[t] = [simd.splat(-8.0 * tokens[t].group_sums[first_word]); P];
            }
            for word in 0..WORDS_IN_GROUP {
                for p in 0..P {
                    // SAFETY: the group is inside the panel.
                    let words = unsafe { load_line(simd, panels[p], first_line + word) };
                    for nibble in 0..WEIGHTS_IN_WORD {
                        let place = nibble_place(nibble);
                        let weights =
                            simd.convert(simd.and(simd.shift_right(words, 4 * nibble as u32 - place), 15 << place));
                        let column = (first_word + word) * WEIGHTS_IN_WORD + nibble;
                        for t in 0..T {
                            // SAFETY: the token has a value for each column.
                            let value = simd.splat(unsafe { *tokens[t].values.get_unchecked(column) });
                            unscaled[t][p] = simd.mul_add(weights, value, unscaled[t][p]);
                        }
                    }
                }
            }
            for p in 0..P {
                // SAFETY: the group is inside the panel.
                let pair = unsafe { load_line(simd, panels[p], first_line + WORDS_IN_GROUP) };
                let scale = simd.reinterpret(simd.shift_left(pair, 16));
                let offset = simd.reinterpret(simd.and(pair, 0xffff_0000));
                for t in 0..T {
                    let shifted = simd.mul_add(offset, simd.splat(tokens[t].group_sums[first_word]), sums[t][p]);
                    sums[t][p] = simd.mul_add(scale, unscaled[t][p], shifted);
                }
            }
        }
        sums
    }
}

/// # Safety
/// The panel holds more than `index` lines of [`Words`].
#[inline(always)]
unsafe fn load_line<S: Simd>(simd: S, panel: *const u8, index: usize) -> S::Words {
    simd.prefetch(panel.wrapping_add(index * size_of::<Words>() + PREFETCH));
    // SAFETY: the caller's promise.
    simd.load_u32(unsafe { &*panel.cast::<Words>().add(index) })
}
