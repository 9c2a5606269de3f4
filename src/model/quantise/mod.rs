//! Brings a checkpoint's matrices into the chosen precision.

mod calibration;
pub mod round;
mod search;
mod store;

use anyhow::Result;

use super::dense::Dense;
use super::hub::progress_bar;
use super::precision::Precision;
use super::source::Checkpoint;
use super::weights::{Layer, Weights};
use crate::backend::weights::{Matrix, WeightFormat};
pub use calibration::bundled_caller;
use calibration::{Calibration, Inputs};
pub use search::Recipe;
use store::Store;

pub(super) fn language(checkpoint: &Checkpoint, precision: Precision) -> Result<Weights<Matrix>> {
    let dense = Weights::read(&checkpoint.tensors, &checkpoint.config)?;
    let helium = match precision.weights {
        format @ (WeightFormat::Int4 | WeightFormat::Int8) => quantised_helium(checkpoint, &dense, format)?,
        format => dense.helium.iter().map(|layer| layer.map(|dense| round::plain(dense, format))).collect(),
    };
    let heads = dense.heads.map(|dense| round::plain(dense, precision.heads()));
    Ok(Weights { embeddings: dense.embeddings, helium, heads })
}

/// Works through the layers that are not stored yet. Each is mapped back from its file, so that the kernel can drop it
/// from memory once a back end has made its own copy.
fn quantised_helium(
    checkpoint: &Checkpoint,
    dense: &Weights<Dense>,
    format: WeightFormat,
) -> Result<Vec<Layer<Matrix>>> {
    let (mut store, mut calibration) = (Store::open(checkpoint, format)?, Calibration::new(checkpoint, dense));
    let stored: Vec<_> = dense.helium.iter().enumerate().map(|(index, layer)| store.read(index, layer)).collect();
    let missing = stored.iter().filter(|layer| layer.is_none()).count();
    if missing > 0 {
        tracing::info!("quantising {missing} layers of {}; later starts reuse them", checkpoint.tensors.origin);
    }
    let bar = progress_bar("quantising".into(), "{pos}/{len} layers", missing);
    let mut quantise = |index: usize| {
        let layer = &dense.helium[index];
        let quantised = match format {
            WeightFormat::Int4 => calibrated(layer, &calibration.inputs(index)?),
            _ => layer.map(|dense| round::plain(dense, format)),
        };
        store.write(index, &quantised);
        bar.inc(1);
        Ok(store.read(index, layer).unwrap_or(quantised))
    };
    let layers =
        stored.into_iter().enumerate().map(|(index, layer)| layer.map_or_else(|| quantise(index), Ok)).collect();
    bar.finish_and_clear();
    layers
}

/// Rounds a layer to 4 bits, and undoes each matrix's column scale in whatever feeds it: a norm's gain, the value rows
/// or the up rows. So the scaling costs nothing at run time.
fn calibrated(layer: &Layer<Dense>, inputs: &[Inputs; 4]) -> Layer<Matrix> {
    let search = |index: usize| Recipe::search(layer.matrices()[index], &inputs[index].fit, &inputs[index].held_out);
    let [qkv, attention_out, gate, down] = std::array::from_fn(search);
    let divided = |gain: &[f32], recipe: &Recipe| gain.iter().zip(&recipe.column_scale).map(|(a, b)| a / b).collect();
    Layer {
        attention_norm: divided(&layer.attention_norm, &qkv),
        qkv: qkv.quantise(&layer.qkv, &attention_out.column_scale),
        attention_out: attention_out.quantise(&layer.attention_out, &[]),
        gate_norm: divided(&layer.gate_norm, &gate),
        gate: gate.quantise(&layer.gate, &down.column_scale),
        down: down.quantise(&layer.down, &[]),
    }
}
