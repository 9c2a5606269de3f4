//! The CUDA back end: lowers a program to kernel launches, and replays one graph a step.

pub mod device;
pub mod driver;
pub mod nvrtc;
pub mod primitives;
pub mod sources;

use anyhow::Result;

use super::{Backend, Capacity, Program};
use device::Device;

pub fn open(_device: Box<dyn Device>, _program: Program, _wanted: Capacity) -> Result<Box<dyn Backend>> {
    anyhow::bail!("the CUDA back end is not built yet")
}
