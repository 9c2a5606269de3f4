//! The emulator runs correct kernels, and each kind of mistake in them shows.

use anyhow::Result;
use moshi_bridge::backend::cuda::device::{Address, Device, KernelSource, Launch, Start};

use super::{Edit, Options, open};

const BLOCKS: usize = 3;
const THREADS: usize = 128;
const BYTES: usize = BLOCKS * THREADS * 16;

fn edited(file: &'static str, from: &'static str, to: &'static str) -> Options {
    Options { edit: Some(Edit { file, from, to }), ..Options::default() }
}

fn launch_of(device: &mut dyn Device, name: &'static str, pointers: [Address; 2]) -> Result<Launch> {
    Ok(Launch {
        kernel: device.load(&[KernelSource { name, defines: Vec::new() }])?[0],
        grid: [BLOCKS as u32, 1, 1],
        threads: THREADS as u32,
        shared_bytes: THREADS as u32 * 16,
        start: Start::InOrder,
        arguments: bytemuck::cast_slice(&pointers).to_vec(),
    })
}

fn counting() -> Vec<[f32; 4]> {
    (0..BLOCKS * THREADS).map(|i| [0.0, 0.25, 0.5, 0.75].map(|part| i as f32 + part)).collect()
}

fn reversed() -> Vec<[f32; 4]> {
    counting().chunks(THREADS).flat_map(|block| block.iter().rev().copied()).collect()
}

