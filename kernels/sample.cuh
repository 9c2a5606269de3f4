// sample: top-k sampling with no sort. A block serves one batch row.
//
// The largest logit plus Gumbel noise is a draw from the softmax. If the winner turns out not to be among the top k,
// all logits at or below it are dropped and the same noise picks again. That ends on the very token that a sort would
// give, after about ln(logits / k) passes on flat logits and two on trained ones.
#pragma once
#include "row.cuh"
#include "warp.cuh"

constexpr u32 GREEDY = 0xffffffffu;

struct SampleArguments {
  Batch batch;
  View logits;
  u32 count;
  u32 sampler;  // or GREEDY
  u32 cell;
  u32 unused;
};

// The noise of `row.rs`.
DEVICE u32 mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

DEVICE float gumbel(u32 key, u32 index) {
  float uniform = ((float)(mix(key ^ index * 0x9e3779b9u) >> 9) + 0.5f) * (1.0f / (1 << 23));
  return -__logf(-logf(uniform));
}

// The best of some logits, and how many they are.
struct Contest {
  float score;
  u32 index;
  u32 entrants;

  static DEVICE Contest empty() { return {MINUS_INFINITY_SCORE, 0, 0}; }

  DEVICE void absorb(Contest other) {
    bool wins = (other.score > score) | ((other.score == score) & (other.index < index));
    *this = {wins ? other.score : score, wins ? other.index : index, entrants + other.entrants};
  }

  DEVICE void absorb_warp() {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      absorb({shuffle_xor(score, distance), shuffle_xor(index, distance), shuffle_xor(entrants, distance)});
    }
  }
};

template <bool NOISY>
DEVICE void enter(Contest& contest, const float (&logits)[8], u32 first, u32 count, float floor, float temperature,
                  u32 key) {
#pragma unroll
  for (u32 i = 0; i < 8; ++i) {
    bool enters = (first + i < count) & (logits[i] > floor);
    float score = NOISY ? logits[i] + temperature * gumbel(key, first + i) : logits[i];
    contest.absorb({enters ? score : MINUS_INFINITY_SCORE, first + i, enters});
  }
}

// Gives lane i the contest among warp i's logits above `floor`.
DEVICE Contest hold_heats(const SampleArguments& op, u8* memory, const float* logits, float floor, float temperature,
                          u32 key) {
  Contest mine = Contest::empty();
  // Eight at a time and with no branch between them, so that their logarithms overlap.
  for (u32 first = 8 * threadIdx.x; first < op.count; first += 8 * blockDim.x) {
    float4 low = *(const float4*)(logits + first), high = *(const float4*)(logits + first + 4);
    float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    bool any = false;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) any |= values[i] > floor;
    if (any && temperature > 0.0f)
      enter<true>(mine, values, first, op.count, floor, temperature, key);
    else if (any)
      enter<false>(mine, values, first, op.count, floor, temperature, key);
  }
  mine.absorb_warp();
  Contest* heats = (Contest*)memory;
  __syncthreads();
  if (lane() == 0) heats[warp()] = mine;
  __syncthreads();
  return lane() < warps() ? heats[lane()] : Contest::empty();
}

DEVICE void sample_row(const SampleArguments& op, u8* memory, u32 row) {
  Row& state = op.batch.rows[row];
  int position = op.batch.position(row);
  if (position < 0 || state.cells[op.cell] != UNSET) return;
  Sampler sampler = op.sampler == GREEDY ? Sampler{0.0f, 1} : state.samplers[op.sampler];
  u32 key = mix(mix(mix(state.seed) ^ (u32)position) ^ op.cell);
  const float* logits = op.logits.floats(row);

  float floor = MINUS_INFINITY_SCORE;
  if (sampler.temperature > 0.0f && sampler.top_k < warps()) {
    // Each warp has a logit at or above the least of their maxima, so nothing below that is a candidate.
    Contest heat = hold_heats(op, memory, logits, floor, 0.0f, key);
    float least = -warp_max(lane() < warps() ? -heat.score : MINUS_INFINITY_SCORE);
    floor = least - fabsf(least) * 1e-6f - 1e-30f;
  }
  u32 winner = 0;
  for (bool first_pass = true;; first_pass = false) {
    Contest contest = hold_heats(op, memory, logits, floor, sampler.temperature, key);
    contest.absorb_warp();
    if (!first_pass && contest.entrants < sampler.top_k) break;
    winner = contest.index;
    if (contest.entrants <= sampler.top_k || !(sampler.temperature > 0.0f)) break;
    floor = logits[winner];
  }
  if (threadIdx.x == 0) state.cells[op.cell] = (int)winner;
}
