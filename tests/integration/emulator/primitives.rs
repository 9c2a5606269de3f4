//! The emulator's arithmetic, against the same sums done another way.

use half::{bf16, f16};
use moshi_bridge::backend::cuda::primitives::{self, Fragments, Operands, Results};

use super::{Edit, Options, open};

fn recording(options: Options) -> Vec<u8> {
    primitives::record(&mut *open(options)).unwrap()
}

fn operands_and_results() -> (Vec<Operands>, Vec<Results>) {
    (primitives::operands(), bytemuck::pod_collect_to_vec(&recording(Options::default())))
}

fn halves(pair: u32) -> [u16; 2] {
    bytemuck::cast(pair)
}

/// a * b + c, rounded to the nearest bf16 by exact comparison with the midpoints on either side.
fn fused(a: u16, b: u16, c: u16) -> u16 {
    let value = |bits| bf16::from_bits(bits).to_f64();
    let (product, addend) = (value(a) * value(b), value(c));
    let guess = bf16::from_f64(product + addend).to_bits();
    let is_better = |other: u16| {
        let past_midpoint = (product - (value(guess) + value(other)) / 2.0) + addend;
        value(guess).is_finite() && past_midpoint * (value(other) - value(guess)) > 0.0
    };
    [guess.wrapping_sub(1), guess + 1].into_iter().find(|&other| is_better(other)).unwrap_or(guess)
}

/// Element `i` of a lane's result, by the manual's table of which lane holds which element. `product` multiplies and
/// sums the elements of two registers.
fn mma(warp: &[Fragments], lane: usize, i: usize, product: impl Fn(u32, u32) -> f64) -> f64 {
    let (row, column) = (lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
    let a = |k: usize| warp[row % 8 * 4 + k % 4].a[row / 8 + k / 4 * 2];
    let b = |k: usize| warp[column * 4 + k % 4].b[k / 4];
    (0..8).map(|k| product(a(k), b(k))).sum()
}

#[test]
fn conversions_round_to_nearest_even() {
    let (operands, results) = operands_and_results();
    for (given, got) in operands.iter().zip(&results) {
        assert_eq!(halves(got.pack_bf16), given.to_pack.map(|x| bf16::from_f32(x).to_bits()), "{:?}", given.to_pack);
        assert_eq!(halves(got.pack_f16), given.to_pack.map(|x| f16::from_f32(x).to_bits()), "{:?}", given.to_pack);
        assert_eq!(got.f16_to_float, f16::from_bits(given.f16_bits as u16).to_f32().to_bits());
        assert_eq!(got.float_to_int as i32, given.to_round.round_ties_even() as i32);
    }
}

#[test]
fn a_fused_multiply_add_rounds_once() {
    let (operands, results) = operands_and_results();
    assert_eq!(halves(results[0].fma_bf16).map(|bits| bf16::from_bits(bits).to_f32()), [258.0, 260.0]);
    for (given, got) in operands.iter().zip(&results) {
        let [a, b, c] = given.pairs.map(halves);
        assert_eq!(halves(got.fma_bf16), [0, 1].map(|i| fused(a[i], b[i], c[i])), "{:x?}", given.pairs);
        assert_eq!(halves(got.scale_and_offset_bf16), a.map(|a| fused(a, b[0], b[1])), "{:x?}", given.pairs);
    }
}

#[test]
fn warp_instructions_take_each_element_from_its_lane() {
    let floats =
        |widen: fn(u16) -> f64| move |a, b| (0..2).map(|i| widen(halves(a)[i]) * widen(halves(b)[i])).sum::<f64>();
    let bytes =
        |a: u32, b: u32| (0..4).map(|i| f64::from((a >> (8 * i)) as u8) * f64::from((b >> (8 * i)) as i8)).sum();
    let (operands, results) = operands_and_results();
    for (warp, results) in operands.chunks(32).zip(results.chunks(32)) {
        let gather = |pick: fn(&Operands) -> Fragments| warp.iter().map(pick).collect::<Vec<_>>();
        let (of_bf16, of_f16, of_bytes) = (gather(|o| o.bf16), gather(|o| o.f16), gather(|o| o.bytes));
        for (lane, (given, got)) in warp.iter().zip(results).enumerate() {
            assert_eq!(got.shuffle_xor, warp[lane ^ given.lane_mask as usize].pairs[0]);
            for i in 0..4 {
                let added = |d: [u32; 4], c: [u32; 4]| f64::from(f32::from_bits(d[i]) - f32::from_bits(c[i]));
                let expected = mma(&of_bf16, lane, i, floats(|bits| bf16::from_bits(bits).to_f64()));
                assert_eq!(added(got.mma_bf16, given.bf16.c), expected);
                let expected = mma(&of_f16, lane, i, floats(|bits| f16::from_bits(bits).to_f64()));
                assert_eq!(added(got.mma_f16, given.f16.c), expected);
                let added = got.mma_u8_s8[i].wrapping_sub(given.bytes.c[i]) as i32;
                assert_eq!(f64::from(added), mma(&of_bytes, lane, i, bytes));
            }
        }
    }
}

#[test]
fn a_recording_shows_a_misread_fragment_layout() {
    let right = recording(Options::default());
    primitives::compare(&recording(Options { seed: 1, ..Options::default() }), &right).unwrap();
    let edit = Some(Edit { file: "ptx.cuh", from: "a.x, a.y, a.z, a.w", to: "a.x, a.z, a.y, a.w" });
    assert!(primitives::compare(&recording(Options { edit, ..Options::default() }), &right).is_err());
}
