//! The commands, a file each.

mod bench;
pub mod check;
pub mod model_options;
mod spread;

use std::io::IsTerminal;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compares a model with a reference trace, or reports what its precision costs
    Check(check::Arguments),
    /// Measures step time and capacity
    Bench(bench::Arguments),
}

pub fn run() -> Result<()> {
    let cli = Cli::parse();
    let filter = EnvFilter::try_from_env("MOSHI_BRIDGE_LOG").unwrap_or_else(|_| "warn,moshi_bridge=info".into());
    let colour = std::io::stderr().is_terminal();
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_ansi(colour).init();
    match cli.command {
        Command::Check(arguments) => check::run(arguments),
        Command::Bench(arguments) => bench::run(arguments),
    }
}
