//! How narrowly the language model is stored.

use std::fmt;

use crate::backend::program::CacheFormat;
use crate::backend::weights::WeightFormat;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    /// Helium's matrices.
    pub weights: WeightFormat,
    /// Helium's keys and values.
    pub cache: CacheFormat,
}

impl Precision {
    pub const DEFAULT: Self = Self { weights: WeightFormat::Int4, cache: CacheFormat::Int8 };
    /// What the checkpoints are published in.
    pub const BF16: Self = Self { weights: WeightFormat::Bf16, cache: CacheFormat::Bf16 };

    /// The format of the text head and the depth model, which pick the tokens and so never go below 8 bits.
    pub fn heads(self) -> WeightFormat {
        match self.weights {
            WeightFormat::Int4 => WeightFormat::Int8,
            wider => wider,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{:?} weights, {:?} cache", self.weights, self.cache).to_lowercase())
    }
}
