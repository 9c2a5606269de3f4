//! A model that is loaded, and not yet on a device.

use std::sync::Arc;

use anyhow::Result;

use super::cells::{HEARD, SPOKEN};
use super::config::Config;
use super::language::{self, LogitSpans};
use super::mimi::{self, MimiWeights};
use super::precision::Precision;
use super::runner::Runner;
use super::source::Source;
use super::tokenizer::Tokenizer;
use super::{quantise, seeded};
use crate::backend::{Backend, Capacity, Program, cpu};

/// Rows to ask of a back end: the most that the kernels are tuned for.
const ROWS: usize = 32;

/// A clone shares the weights.
#[derive(Clone)]
pub struct Blueprint {
    pub program: Program,
    description: String,
    language: Option<Arc<Language>>,
}

/// What the host keeps of a language model.
pub(super) struct Language {
    pub config: Config,
    pub tokenizer: Tokenizer,
    pub logits: LogitSpans,
}

impl Blueprint {
    /// The whole model, from the caller's sound to the agent's.
    pub fn load(source: &Source, precision: Precision) -> Result<Self> {
        if *source == Source::Echo {
            return Self::load_mimi(source);
        }
        let mut blueprint = Self::load_language(source, precision)?;
        let (weights, program) = (mimi_weights(source)?, &mut blueprint.program);
        mimi::build_encoder(program, &weights)?;
        // The encoder runs first.
        program.stages.rotate_right(1);
        mimi::build_decoder(program, &weights, SPOKEN)?;
        Ok(blueprint)
    }

    /// The language model alone. Its steps take the caller's frame from `Step::caller_codes`, and make no sound.
    pub fn load_language(source: &Source, precision: Precision) -> Result<Self> {
        let (weights, config, tokenizer) = if *source == Source::Seeded7b {
            // It takes a prompt, so that prefill can be timed.
            let config = Config { model_type: "personaplex".into(), ..Config::default() };
            cpu::ensure_room_for_weights(seeded::layer_bytes(&config, precision))?;
            (seeded::language(&config, precision), config, Tokenizer::bytes_only())
        } else {
            let checkpoint = source.checkpoint()?;
            (quantise::language(&checkpoint, precision)?, checkpoint.config, checkpoint.tokenizer)
        };
        let mut program = Program::default();
        let logits = language::build(&mut program, &config, weights, precision.cache);
        let language = Some(Arc::new(Language { config, tokenizer, logits }));
        Ok(Self { program, description: format!("{source}, {precision}"), language })
    }

    /// The model's Mimi alone, which plays the caller back.
    pub fn load_mimi(source: &Source) -> Result<Self> {
        let (weights, mut program) = (mimi_weights(source)?, Program::default());
        mimi::build_encoder(&mut program, &weights)?;
        mimi::build_decoder(&mut program, &weights, HEARD)?;
        let description = if *source == Source::Echo { source.to_string() } else { format!("the Mimi of {source}") };
        Ok(Self { program, description, language: None })
    }

    /// Puts the model on the back end that `open` makes, with `slots` slots or as many as that holds.
    pub fn open(
        self,
        slots: usize,
        open: impl FnOnce(Program, Capacity) -> Result<Box<dyn Backend>>,
    ) -> Result<Runner> {
        let has_mimi = self.program.exchange.is_some();
        let backend = open(self.program, Capacity { slots, rows: ROWS })?;
        Ok(Runner::new(backend, self.description, self.language, has_mimi))
    }
}

fn mimi_weights(source: &Source) -> Result<MimiWeights> {
    Ok(if *source == Source::Seeded7b { MimiWeights::Seeded } else { MimiWeights::of(source.mimi()?) })
}
