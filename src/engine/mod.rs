//! Batches the frames of all calls onto a device.

pub mod model;
