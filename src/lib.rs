//! Answers phone calls with Moshi, Kyutai's full-duplex speech model. `docs/architecture.md` is the map.

pub mod backend;
pub mod engine;
