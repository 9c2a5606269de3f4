//! The flags that choose a model and where it runs.

use anyhow::Result;

use crate::engine::model::Model;

#[derive(clap::Args, Clone)]
pub struct ModelOptions {
    /// A Hugging Face id, a folder, `demo`, `echo` or `seeded-7b`
    #[arg(long, env = "MOSHI_BRIDGE_MODEL")]
    pub model: Option<String>,
}

impl ModelOptions {
    /// The same options, with the demo model on the CPU where none were given.
    pub fn or_demo(self) -> Self {
        self
    }

    /// One model for each chosen device, each with `slots` slots or as many as its memory holds.
    pub fn load(&self, _slots: usize) -> Result<Vec<Box<dyn Model>>> {
        anyhow::bail!("model loading is not built yet")
    }
}
