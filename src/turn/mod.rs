//! Hears who is speaking.

pub mod endpoint;
pub mod energy;
mod listener;
mod loudness;
pub mod silero;
pub mod vad;

pub use listener::{Heard, Hearing, Listener};
