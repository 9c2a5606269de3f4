//! `serve`: the service.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::signal::unix::{SignalKind, signal};

use super::agent_options::AgentOptions;
use super::model_options::ModelOptions;
use super::turn_options::TurnOptions;
use super::twilio_options::{self, TwilioOptions};
use crate::carrier::markup::Fallback;
use crate::engine::Engine;
use crate::engine::admission::{MOST_SLOTS, StepCost, host_calls};
use crate::server::{IDLE_LIMIT, Server, Settings};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    agent: AgentOptions,
    #[command(flatten)]
    turns: TurnOptions,
    #[command(flatten)]
    twilio: TwilioOptions,
    /// For the carrier's webhooks and streams
    #[arg(long, env = "MOSHI_BRIDGE_LISTEN", value_name = "ADDRESS", default_value = "0.0.0.0:8080")]
    listen: SocketAddr,
    /// For /healthz, /readyz and /metrics
    #[arg(long, env = "MOSHI_BRIDGE_ADMIN_LISTEN", value_name = "ADDRESS", default_value = "127.0.0.1:8081")]
    admin_listen: SocketAddr,
    /// The number or sip: address that callers reach when the agent cannot serve them [default: a busy tone]
    #[arg(long, env = "MOSHI_BRIDGE_FALLBACK", value_name = "NUMBER")]
    fallback: Option<Fallback>,
    /// The most calls at once, over all devices [default: what they can hold in real time]
    #[arg(long, env = "MOSHI_BRIDGE_MAX_CALLS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_calls: Option<u16>,
    /// How long calls may go on after SIGTERM
    #[arg(long, env = "MOSHI_BRIDGE_DRAIN_TIMEOUT", value_name = "SECONDS", default_value_t = 1800)]
    drain_timeout: u32,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let drain_timeout = Duration::from_secs(arguments.drain_timeout.into());

    arguments.model.targets()?;
    let server = Server::bind(arguments.settings()?).await?;
    tracing::info!(public = %server.url(), admin = %server.admin_url(), "listening; loading the model");
    tokio::select! {
        engines = tokio::task::spawn_blocking(move || arguments.start_engines()) => server.open(engines??)?,
        () = signalled() => return Ok(()),
    }
    tracing::info!(max_calls = server.engines().iter().map(Engine::slots).sum::<usize>(), "ready");

    signalled().await;
    tracing::info!("draining: calls may go on for {drain_timeout:?}; a second signal ends them now");
    tokio::select! { _ = tokio::time::timeout(drain_timeout, server.drain()) => {}, () = signalled() => {} }
    server.shut_down().await;
    Ok(())
}

impl Arguments {
    fn settings(&self) -> Result<Settings> {
        let (twilio, public_url) = (twilio_options::secrets()?, self.twilio.public_url.clone());
        if twilio.is_none() {
            tracing::warn!("TWILIO_AUTH_TOKEN is not set, so every call is refused");
        } else if public_url.as_ref().is_none_or(|url| url.scheme() != "https") {
            tracing::warn!("Twilio needs an https --public-url; without one only `moshi-bridge call` gets through");
        }
        Ok(Settings {
            listen: self.listen,
            admin_listen: self.admin_listen,
            idle_limit: IDLE_LIMIT,
            public_url,
            twilio,
            fallback: self.fallback.clone(),
            setup: self.agent.setup(),
            seed: self.agent.seed,
            turns: self.turns.settings(),
            endpoints: tokio::task::block_in_place(|| self.turns.start_pool())?,
            on_reply: None,
        })
    }

    fn start_engines(&self) -> Result<Vec<Engine>> {
        let targets = self.model.targets()?;
        let devices = targets.len();
        let most = self.max_calls.map_or_else(|| host_calls().min(devices * MOST_SLOTS), usize::from);
        let mut engines = Vec::new();
        for (device, mut model) in self.model.load(most.div_ceil(devices))?.into_iter().enumerate() {
            self.agent.check(model.as_mut())?;
            let cost = StepCost::measure(model.as_mut())?;
            let (share, slots) = ((most + devices - 1 - device) / devices, model.slots());
            let (real_time, one_call) = (cost.default_calls(slots, targets[device]), cost.of(1));
            tracing::info!(device, slots, real_time, "{}: a step for one call takes {one_call:.1?}", model.describe());
            let calls = if self.max_calls.is_some() { share } else { share.min(real_time) };
            ensure!(
                self.max_calls.is_some() || real_time > 0,
                "a step takes {one_call:.0?}, too slow for a frame every 80 ms; use a GPU, or insist with --max-calls 1"
            );
            if calls > real_time {
                tracing::warn!(device, "--max-calls is more than the {real_time} that this device holds in real time");
            }
            engines.push(Engine::start(model, cost, calls, device)?);
        }
        Ok(engines)
    }
}
