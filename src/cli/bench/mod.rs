//! `bench`: how long a step takes, and how many calls fit.

mod steps;

use anyhow::Result;

use super::model_options::ModelOptions;
use crate::engine::model::Model;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,
    /// How many calls; a comma list measures each in turn on one load of the model
    #[arg(long, env = "MOSHI_BRIDGE_CALLS", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    calls: Vec<u16>,
    /// How long to measure each number of calls [default: 2]
    #[arg(long, env = "MOSHI_BRIDGE_SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: Option<u64>,
    /// Adds each kernel's time and bandwidth to the step times
    #[arg(long, env = "MOSHI_BRIDGE_KERNELS")]
    kernels: bool,
    /// Prints one JSON object a line, one for each number of calls
    #[arg(long, env = "MOSHI_BRIDGE_JSON")]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    steps::run(&arguments)
}

impl Arguments {
    fn calls(&self) -> Vec<usize> {
        self.calls.iter().copied().map(usize::from).collect()
    }

    /// The model on the first chosen device, with room for every number of calls given, or else for `usual` at most.
    fn load(&self, usual: usize) -> Result<Box<dyn Model>> {
        let mut options = self.model.clone();
        options.model.get_or_insert_with(|| "seeded-7b".into());
        let most = self.calls().into_iter().max();
        let model = options.load(most.unwrap_or(usual))?.swap_remove(0);
        let slots = model.slots();
        anyhow::ensure!(
            most.is_none_or(|most| most <= slots),
            "this device's memory holds {slots} calls; lower --calls, or use --kv int4"
        );
        if !self.json {
            println!("{}; {slots} slots", model.describe());
        }
        Ok(model)
    }
}
