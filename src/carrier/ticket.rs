//! Proof that a stream follows one of our own webhook replies.
//!
//! A carrier's signature on a stream is the same for every call, so it can be replayed. A ticket is short-lived, bound
//! to one call and good once. Any node that has the carrier's secret can check it.

use std::collections::HashMap;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;

/// Covers the carrier's time to connect, and some skew between nodes' clocks.
const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTicket {
    #[error("the ticket is missing, forged or for another call")]
    Wrong,
    #[error("the ticket has expired")]
    Expired,
    #[error("the ticket has been used")]
    Used,
}

/// Times are since the Unix epoch.
pub struct Tickets {
    key: Hmac<Sha256>,
    /// Used tickets that have yet to expire, with their expiry in seconds.
    used: HashMap<String, u64>,
}

impl Tickets {
    pub fn new(carrier_secret: &str) -> Self {
        let keyed = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
        let derived = keyed(carrier_secret.as_bytes()).chain_update("moshi-bridge ticket").finalize();
        Self { key: keyed(&derived.into_bytes()), used: HashMap::new() }
    }

    pub fn issue(&self, now: Duration, call_id: &str, nonce: u64) -> String {
        self.sealed((now + LIFETIME).as_secs(), nonce, call_id)
    }

    pub fn redeem(&mut self, now: Duration, call_id: &str, ticket: &str) -> Result<(), BadTicket> {
        let mut numbers = ticket.split('.').map_while(|part| part.parse::<u64>().ok());
        let (expiry, nonce) = numbers.next().zip(numbers.next()).ok_or(BadTicket::Wrong)?;
        if !bool::from(self.sealed(expiry, nonce, call_id).as_bytes().ct_eq(ticket.as_bytes())) {
            return Err(BadTicket::Wrong);
        }
        if now.as_secs() >= expiry {
            return Err(BadTicket::Expired);
        }
        self.used.retain(|_, expiry| now.as_secs() < *expiry);
        self.used.insert(ticket.into(), expiry).map_or(Ok(()), |_| Err(BadTicket::Used))
    }

    fn sealed(&self, expiry: u64, nonce: u64, call_id: &str) -> String {
        let seal = self.key.clone().chain_update(format!("{expiry}.{nonce}.{call_id}")).finalize();
        format!("{expiry}.{nonce}.{}", URL_SAFE_NO_PAD.encode(seal.into_bytes()))
    }
}
