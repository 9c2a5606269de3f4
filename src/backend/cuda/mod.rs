//! The CUDA back end: lowers a program to kernel launches, and replays one graph a step.

pub mod device;
pub mod sources;
