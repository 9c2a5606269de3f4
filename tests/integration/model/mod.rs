//! Loading checkpoints, and matching Kyutai's traces.
