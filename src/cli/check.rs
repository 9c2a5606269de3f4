//! `check`: does this build compute what it should?

mod trace;

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::model_options::ModelOptions;
use crate::backend::target::Target;
use crate::model::{Blueprint, Runner};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,

    /// Compares the model with a trace from scripts/trace/make_trace.py: at bf16 and at the default precision, or only
    /// at the one that --weights and --kv give
    #[arg(long, env = "MOSHI_BRIDGE_TRACE", value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    trace::run(&arguments.model, &arguments.trace.context("give --trace")?)
}

/// A check needs one slot.
fn open(blueprint: Blueprint, target: Target) -> Result<Runner> {
    blueprint.open(1, |program, wanted| target.open(program, wanted))
}
