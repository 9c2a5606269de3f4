//! Runs a [`Program`] on a device. Back ends know ops, not Moshi.

pub mod cache;
pub mod cpu;
pub mod cuda;
pub mod program;
pub mod row;
pub mod target;
pub mod weights;

use anyhow::Result;

pub use program::{Program, Span};
pub use row::{Row, Sampler};

/// A program loaded on a device, with the state of each slot.
pub trait Backend: Send {
    /// The device, in words.
    fn device_name(&self) -> String;

    /// What was asked for, or fewer slots if memory holds no more, or fewer rows if the kernels take no more.
    fn capacity(&self) -> Capacity;

    /// Runs every stage over `rows` and fills in their cells. `exchange` holds the program's exchange buffer for each
    /// row, going in and coming out. Allocates nothing.
    fn run(&mut self, rows: &mut [Row], exchange: &mut [f32]) -> Result<()>;

    /// What the last run left in a row's span.
    fn read(&mut self, span: Span, row: usize) -> Result<Vec<f32>>;

    /// Fills the first `slots` slots with finite noise, so that a step at any position can be timed on realistic data.
    fn scramble_slots(&mut self, slots: usize) -> Result<()>;

    /// Runs `rows` several times, and says where the time goes.
    fn profile(&mut self, rows: &[Row]) -> Result<Profile>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub slots: usize,
    pub rows: usize,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Profile {
    /// Bytes read plus bytes written each second, in a large copy on this device.
    pub copy_bandwidth: f64,
    /// Together they are one run.
    pub kernels: Vec<KernelTime>,
    /// Each stage as a whole, in each way that the device can run it.
    pub stages: Vec<KernelTime>,
}

/// The ops of one name in one stage, added up over a run.
#[derive(Clone, Debug, serde::Serialize)]
pub struct KernelTime {
    pub stage: &'static str,
    pub name: &'static str,
    pub launches: usize,
    pub seconds: f64,
    /// The weights and cache that they must read.
    pub bytes: usize,
}
