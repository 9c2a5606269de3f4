//! Hears who is speaking.

pub mod silero;
pub mod vad;
