//! The service: every socket and timer between the carriers and the engines.

mod admin;
mod bridge;
pub mod dialer;
mod driver;
mod idle;
mod metrics;
mod twilio;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use url::Url;

use crate::call::{Count, Record, TurnSettings};
use crate::carrier::markup::Fallback;
use crate::carrier::twilio::signature::Secrets;
use crate::engine::Engine;
use crate::engine::model::CallSetup;
use crate::turn::endpoint::Pool;
use bridge::{Bridge, Stage};
use idle::IdleListener;

/// Ample for every call to send its Close frame and hear the answer.
const CLOSING_TIME: Duration = Duration::from_secs(3);
/// Longer than a load balancer keeps an idle connection, usually 60 s, so that it never reuses one as we close it.
pub const IDLE_LIMIT: Duration = Duration::from_secs(75);

pub struct Settings {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    /// A connection that sends nothing for this long is closed.
    pub idle_limit: Duration,
    /// Where carriers reach `listen`. Without one, only a caller on this host can.
    pub public_url: Option<Url>,
    /// Without them, Twilio's routes refuse everything.
    pub twilio: Option<Secrets>,
    pub fallback: Option<Fallback>,
    /// Its seed is not used.
    pub setup: CallSetup,
    /// Every call's seed. Without one each call gets its own.
    pub seed: Option<u32>,
    pub turns: TurnSettings,
    /// Judges the callers' pauses for the hold.
    pub endpoints: Option<Pool>,
    /// Is told each time from a complete frame to its reply being sent, where a histogram is too coarse.
    pub on_reply: Option<Box<dyn Fn(Duration) + Send + Sync>>,
}

impl Settings {
    /// For a bridge that only this host calls, on any free ports.
    pub fn loopback(twilio: Secrets) -> Self {
        let address = SocketAddr::from(([127, 0, 0, 1], 0));
        Self {
            listen: address,
            admin_listen: address,
            idle_limit: IDLE_LIMIT,
            public_url: None,
            twilio: Some(twilio),
            fallback: None,
            setup: CallSetup::default(),
            seed: None,
            turns: TurnSettings::DEFAULT,
            endpoints: None,
            on_reply: None,
        }
    }
}

/// Listens until it is dropped.
pub struct Server {
    bridge: Arc<Bridge>,
    address: SocketAddr,
    admin_address: SocketAddr,
    _listeners: JoinSet<std::io::Result<()>>,
}

impl Server {
    /// Starts to listen. It is alive but not ready, and turns callers away, until it is given engines.
    pub async fn bind(settings: Settings) -> Result<Self> {
        let (public, admin) =
            (listen(settings.listen, "--listen").await?, listen(settings.admin_listen, "--admin-listen").await?);
        let (address, admin_address) = (public.local_addr()?, admin.local_addr()?);
        let origin = settings.public_url.clone().unwrap_or_else(|| local_url(address));
        let limit = settings.idle_limit;
        let serve = |listener, routes| axum::serve(IdleListener { listener, limit }, routes).into_future();
        let bridge = Arc::new(Bridge::new(settings)?);
        let mut listeners = JoinSet::new();
        listeners.spawn(serve(public, twilio::routes(bridge.clone(), origin)));
        listeners.spawn(serve(admin, admin::routes(bridge.clone())));
        Ok(Self { bridge, address, admin_address, _listeners: listeners })
    }

    /// Starts to take calls.
    pub fn open(&self, engines: Vec<Engine>) -> Result<()> {
        crate::turn::silero::Silero::warm_up();
        self.bridge.open(engines)
    }

    /// Where a caller on this host reaches it.
    pub fn url(&self) -> Url {
        local_url(self.address)
    }

    pub fn admin_url(&self) -> Url {
        local_url(self.admin_address)
    }

    pub fn engines(&self) -> &[Engine] {
        self.bridge.engines()
    }

    /// The sum of a count over all calls so far.
    pub fn total(&self, count: Count) -> u64 {
        self.bridge.metrics.total(count)
    }

    /// The records of the calls that end from now on.
    pub fn records(&self) -> broadcast::Receiver<Arc<Record>> {
        self.bridge.records.subscribe()
    }

    /// Turns new callers away, and waits for the present calls to end by themselves.
    pub async fn drain(&self) {
        self.bridge.enter(Stage::Draining);
        while !self.bridge.is_idle() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Ends the present calls, closing their streams so that the carrier goes on to the fallback.
    pub async fn shut_down(self) {
        self.bridge.enter(Stage::Stopping);
        tokio::time::timeout(CLOSING_TIME, self.drain()).await.ok();
    }
}

impl Drop for Server {
    /// Tasks may hold the engines a little longer, and a GPU's driver must not be in use while the process exits.
    fn drop(&mut self) {
        self.engines().iter().for_each(Engine::stop);
    }
}

/// The origin of the streams that go with an HTTP origin.
pub fn websocket_url(http: &Url) -> Url {
    let mut url = http.clone();
    url.set_scheme(if http.scheme() == "https" { "wss" } else { "ws" }).expect("all four schemes are special");
    url
}

/// A route under an origin that may have a path of its own.
pub fn route_url(origin: &Url, path: &str) -> String {
    format!("{}{path}", origin.as_str().trim_end_matches('/'))
}

fn local_url(mut address: SocketAddr) -> Url {
    if address.ip().is_unspecified() {
        address.set_ip([127, 0, 0, 1].into());
    }
    format!("http://{}", SocketAddr::new(address.ip(), address.port())).parse().expect("an address is a valid host")
}

async fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; choose another with {flag}"))
}
