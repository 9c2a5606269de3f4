//! Traces, as `scripts/trace/make_trace.py` writes them. `fixtures/traces/README.md` describes their tensors.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{converse, encode};
use crate::backend::program::CacheFormat;
use crate::backend::weights::WeightFormat;
use crate::engine::model::{CODEBOOKS, CallSetup, Codes, FRAME_SAMPLES};
use crate::model::cells::{AGENT_STREAMS, AgentFrame, CODEBOOK_SIZE, STREAMS, StepTokens};
use crate::model::sequence::apply_delays;
use crate::model::tensors::Tensors;
use crate::model::{Logits, Precision, Runner};

pub struct Trace(pub Tensors);

/// How a language model compares with a trace.
#[derive(Debug)]
pub struct LanguageMatch {
    /// The worst relative error of a logit vector under forced tokens. NaN counts as infinite.
    pub text_error: f32,
    pub audio_error: f32,
    /// Whether our delays turn the trace's `caller` and `chosen` into its `inputs`.
    pub same_inputs: bool,
    /// The frames of a free, greedy run, and the trace's.
    pub frames: Vec<AgentFrame>,
    pub traced_frames: Vec<AgentFrame>,
}

impl LanguageMatch {
    pub fn tolerance(precision: Precision) -> f32 {
        match (precision.weights, precision.cache) {
            (WeightFormat::Int4, _) | (_, CacheFormat::Int4) => 0.5,
            (WeightFormat::Int8, _) | (_, CacheFormat::Int8) => 6e-2,
            _ => 2e-2,
        }
    }

    /// Greedy frames do not count: on most checkpoints some choices are near-ties.
    pub fn passes(&self, precision: Precision) -> bool {
        self.same_inputs && self.text_error.max(self.audio_error) <= Self::tolerance(precision)
    }
}

/// How Mimi compares with a trace.
#[derive(Debug)]
pub struct MimiMatch {
    /// The share of equal codes in codebook 0, and in all.
    pub first_codes: f32,
    pub all_codes: f32,
    /// The signal-to-noise ratio of our decoding of the trace's codes, in dB.
    pub decoding: f32,
}

impl MimiMatch {
    pub const REQUIRED: Self = Self { first_codes: 0.98, all_codes: 0.97, decoding: 45.0 };

    pub fn passes(&self) -> bool {
        let Self { first_codes, all_codes, decoding } = Self::REQUIRED;
        self.first_codes >= first_codes && self.all_codes >= all_codes && self.decoding >= decoding
    }
}

impl Trace {
    pub fn open(path: &Path) -> Result<Self> {
        let tensors = Tensors::map(path)?;
        let known = tensors.has("pcm") || tensors.has("chosen");
        ensure!(known, "{} is not a Moshi or Mimi trace; make one with scripts/trace/make_trace.py", path.display());
        Ok(Self(tensors))
    }

    pub fn is_mimi(&self) -> bool {
        self.0.has("pcm")
    }

    /// A tensor of shape `[frames, 8]`.
    pub fn codes(&self, name: &str) -> Result<Vec<Codes>> {
        let rows = self.rows::<CODEBOOKS>(name, self.0.size(name, 0)?, CODEBOOK_SIZE - 1)?;
        Ok(rows.into_iter().map(|codes| codes.map(|code| code as u16)).collect())
    }

    /// `runner` has only Mimi.
    pub fn compare_mimi(&self, runner: &mut Runner) -> Result<MimiMatch> {
        let traced = self.codes("codes")?;
        let [pcm, decoded] = ["pcm", "decoded"].map(|name| self.0.floats(name, &[traced.len(), FRAME_SAMPLES]));
        let (decoded, codes) = (decoded?, encode(runner, pcm?.as_chunks().0)?);
        let equal_in = |book: usize| codes.iter().zip(&traced).filter(|(a, b)| a[book] == b[book]).count() as f32;
        Ok(MimiMatch {
            first_codes: equal_in(0) / traced.len() as f32,
            all_codes: (0..CODEBOOKS).map(equal_in).sum::<f32>() / (CODEBOOKS * traced.len()) as f32,
            decoding: -20.0 * relative_error(runner.decode(&traced)?.as_flattened(), &decoded).log10(),
        })
    }

