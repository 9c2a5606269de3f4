//! A launch whose kernel is still source, and what a launcher needs to know to make one.

use bytemuck::Pod;

use super::device::{KernelId, KernelSource, Launch, Properties, Start};
use super::memory::{Batch, State};

pub const WARP: usize = 32;

/// One stage at one batch size.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub device: &'a Properties,
    pub batch: Batch,
    pub state: State,
}

impl Setting<'_> {
    pub fn rows(&self) -> usize {
        self.batch.size as usize
    }
}

#[derive(Clone)]
pub struct Call {
    pub source: KernelSource,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    pub start: Start,
    pub arguments: Vec<u8>,
}

impl Call {
    /// A launch that starts early, with no macros and no shared memory.
    pub fn new(kernel: &'static str, grid: [usize; 3], threads: usize, arguments: &impl Pod) -> Self {
        let source = KernelSource { name: kernel, defines: Vec::new() };
        let arguments = bytemuck::bytes_of(arguments).to_vec();
        Self { source, grid, threads, shared_bytes: 0, start: Start::Early, arguments }
    }

    pub fn define(mut self, name: &'static str, value: impl ToString) -> Self {
        self.source.defines.push((name, value.to_string()));
        self
    }

    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn launch(&self, kernel: KernelId) -> Launch {
        Launch {
            kernel,
            grid: self.grid.map(|blocks| blocks as u32),
            threads: self.threads as u32,
            shared_bytes: self.shared_bytes as u32,
            start: self.start,
            arguments: self.arguments.clone(),
        }
    }
}
