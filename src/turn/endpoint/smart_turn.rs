//! Daily's Smart Turn v3, run by tract: the probability that a turn is complete, from its sound.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tract_onnx::prelude::*;

use super::features::{COLUMNS, MELS, RATE, log_mel};
use crate::audio::resample::resample_clip;
use crate::audio::{LINE_RATE, PACKET_SAMPLES, level};
use crate::model::hub;

const REPOSITORY: &str = "pipecat-ai/smart-turn-v3";
const FILE: &str = "smart-turn-v3.2-cpu.onnx";
const SHAPE: [usize; 3] = [1, MELS, COLUMNS];
/// A sound has ended once it stays this far below its loudest packet, in dB.
const FADED: f32 = 30.0;
/// 80 ms.
const TAIL: [f32; 4 * PACKET_SAMPLES] = [0.0; _];

#[derive(Clone)]
pub struct SmartTurn(Arc<TypedSimplePlan>);

impl SmartTurn {
    /// From a file, or else from the Hugging Face hub.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let path = path.map_or_else(download, |path| Ok(path.into()))?;
        let loaded = plan(&path).map(Self).and_then(|model| model.completeness(&[0.0; LINE_RATE]).map(|_| model));
        // tract's errors run over many lines.
        loaded.map_err(|error| {
            let cause = error.root_cause().to_string();
            let cause = cause.lines().next().unwrap_or_default();
            anyhow!("cannot use {} ({cause:.100}); give --smart-turn a copy of {FILE}", path.display())
        })
    }

    /// For a turn's audio at the line's rate. It takes far longer than a frame, so keep it off the audio path.
    pub fn completeness(&self, audio: &[f32]) -> Result<f32> {
        // Trailing silence makes any turn seem complete, and the endpointer weighs silence itself.
        let trimmed = [&audio[..sound_length(audio)], &TAIL].concat();
        let features = log_mel(&resample_clip(trimmed, LINE_RATE, RATE)?);
        // The output is named `logits`, but it is a probability.
        let probability = self.0.run(tvec![Tensor::from_shape(&SHAPE, &features)?.into()])?[0].cast_to_scalar()?;
        ensure!((0.0..=1.0).contains(&probability), "its output is not a probability");
        Ok(probability)
    }
}

/// How many samples there are up to the end of the sound.
pub fn sound_length(audio: &[f32]) -> usize {
    let mut levels = audio.chunks(PACKET_SAMPLES).map(level);
    let loudest = levels.clone().fold(f32::MIN, f32::max);
    levels.rposition(|level| level > loudest - FADED).map_or(0, |last| audio.len().min((last + 1) * PACKET_SAMPLES))
}

fn download() -> Result<PathBuf> {
    // The hub's own errors are worded for --model.
    let fetched = hub::fetch(REPOSITORY, FILE).ok().flatten();
    fetched.with_context(|| format!("cannot download {FILE} of {REPOSITORY}; give --smart-turn a copy of that file"))
}

fn plan(path: &Path) -> TractResult<Arc<TypedSimplePlan>> {
    // The file's own shapes name a symbolic batch, which tract cannot unify with ours.
    let onnx = tract_onnx::onnx().with_ignore_output_shapes(true).with_ignore_value_info(true);
    onnx.model_for_path(path)?.with_input_fact(0, f32::fact(SHAPE).into())?.into_optimized()?.into_runnable()
}
