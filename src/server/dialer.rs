//! Phones a bridge as Twilio does: the signed webhook, the signed stream, then paced audio.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{SinkExt, StreamExt};
use reqwest::StatusCode;
use reqwest::header::CONTENT_TYPE;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_with_config};
use url::Url;

use super::{route_url, websocket_url};
use crate::call::Record;
use crate::carrier::Event;
use crate::carrier::phone::{Heard, Phone, Script};
use crate::carrier::twilio::peer::{ACCOUNT_SID, Peer, read_markup};
use crate::carrier::twilio::signature::{SIGNATURE_HEADER, Secrets};
use crate::carrier::twilio::{Stream, VOICE_PATH};

/// As long as Twilio waits for a webhook.
const PATIENCE: Duration = Duration::from_secs(15);

pub type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

#[derive(Clone)]
pub struct Dialer {
    http: reqwest::Client,
    url: Url,
    public_url: Url,
    secrets: Secrets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The caller hung up at the end of the script.
    Completed,
    /// The webhook's markup turned the caller away.
    Refused,
    /// The bridge ended the stream first.
    Dropped,
}

impl Dialer {
    /// Connects only to `url`, and signs for `public_url`, as if a proxy stood between the two.
    pub fn new(url: Url, public_url: Option<Url>, secrets: Secrets) -> Result<Self> {
        let http = reqwest::Client::builder().timeout(PATIENCE).no_proxy().redirect(reqwest::redirect::Policy::none());
        // Plain HTTP must work on a host that has no root certificates.
        let http = if url.scheme() == "http" { http.tls_certs_only([]) } else { http }.build()?;
        Ok(Self { http, public_url: public_url.unwrap_or_else(|| url.clone()), url, secrets })
    }

    pub async fn call(&self, script: Script) -> Result<(Outcome, Heard)> {
        self.place(script, false).await.map(|(outcome, heard, _)| (outcome, heard))
    }

    /// Calls, and can ask the bridge for its own record of the call.
    pub async fn place(&self, script: Script, wants_record: bool) -> Result<(Outcome, Heard, Option<Record>)> {
        let [call_sid, stream_sid] = ["CA", "MZ"].map(|kind| format!("{kind}{:032x}", rand::random::<u128>()));
        let markup = self.ring(&call_sid).await?;
        let Some((stream_url, ticket)) = read_markup(&markup).context("the webhook's reply is not TwiML")? else {
            return Ok((Outcome::Refused, Heard::default(), None));
        };
        let mut socket = self.open_stream(&stream_url).await?;
        let (mut peer, mut phone) =
            (Peer::new(Stream { stream_sid, call_sid, ticket, wants_record }), Phone::new(script));
        for message in peer.opening() {
            socket.send(Message::text(message)).await?;
        }
        let outcome = converse(&mut socket, &mut peer, &mut phone).await?;
        // The bridge frees its slot before it closes, so a redial after this finds room.
        let mut record = None;
        let closed = async {
            while let Some(Ok(message)) = socket.next().await {
                record = record.take().or_else(|| serde_json::from_slice(&message.into_data()).ok());
            }
        };
        timeout(PATIENCE, closed).await.ok();
        Ok((outcome, phone.into_heard(), record))
    }

    /// Posts the voice webhook, and returns its markup.
    pub async fn ring(&self, call_sid: &str) -> Result<String> {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("CallSid", call_sid), ("AccountSid", ACCOUNT_SID), ("CallStatus", "ringing")])
            .extend_pairs([("From", "+12025550142"), ("To", "+12025550199"), ("Direction", "inbound")])
            .finish();
        let signature = self.secrets.sign(&route_url(&self.public_url, VOICE_PATH), form.as_bytes());
        let request = self.http.post(route_url(&self.url, VOICE_PATH)).header(SIGNATURE_HEADER, signature);
        let response = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form).send().await;
        let response = response.with_context(|| format!("cannot reach {}; start `serve`, or give --url", self.url))?;
        if response.status() == StatusCode::FORBIDDEN {
            bail!(
                "the bridge refused our signature; give `call` the same TWILIO_AUTH_TOKEN and --public-url as `serve`"
            );
        }
        Ok(response.error_for_status()?.text().await?)
    }

    /// Opens the stream that the markup names.
    pub async fn open_stream(&self, stream_url: &str) -> Result<Socket> {
        let path = stream_url.strip_prefix(&route_url(&websocket_url(&self.public_url), ""));
        let path = path.filter(|path| path.starts_with('/'));
        let path = path.with_context(|| format!("the bridge streams at {stream_url:?}; give its --public-url"))?;
        let request = ClientRequestBuilder::new(route_url(&websocket_url(&self.url), path).parse()?)
            .with_header(SIGNATURE_HEADER, self.secrets.sign(stream_url, &[]));
        let config = WebSocketConfig::default().read_buffer_size(2048);
        let connected = timeout(PATIENCE, connect_async_with_config(request, Some(config), true)).await;
        Ok(connected.context("the stream did not open in time")?.context("the stream did not open")?.0)
    }
}

async fn converse(socket: &mut Socket, peer: &mut Peer, phone: &mut Phone) -> Result<Outcome> {
    let started = Instant::now();
    let mut timer = pin!(sleep_until(started + phone.deadline()));
    loop {
        tokio::select! {
            biased;
            read = socket.next() => match read {
                Some(Ok(Message::Text(text))) => phone.handle_command(started.elapsed(), peer.parse(&text)?),
                Some(Ok(Message::Close(_)) | Err(_)) | None => return Ok(Outcome::Dropped),
                Some(Ok(_)) => {}
            },
            () = &mut timer => {
                if let Some(outcome) = send_due(socket, peer, phone, started.elapsed()).await {
                    return Ok(outcome);
                }
            }
        }
        if started + phone.deadline() != timer.deadline() {
            timer.as_mut().reset(started + phone.deadline());
        }
    }
}

/// Sends the events that are due, and says if that ends the call.
async fn send_due(socket: &mut Socket, peer: &mut Peer, phone: &mut Phone, now: Duration) -> Option<Outcome> {
    let mut outcome = None;
    let write = async {
        while let Some(event) = phone.poll_event(now) {
            socket.feed(Message::text(peer.render(&event))).await?;
            outcome = (event == Event::Stop).then_some(Outcome::Completed);
        }
        socket.flush().await
    };
    let is_sent = matches!(timeout(PATIENCE, write).await, Ok(Ok(())));
    if is_sent { outcome } else { Some(Outcome::Dropped) }
}