    /// `runner` has only the language model.
    pub fn compare_language(&self, runner: &mut Runner) -> Result<LanguageMatch> {
        let (vocabulary, caller) = (runner.vocabulary()?, self.codes("caller")?);
        let logits = self.logits(vocabulary, caller.len())?;
        let largest = vocabulary.max(CODEBOOK_SIZE);
        let chosen = self.rows::<AGENT_STREAMS>("chosen", caller.len(), largest)?;
        let in_range = |tokens: &[i32; AGENT_STREAMS]| {
            (tokens[0] as usize) < vocabulary && tokens[1..].iter().all(|&code| (code as usize) < CODEBOOK_SIZE)
        };
        ensure!(chosen.iter().all(in_range), "`chosen` in {} holds a token that this model lacks", self.0.origin);
        let steps = apply_delays(vocabulary, &caller, &chosen);
        let inputs = self.rows::<STREAMS>("inputs", caller.len(), largest)?;
        let traced_frames = self.rows::<AGENT_STREAMS>("frames", caller.len() - 1, largest)?;

        let (mut text_error, mut audio_error) = (0f32, 0f32);
        let traced_at = |position| logits.iter().filter(move |(step, _)| *step == position);
        let compare = |position, ours: Logits| {
            for (_, traced) in traced_at(position) {
                let mut errors =
                    ours.vectors().zip(traced.vectors()).map(|(ours, traced)| relative_error(ours, traced));
                text_error = errors.next().into_iter().fold(text_error, f32::max);
                audio_error = errors.fold(audio_error, f32::max);
            }
        };
        runner.force_call(&steps, |position| traced_at(position).next().is_some(), compare)?;

        let greedy = converse(runner, &CallSetup { greedy: true, ..CallSetup::default() }, &caller)?;
        let frame = |row: [i32; AGENT_STREAMS]| AgentFrame {
            text: row[0],
            codes: std::array::from_fn(|book| row[1 + book] as u16),
        };
        Ok(LanguageMatch {
            text_error,
            audio_error,
            same_inputs: steps.iter().map(|step| step.inputs).eq(inputs),
            frames: greedy[1..].iter().map(StepTokens::frame).collect(),
            traced_frames: traced_frames.into_iter().map(frame).collect(),
        })
    }

    /// The traced logits, with their positions.
    fn logits(&self, vocabulary: usize, length: usize) -> Result<Vec<(usize, Logits)>> {
        let (count, traced_vocabulary) = (self.0.size("steps", 0)?, self.0.size("text_logits", 1)?);
        ensure!(
            traced_vocabulary == vocabulary,
            "{} comes from a model with {traced_vocabulary} text tokens, not {vocabulary}; give --model the traced one",
            self.0.origin
        );
        let positions = self.0.tokens("steps", &[count], length - 1)?;
        let text = self.0.dense("text_logits", &[count, vocabulary])?;
        let audio = self.0.dense("audio_logits", &[count, CODEBOOKS, CODEBOOK_SIZE])?;
        let logits = |row| Logits { text: text.part(row, 1).values(), audio: audio.part(row, 1).values() };
        Ok((0..count).map(|row| (positions[row] as usize, logits(row))).collect())
    }

    fn rows<const WIDTH: usize>(&self, name: &str, rows: usize, largest: usize) -> Result<Vec<[i32; WIDTH]>> {
        Ok(self.0.tokens(name, &[rows, WIDTH], largest)?.as_chunks().0.to_vec())
    }
}

/// The L2 norm of the difference over that of `expected`; infinite if either holds a NaN.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len(), "only vectors of one length compare");
    let error: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    let size: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    let ratio = (error / size.max(f64::MIN_POSITIVE)).sqrt() as f32;
    if ratio.is_nan() { f32::INFINITY } else { ratio }
}
