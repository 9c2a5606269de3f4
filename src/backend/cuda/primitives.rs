//! Runs each primitive of `ptx.cuh` alone, so that a GPU and the emulator can be compared.
//!
//! The emulator and the kernels could share a misreading of the PTX manual; a GPU's own answers cannot. The operands
//! are such that the manual fixes every bit of every result.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::device::{Device, KernelSource, Launch, Start};

const WARP: usize = 32;
const WARPS: usize = 8;

/// One lane's part of an mma's operands.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Fragments {
    pub a: [u32; 4],
    pub b: [u32; 2],
    pub c: [u32; 4],
    padding: [u32; 2],
}

/// What one thread of `primitives.cu` reads.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Operands {
    pub bf16: Fragments,
    pub f16: Fragments,
    pub bytes: Fragments,
    pub to_pack: [f32; 2],
    pub to_round: f32,
    pub f16_bits: u32,
    pub pairs: [u32; 3],
    pub lane_mask: u32,
}

/// What it writes, as bits.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Results {
    pub mma_bf16: [u32; 4],
    pub mma_f16: [u32; 4],
    pub mma_u8_s8: [u32; 4],
    pub pack_bf16: u32,
    pub pack_f16: u32,
    pub f16_to_float: u32,
    pub float_to_int: u32,
    pub fma_bf16: u32,
    pub scale_and_offset_bf16: u32,
    pub mask_and_set: u32,
    pub shuffle_xor: u32,
}

pub fn source() -> KernelSource {
    KernelSource { name: "primitives", defines: Vec::new() }
}

/// Holds a device to what an H100 answered. If they differ, its own answers are kept in a file, which is also how the
/// fixture is recorded again.
pub fn check(device: &mut dyn Device) -> Result<()> {
    let recording = record(device)?;
    compare(&recording, include_bytes!("../../../fixtures/gpu-primitives.bin")).or_else(|difference| {
        let (mut file, path) = tempfile::NamedTempFile::with_suffix("-gpu-primitives.bin")?.keep()?;
        file.write_all(&recording)?;
        bail!("{difference}; this device's answers are in {}", path.display())
    })
}

/// The `Results` of `operands()` on a device.
pub fn record(device: &mut dyn Device) -> Result<Vec<u8>> {
    let operands = operands();
    let mut recording = vec![0; operands.len() * size_of::<Results>()];
    let pointers = [device.allocate(size_of_val(&operands[..]))?, device.allocate(recording.len())?];
    device.upload(pointers[0], bytemuck::cast_slice(&operands))?;
    let launch = Launch {
        kernel: device.load(&[source()])?[0],
        grid: [WARPS as u32, 1, 1],
        threads: WARP as u32,
        shared_bytes: 0,
        start: Start::InOrder,
        arguments: bytemuck::cast_slice(&pointers).to_vec(),
    };
    let graph = device.record(&[launch], pointers[1], recording.len())?;
    device.replay(graph, &mut recording)?;
    Ok(recording)
}

/// Fails with the first thread whose results differ between two recordings.
pub fn compare(recording: &[u8], expected: &[u8]) -> Result<()> {
    ensure!(recording.len() == expected.len(), "the recordings are of different primitives; record them again");
    let [got, expected] = [recording, expected].map(bytemuck::pod_collect_to_vec::<u8, Results>);
    match got.iter().zip(&expected).enumerate().find(|(_, (got, expected))| got != expected) {
        Some((thread, (got, expected))) => bail!("thread {thread} gives {got:x?}, not {expected:x?}"),
        None => Ok(()),
    }
}

/// Floats at the edges of bf16, f16 and i32: ties, overflow and subnormals.
const EDGES: [f32; 16] =
    [0.0, -0.0, 0.5, 1.5, -2.5, 257.0, 259.0, 2049.0, 2051.0, 65519.0, 65520.0, -3e9, 3.4e38, 3e-8, -6e-5, 1e-39];

/// bf16 pairs whose product, 259, is a tie that only the tiny addend breaks; then a subnormal and an overflow.
const HARD_FMAS: [[u32; 3]; 2] = [[0x40e0_40e0, 0x4214_4214, 0x0d80_8d80], [0x7f00_0123, 0x4100_3c55, 0x0000_0001]];

/// The same on every run and machine, since a recording is kept.
pub fn operands() -> Vec<Operands> {
    let mut draw = Draw(1);
    let mut operands: Vec<_> = (0..WARPS * WARP).map(|thread| draw.operands(thread / WARP)).collect();
    for (operands, edge) in operands.iter_mut().zip(EDGES) {
        operands.to_pack = [edge, -edge];
        operands.to_round = edge;
        operands.f16_bits = f16::from_f32(edge).to_bits().into();
    }
    for (operands, pairs) in operands.iter_mut().zip(HARD_FMAS) {
        operands.pairs = pairs;
    }
    operands
}

/// A linear congruential generator with Knuth's constants. A library's numbers could change with its version.
struct Draw(u64);

impl Draw {
    fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    /// Any sign and mantissa, between 2^-16 and 2^16.
    fn float(&mut self) -> f32 {
        f32::from_bits(self.word() & 0x807f_ffff | (127 - 16 + self.word() % 32) << 23)
    }

    /// An odd number of eighths below 16. Sums of their products are exact, however a tensor core rounds.
    fn eighths(&mut self) -> f32 {
        f32::from(self.word() as i8 | 1) / 8.0
    }

    fn float_fragments(&mut self, narrow: fn(f32) -> u16) -> Fragments {
        let mut pair = |_| u32::from(narrow(self.eighths())) | u32::from(narrow(self.eighths())) << 16;
        let (a, b) = ([(); 4].map(&mut pair), [(); 2].map(&mut pair));
        Fragments { a, b, c: [(); 4].map(|_| self.eighths().to_bits()), padding: [0; 2] }
    }

    fn operands(&mut self, warp: usize) -> Operands {
        Operands {
            bf16: self.float_fragments(|value| bf16::from_f32(value).to_bits()),
            f16: self.float_fragments(|value| f16::from_f32(value).to_bits()),
            bytes: Fragments {
                a: [(); 4].map(|_| self.word()),
                b: [(); 2].map(|_| self.word()),
                c: [(); 4].map(|_| (self.word() as i32 >> 8) as u32),
                padding: [0; 2],
            },
            to_pack: [self.float(), self.float()],
            to_round: self.float(),
            f16_bits: f16::from_f32(self.float()).to_bits().into(),
            pairs: [(); 3].map(|_| self.float().to_bits() >> 16 | self.float().to_bits() & 0xffff_0000),
            lane_mask: [1, 2, 4, 8, 16, 3, 21, 31][warp],
        }
    }
}
