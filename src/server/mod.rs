//! Every socket and timer.
