//! Hears who is speaking.

mod echo;
pub mod endpoint;
pub mod energy;
mod listener;
mod loudness;
pub mod overlap;
pub mod silero;
pub mod vad;

pub use listener::{Heard, Hearing, Listener};
