//! Whole calls, simulated and over sockets.
