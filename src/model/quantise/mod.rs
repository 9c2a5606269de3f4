//! Brings a checkpoint's matrices into the chosen precision.

pub mod round;

use anyhow::Result;

use super::precision::Precision;
use super::source::Checkpoint;
use super::weights::Weights;
use crate::backend::weights::Matrix;

pub(super) fn language(checkpoint: &Checkpoint, precision: Precision) -> Result<Weights<Matrix>> {
    let dense = Weights::read(&checkpoint.tensors, &checkpoint.config)?;
    let helium = dense.helium.iter().map(|layer| layer.map(|dense| round::plain(dense, precision.weights))).collect();
    let heads = dense.heads.map(|dense| round::plain(dense, precision.heads()));
    Ok(Weights { embeddings: dense.embeddings, helium, heads })
}
