//! `check`: does this build compute what it should?

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_arguments: Arguments) -> anyhow::Result<()> {
    anyhow::bail!("`check` is not built yet")
}
