//! The CPU back end.

use anyhow::Result;

use super::{Backend, Capacity, Program};

pub fn open(_program: Program, _wanted: Capacity) -> Result<Box<dyn Backend>> {
    anyhow::bail!("the CPU back end is not built yet")
}
