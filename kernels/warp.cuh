// Where a thread is, and sums and maxima over its warp.
#pragma once
#include "ptx.cuh"

constexpr float MINUS_INFINITY_SCORE = -3e38f;  // finite, so that differences of two are never NaN

DEVICE u32 lane() { return threadIdx.x % WARP; }
DEVICE u32 warp() { return threadIdx.x / WARP; }
DEVICE u32 warps() { return blockDim.x / WARP; }

// An mma spreads its operands over 8 quads of 4 lanes. A quad holds rows `quad` and `quad + 8` of the 16-row operand
// and of the result, and column `quad` of the other operand. Its lanes share the inner dimension between them, and
// each holds result columns `2 * quad_lane` and the next.
DEVICE u32 quad() { return lane() / 4; }
DEVICE u32 quad_lane() { return lane() % 4; }

DEVICE float shuffle_xor(float value, int lane_mask) {
  return __uint_as_float(shuffle_xor(__float_as_uint(value), lane_mask));
}

// Over each run of LANES lanes.
template <int LANES = WARP>
DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) value += shuffle_xor(value, distance);
  return value;
}

DEVICE float warp_max(float value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) value = fmaxf(value, shuffle_xor(value, distance));
  return value;
}
