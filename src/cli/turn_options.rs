//! The flags that set how calls take turns.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ArgAction;
use clap::builder::BoolishValueParser;

use crate::call::{Guard, TurnSettings};
use crate::turn::endpoint::{Pool, SmartTurn};

const USUAL: TurnSettings = TurnSettings::DEFAULT;

#[derive(clap::Args, Clone)]
pub struct TurnOptions {
    /// What stops the agent when the caller talks over it
    #[arg(long, env = "MOSHI_BRIDGE_BARGE_IN", value_name = "RULE", default_value = "weighed")]
    barge_in: Guard,
    /// What talking over a takeover costs, if a needless stop costs 1. The higher, the sooner the agent stops
    #[arg(long, env = "MOSHI_BRIDGE_COST_RATIO", value_name = "RATIO", value_parser = ratio)]
    #[arg(default_value_t = USUAL.cost_ratio)]
    cost_ratio: f32,
    /// At a barge-in, forces the model silent and rewinds it. With `false` the agent is only muted
    #[arg(long, env = "MOSHI_BRIDGE_FORCE_SILENCE", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, default_value_t = USUAL.forces_silence)]
    force_silence: bool,
    /// Removes the agent's echo from the caller's audio
    #[arg(long, env = "MOSHI_BRIDGE_REMOVE_ECHO", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, default_value_t = USUAL.removes_echo)]
    remove_echo: bool,
    /// Holds the agent back in the caller's pauses, until Smart Turn finds the turn complete
    #[arg(long, env = "MOSHI_BRIDGE_HOLD", value_parser = BoolishValueParser::new())]
    hold: bool,
    /// Smart Turn's ONNX file, for --hold [default: downloaded from pipecat-ai/smart-turn-v3]
    #[arg(long, env = "MOSHI_BRIDGE_SMART_TURN", value_name = "FILE")]
    smart_turn: Option<PathBuf>,
    /// The threads that run Smart Turn for all calls [default: a quarter of the cores]
    #[arg(long, env = "MOSHI_BRIDGE_HOLD_THREADS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..))]
    hold_threads: Option<u8>,
}

impl TurnOptions {
    pub fn settings(&self) -> TurnSettings {
        TurnSettings {
            guard: self.barge_in,
            cost_ratio: self.cost_ratio,
            forces_silence: self.force_silence,
            removes_echo: self.remove_echo,
            holds: self.hold,
        }
    }

    /// Only the hold needs it.
    pub fn smart_turn(&self) -> Result<Option<SmartTurn>> {
        self.hold.then(|| SmartTurn::load(self.smart_turn.as_deref())).transpose()
    }

    pub fn start_pool(&self) -> Result<Option<Pool>> {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = NonZeroUsize::new(self.hold_threads.map_or(cores / 4, usize::from)).unwrap_or(NonZeroUsize::MIN);
        self.smart_turn()?.map(|model| Pool::start(threads, move |audio| model.completeness(audio))).transpose()
    }
}

fn ratio(text: &str) -> Result<f32> {
    text.parse().ok().filter(|ratio| (0.01..=100.0).contains(ratio)).context("expected 0.01 to 100, such as 5")
}
