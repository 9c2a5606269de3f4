//! What all routes share: the engines, the slots held for calls that are about to start, and the node's stage.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::broadcast;
use tokio::time::{Instant, sleep_until, timeout};

use super::Settings;
use super::metrics::{Metrics, Refusal};
use crate::call::Record;
use crate::engine::model::CallSetup;
use crate::engine::{Engine, Lease};

/// The phone rings while the prompt goes in. Twilio gives a webhook 15 s.
const PROMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// From the webhook's reply to the start of its stream.
const RESERVATION_TIME: Duration = Duration::from_secs(5);

/// A node only moves forward through these.
#[derive(Clone, Copy)]
pub enum Stage {
    Draining = 1,
    Stopping,
}

pub struct Bridge {
    pub settings: Settings,
    pub metrics: Metrics,
    pub records: broadcast::Sender<Arc<Record>>,
    engines: OnceLock<Vec<Engine>>,
    /// By the carrier's id for the call, with the time at which each lapses.
    reserved: Mutex<HashMap<String, (Instant, Lease)>>,
    stage: AtomicU8,
    streams: AtomicUsize,
}

/// Keeps the node from exiting while a stream is open.
pub struct OpenStream<'a>(&'a Bridge);

impl Drop for OpenStream<'_> {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Bridge {
    pub fn new(settings: Settings) -> Result<Self> {
        let (engines, reserved, stage, streams) = Default::default();
        let (metrics, records) = (Metrics::new()?, broadcast::Sender::new(4096));
        Ok(Self { settings, metrics, records, engines, reserved, stage, streams })
    }

    pub fn open(&self, engines: Vec<Engine>) -> Result<()> {
        engines.iter().try_for_each(|engine| self.metrics.watch(engine))?;
        self.engines.set(engines).map_err(|_| anyhow!("the server has its engines already"))
    }

    pub fn engines(&self) -> &[Engine] {
        self.engines.get().map_or(&[], Vec::as_slice)
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.fetch_max(stage as u8, Ordering::Relaxed);
        if self.has_reached(Stage::Stopping) {
            self.reserved().clear();
        }
    }

    pub fn has_reached(&self, stage: Stage) -> bool {
        self.stage.load(Ordering::Relaxed) >= stage as u8
    }

    /// Whether it can take calls, leaving aside whether it is full.
    pub fn readiness(&self) -> Result<(), Refusal> {
        if self.has_reached(Stage::Draining) {
            Err(Refusal::Draining)
        } else if self.engines().iter().any(Engine::is_working) {
            Ok(())
        } else {
            Err(Refusal::NotReady)
        }
    }

    pub fn open_stream(&self) -> OpenStream<'_> {
        self.streams.fetch_add(1, Ordering::Relaxed);
        OpenStream(self)
    }

    pub fn is_idle(&self) -> bool {
        self.streams.load(Ordering::Relaxed) == 0 && self.engines().iter().all(|engine| engine.slots_in_use() == 0)
    }

    /// Holds a slot, with its prompt in, for a call whose stream is about to start. A repeated webhook takes no more.
    pub async fn reserve(self: &Arc<Self>, call_id: &str) -> Result<(), Refusal> {
        let lease = self.claim(call_id).await?;
        let lapses = Instant::now() + RESERVATION_TIME;
        self.reserved().insert(call_id.into(), (lapses, lease));
        let bridge = Arc::downgrade(self);
        tokio::spawn(async move {
            sleep_until(lapses).await;
            if let Some(bridge) = bridge.upgrade() {
                let lapsed = bridge.reserved().extract_if(|_, (at, _)| *at <= lapses).count();
                bridge.metrics.reservations_lapsed.inc_by(lapsed as u64);
            }
        });
        Ok(())
    }

    /// The slot that was held for a call, or else any free one: its webhook may have gone to another node.
    pub async fn claim(&self, call_id: &str) -> Result<Lease, Refusal> {
        let reserved = self.reserved().remove(call_id);
        let lease = reserved.map_or_else(|| self.admit(), |(_, lease)| Ok(lease))?;
        match timeout(PROMPT_TIMEOUT, lease.ready()).await {
            Ok(Ok(())) => Ok(lease),
            _ => Err(Refusal::NotReady),
        }
    }

    fn admit(&self) -> Result<Lease, Refusal> {
        self.readiness()?;
        let setup = CallSetup { seed: self.settings.seed.unwrap_or_else(rand::random), ..self.settings.setup.clone() };
        let mut engines: Vec<_> = self.engines().iter().filter(|engine| engine.is_working()).collect();
        engines.sort_by_cached_key(|engine| 1000 * engine.slots_in_use() / engine.slots().max(1));
        engines.into_iter().find_map(|engine| engine.try_admit(&setup)).ok_or(Refusal::Full)
    }

    fn reserved(&self) -> MutexGuard<'_, HashMap<String, (Instant, Lease)>> {
        self.reserved.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
