//! The TwiML that answers a voice webhook.

use std::str::FromStr;

use quick_xml::escape::escape;

pub const TICKET_PARAMETER: &str = "ticket";

/// Where a caller goes when the agent cannot serve them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fallback {
    Number(String),
    Sip(String),
}

impl FromStr for Fallback {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_e164 = |digits: &str| (3..=15).contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_digit());
        let is_address = |address: &str| !address.is_empty() && address.bytes().all(|b| b.is_ascii_graphic());
        if text.strip_prefix('+').is_some_and(is_e164) {
            Ok(Self::Number(text.into()))
        } else if text.strip_prefix("sip:").is_some_and(is_address) {
            Ok(Self::Sip(text.into()))
        } else {
            Err("expected a number such as +12025550123, or an address such as sip:desk@example.com")
        }
    }
}

/// Connects the call to our stream. The carrier goes on to the fallback if the stream ends with the caller still
/// there, so that the way to a person does not depend on this node being alive.
pub fn connect(stream_url: &str, ticket: &str, fallback: Option<&Fallback>) -> String {
    let (url, ticket, after) = (escape(stream_url), escape(ticket), fallback.map(dial).unwrap_or_default());
    let parameter = format!(r#"<Parameter name="{TICKET_PARAMETER}" value="{ticket}"/>"#);
    document(&format!(r#"<Connect><Stream url="{url}">{parameter}</Stream></Connect>{after}"#))
}

/// Sends the caller to the fallback, or gives a busy tone if there is none.
pub fn refuse(fallback: Option<&Fallback>) -> String {
    document(&fallback.map_or_else(|| r#"<Reject reason="busy"/>"#.into(), dial))
}

fn dial(fallback: &Fallback) -> String {
    match fallback {
        Fallback::Number(number) => format!("<Dial>{}</Dial>", escape(number)),
        Fallback::Sip(address) => format!("<Dial><Sip>{}</Sip></Dial>", escape(address)),
    }
}

fn document(verbs: &str) -> String {
    format!(r#"<?xml version="1.0" encoding="UTF-8"?><Response>{verbs}</Response>"#)
}
