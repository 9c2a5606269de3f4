//! A real GPU, through the driver.

use anyhow::Result;

use super::device::Device;

/// How many GPUs there are; an error with the remedy if there is none.
pub fn count() -> Result<usize> {
    anyhow::bail!("the driver is not built yet")
}

pub fn open(_ordinal: usize) -> Result<Box<dyn Device>> {
    anyhow::bail!("the driver is not built yet")
}
