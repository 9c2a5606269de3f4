//! The flags that set the default agent.

use anyhow::{Context, Result};

use crate::engine::model::{CallSetup, Model};

#[derive(clap::Args, Clone)]
pub struct AgentOptions {
    /// The agent's role, for a checkpoint that takes one
    #[arg(long, env = "MOSHI_BRIDGE_PROMPT", value_name = "TEXT")]
    prompt: Option<String>,
    /// Seeds every call's sampling alike [default: a new seed for each call]
    #[arg(long, env = "MOSHI_BRIDGE_SEED")]
    pub seed: Option<u32>,
}

impl AgentOptions {
    pub fn setup(&self) -> CallSetup {
        CallSetup { prompt: self.prompt.clone().filter(|prompt| !prompt.is_empty()), ..CallSetup::default() }
    }

    /// Fails now, and not on every call, if the model will not take this agent.
    pub fn check(&self, model: &mut dyn Model) -> Result<()> {
        model.open(0, &self.setup()).context("cannot use --prompt")
    }
}
