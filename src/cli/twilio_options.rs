//! What `serve` and `call` must agree on for Twilio's signatures to match.

use anyhow::{Context, Result, ensure};
use url::{Position, Url};

use crate::carrier::twilio::signature::Secrets;

#[derive(clap::Args)]
pub struct TwilioOptions {
    /// Where the carrier reaches the bridge, such as https://bridge.example.com [default: its own address]
    #[arg(long, env = "MOSHI_BRIDGE_PUBLIC_URL", value_name = "URL", value_parser = origin)]
    pub public_url: Option<Url>,
}

/// From the environment, since other users of a host can read a command line.
pub fn secrets() -> Result<Option<Secrets>> {
    let shared_key = secret("TWILIO_SHARED_KEY")?;
    Ok(secret("TWILIO_AUTH_TOKEN")?.map(|auth_token| Secrets { auth_token, shared_key }))
}

/// A variable's value, or the contents of the file that `NAME_FILE` names. An empty secret is no secret.
fn secret(name: &str) -> Result<Option<String>> {
    let value = match std::env::var(format!("{name}_FILE")) {
        Ok(path) => std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}; check {name}_FILE"))?,
        Err(_) => std::env::var(name).unwrap_or_default(),
    };
    Ok(Some(value.trim_start_matches('\u{feff}').trim().to_owned()).filter(|value| !value.is_empty()))
}

/// A URL to which routes can be appended.
pub fn origin(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("expected a URL that starts with https:// or http://")?;
    let is_bare =
        url[Position::AfterPath..].is_empty() && url[Position::BeforeUsername..Position::BeforeHost].is_empty();
    ensure!(is_bare, "leave out the user name, query and fragment");
    ensure!(!url.path().contains("/twilio/"), "leave out the route; the bridge adds /twilio/voice itself");
    Ok(url)
}
