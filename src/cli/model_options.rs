//! The flags that choose a model and where it runs.

use anyhow::Result;

use crate::backend::program::CacheFormat;
use crate::backend::target::{Devices, Target};
use crate::backend::weights::WeightFormat;
use crate::engine::model::Model;
use crate::model::{Blueprint, Precision, Source};

const DEFAULT_MODEL: &str = "kyutai/moshiko-pytorch-bf16";

#[derive(clap::Args, Clone, Default)]
pub struct ModelOptions {
    /// A Hugging Face id, a folder, `demo`, `echo` or `seeded-7b` [default: kyutai/moshiko-pytorch-bf16, but demo for
    /// the demo command and seeded-7b for bench]
    #[arg(long, env = "MOSHI_BRIDGE_MODEL")]
    pub model: Option<String>,

    /// `cuda` (every GPU), `cuda:N` or `cpu` [default: cuda, but cpu for the demo command]
    #[arg(long, env = "MOSHI_BRIDGE_DEVICE")]
    pub device: Option<Devices>,

    /// How Helium's weights are stored [default: int4]
    #[arg(long, env = "MOSHI_BRIDGE_WEIGHTS")]
    pub weights: Option<Bits>,

    /// How Helium's key-value cache is stored [default: int8]
    #[arg(long, env = "MOSHI_BRIDGE_KV")]
    pub kv: Option<Bits>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    Int4,
    Int8,
    Bf16,
}

impl ModelOptions {
    /// The same options, with the demo model on the CPU where none were given.
    pub fn or_demo(self) -> Self {
        let device = self.device.or(Some(Devices::One(Target::Cpu)));
        Self { model: self.model.or_else(|| Some("demo".into())), device, ..self }
    }

    /// One model for each chosen device, each with `slots` slots or as many as its memory holds.
    pub fn load(&self, slots: usize) -> Result<Vec<Box<dyn Model>>> {
        let (source, targets) = (self.source()?, self.targets()?);
        let blueprint = Blueprint::load(&source, self.precision())?;
        // The last device gets the blueprint itself, so that it can free each matrix once it has its own copy.
        let blueprints = std::iter::repeat_n(blueprint, targets.len());
        let open = |(blueprint, target): (Blueprint, Target)| -> Result<Box<dyn Model>> {
            Ok(Box::new(blueprint.open(slots, |program, wanted| target.open(program, wanted))?))
        };
        blueprints.zip(targets).map(open).collect()
    }

    pub fn source(&self) -> Result<Source> {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL).parse()
    }

    /// At least one. Fails if a GPU is wanted and cannot be used.
    pub fn targets(&self) -> Result<Vec<Target>> {
        self.device.unwrap_or(Devices::EveryGpu).targets()
    }

    pub fn precision(&self) -> Precision {
        let weights = self.weights.map_or(Precision::DEFAULT.weights, |bits| match bits {
            Bits::Int4 => WeightFormat::Int4,
            Bits::Int8 => WeightFormat::Int8,
            Bits::Bf16 => WeightFormat::Bf16,
        });
        let cache = self.kv.map_or(Precision::DEFAULT.cache, |bits| match bits {
            Bits::Int4 => CacheFormat::Int4,
            Bits::Int8 => CacheFormat::Int8,
            Bits::Bf16 => CacheFormat::Bf16,
        });
        Precision { weights, cache }
    }
}
