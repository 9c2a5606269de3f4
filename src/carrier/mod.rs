//! Turns each carrier's wire protocol into one vocabulary of events.