/// Runs `reverse.cu` on `counting()`, with a launch that `change` has altered.
fn reverse_with(options: Options, change: impl FnOnce(&mut Launch)) -> Result<Vec<[f32; 4]>> {
    let mut device = open(options);
    let (input, output) = (device.allocate(BYTES)?, device.allocate(BYTES)?);
    device.upload(input, bytemuck::cast_slice(&counting()))?;
    let mut launch = launch_of(&mut *device, "reverse", [input, output])?;
    change(&mut launch);
    let graph = device.record(&[launch], 0, 0)?;
    device.replay(graph, &mut [])?;
    let mut values = vec![[0.0; 4]; BLOCKS * THREADS];
    device.download(output, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

fn reverse_edited(from: &'static str, to: &'static str) -> Result<Vec<[f32; 4]>> {
    reverse_with(edited("reverse.cu", from, to), |_| {})
}

/// Reverses the exchange into a scratch buffer, and starts early to reverse it back.
fn reverse_twice(options: Options) -> Result<Vec<[f32; 4]>> {
    let mut device = open(options);
    let (exchange, scratch) = (device.allocate(BYTES)?, device.allocate(BYTES)?);
    let there = launch_of(&mut *device, "reverse", [exchange, scratch])?;
    let back = Launch { start: Start::Early, ..launch_of(&mut *device, "reverse", [scratch, exchange])? };
    let graph = device.record(&[there, back], exchange, BYTES)?;
    let mut values = counting();
    device.replay(graph, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

/// What each block of `relay.cu` read.
fn relay(options: Options, start: Start, blocks: u32) -> Result<Vec<u32>> {
    let mut device = open(options);
    let mut words = vec![0; 1 + 2 * blocks as usize];
    let exchange = device.allocate(words.len() * 4)?;
    let launch = launch_of(&mut *device, "relay", [exchange, exchange + 4])?;
    let launch = Launch { grid: [blocks, 1, 1], threads: 64, start, ..launch };
    let graph = device.record(&[launch], exchange, words.len() * 4)?;
    device.replay(graph, bytemuck::cast_slice_mut(&mut words))?;
    Ok(words.split_off(1 + blocks as usize))
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("it ran, where {expected:?} was expected") };
    assert!(format!("{error:#}").contains(expected), "expected {expected:?}, not: {error:#}");
}

#[test]
fn a_correct_kernel_is_right_in_every_order() {
    for seed in 0..8 {
        assert_eq!(reverse_with(Options { seed, ..Options::default() }, |_| {}).unwrap(), reversed(), "seed {seed}");
    }
}

#[test]
fn fresh_memory_is_nan_even_beyond_4_gib() {
    let mut device = open(Options::default());
    let start = device.allocate(5 << 30).unwrap();
    for offset in [0, 4 << 30, (5 << 30) - 4] {
        let mut word = [0; 4];
        device.download(start + offset, &mut word).unwrap();
        assert!(f32::from_le_bytes(word).is_nan());
        device.upload(start + offset, &[0; 4]).unwrap();
    }
    assert_fails(device.upload(start + (5 << 30) - 3, &[0; 4]), "out of bounds");
    assert_fails(device.allocate(12 << 30), "out of memory");
}

#[test]
fn a_deleted_barrier_spoils_the_result_in_an_order_that_the_seed_decides() {
    let spoiled = |seed| {
        let values = reverse_with(Options { seed, ..edited("reverse.cu", "__syncthreads();", "") }, |_| {}).unwrap();
        values.iter().map(|value| value[0].is_nan()).collect::<Vec<_>>()
    };
    assert!((0..8).all(|seed| spoiled(seed).contains(&true)));
    assert_eq!(spoiled(1), spoiled(1));
    assert!((1..8).any(|seed| spoiled(seed) != spoiled(0)));
}

#[test]
fn a_copy_lands_only_at_a_wait_that_covers_it() {
    for (from, to) in [("copy_async_wait<0>();", ""), ("wait<0>", "wait<1>"), ("copy_async_commit();", "")] {
        assert!(reverse_edited(from, to).unwrap().as_flattened().iter().all(|value| value.is_nan()), "{from}");
    }
    assert_eq!(reverse_edited("copy_async_wait<0>", "copy_async_commit(); copy_async_wait<1>").unwrap(), reversed());
}

#[test]
fn an_access_out_of_bounds_fails() {
    let past_the_end = "out of bounds: write of 16 bytes at 6144 in allocation 1 of 6144 bytes, in thread 127";
    assert_fails(reverse_edited("output[index]", "output[index + 1]"), past_the_end);
    assert_fails(reverse_edited("input[index]", "input[(int)index - 1]"), "read of 16 bytes at -16 in allocation 0");
    assert_fails(reverse_edited("staged[thread ^", "staged[1 + thread ^"), "in shared memory of 2048 bytes");
    assert_fails(reverse_with(Options::default(), |launch| launch.shared_bytes -= 16), "at 2032 in shared memory");
    assert_fails(reverse_with(Options::default(), |launch| launch.arguments[8..].fill(0)), "out of bounds: write");
    assert_fails(reverse_edited("i < 4", "i < 2 + gridDim.x"), "index 4 of an array");
}

#[test]
fn a_misaligned_access_fails() {
    let one_block_with_pointer_moved = |byte: usize| {
        reverse_with(Options::default(), |launch| {
            launch.grid[0] = 1;
            launch.arguments[byte] += 8;
        })
    };
    assert_fails(one_block_with_pointer_moved(0), "misaligned: read of 16 bytes");
    assert_fails(one_block_with_pointer_moved(8), "misaligned: write of 16 bytes");
    let moved = "= ((float4*)(shared_memory() + 4 * gridDim.x))[0 & thread ^";
    assert_fails(reverse_edited("= staged[thread ^", moved), "misaligned: read of 16 bytes");
}

#[test]
fn divergence_at_a_barrier_or_a_shuffle_fails() {
    let barrier = |to| reverse_edited("__syncthreads();", to);
    assert_fails(barrier("if (thread < 100) __syncthreads(); else return;"), "divergent barrier: only 4 lanes");
    assert_fails(barrier("if (thread < 64) __syncthreads();\nelse __syncthreads();"), "divergent barrier");
    assert_fails(barrier("__syncthreads(); if (thread == 5) return;"), "divergent warp: only 31 lanes");
}

#[test]
fn whole_warps_may_leave_before_a_barrier() {
    let values = reverse_edited("__syncthreads();", "if (thread >= 64) return; __syncthreads();").unwrap();
    assert_eq!(values[..64], reversed()[..64]);
}

#[test]
fn a_launch_beyond_the_limits_is_refused() {
    let changed = |change: fn(&mut Launch)| reverse_with(Options::default(), change);
    assert_fails(changed(|launch| launch.threads = 160), "exceed the bound of 128");
    assert_fails(changed(|launch| launch.threads = 100), "not whole warps");
    assert_fails(changed(|launch| launch.shared_bytes = 228 << 10), "shared memory exceed");
    assert_fails(changed(|launch| launch.grid[0] = 0), "is invalid");
    assert_fails(changed(|launch| launch.grid[1] = 65536), "is invalid");
    assert_fails(changed(|launch| launch.arguments.push(0)), "17 bytes of arguments");
    assert_fails(relay(Options::default(), Start::Cooperative, 9), "there is room for 8");
}

#[test]
fn blocks_can_wait_for_one_another_only_in_a_cooperative_launch() {
    let neighbours = [1, 2, 3, 4, 5, 6, 7, 0];
    assert_eq!(relay(Options::default(), Start::Cooperative, 8).unwrap(), neighbours);
    assert_fails(relay(Options::default(), Start::InOrder, 8), "deadlock");
    assert_fails(relay(edited("relay.cu", "< gridDim.x", "<= gridDim.x"), Start::Cooperative, 8), "deadlock");
    assert_ne!(relay(edited("relay.cu", "< gridDim.x", "< 1"), Start::Cooperative, 8).unwrap(), neighbours);
}

#[test]
fn a_kernel_that_starts_early_must_wait_before_it_reads_earlier_output() {
    assert_eq!(reverse_twice(Options::default()).unwrap(), counting());
    let hasty = edited("reverse.cu", "wait_for_earlier_kernels();", "");
    assert_fails(reverse_twice(hasty.clone()), "before wait_for_earlier_kernels: read");
    assert_eq!(reverse_twice(Options { architecture: 80, ..hasty }).unwrap(), counting());
}

#[test]
fn a_device_can_move_to_another_thread_between_launches() {
    let mut device = open(Options::default());
    let exchange = device.allocate(BYTES).unwrap();
    let launch = launch_of(&mut *device, "reverse", [exchange, exchange]).unwrap();
    let graph = device.record(&[launch], exchange, BYTES).unwrap();
    let mut values = counting();
    device.replay(graph, bytemuck::cast_slice_mut(&mut values)).unwrap();
    assert_eq!(values, reversed());
    std::thread::scope(|scope| scope.spawn(|| device.replay(graph, bytemuck::cast_slice_mut(&mut values))).join())
        .unwrap()
        .unwrap();
    assert_eq!(values, counting());
}
