//! The CPU back end against the ops' definitions.
