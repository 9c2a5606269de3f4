// attend_steps: the last step's query against the few steps of one frame. qkv is [steps, 3, heads, head_width] in f32.
// A warp serves one (row, head). Limited by latency, so all of its loads are in flight together.
#pragma once
#include "row.cuh"
#include "warp.cuh"

constexpr int MAX_STEPS = 8;

struct AttendStepsArguments {
  Batch batch;
  View qkv;
  View output;
  u32 steps;
  u32 heads;
  u32 head_width;
  u32 unused;
};

// Each lane holds pairs of dimensions, 64 apart.
template <int HEAD_WIDTH>
DEVICE void attend_head_steps(const AttendStepsArguments& op, u32 row, u32 head) {
  constexpr int PAIRS = HEAD_WIDTH / 64;
  u32 width = op.heads * HEAD_WIDTH, first = head * HEAD_WIDTH + 2 * lane();
  const float2* qkv = (const float2*)(op.qkv.floats(row) + first);
  float2 query[PAIRS], keys[MAX_STEPS][PAIRS], values[MAX_STEPS][PAIRS];
#pragma unroll
  for (u32 i = 0; i < PAIRS; ++i) {
    query[i] = qkv[(op.steps - 1) * 3 * width / 2 + WARP * i];
#pragma unroll
    for (u32 step = 0; step < MAX_STEPS; ++step) {
      u32 at = min(step, op.steps - 1) * (3 * width / 2) + WARP * i;
      keys[step][i] = qkv[at + width / 2];
      values[step][i] = qkv[at + width];
    }
  }
  float scores[MAX_STEPS] = {};
#pragma unroll
  for (u32 step = 0; step < MAX_STEPS; ++step) {
#pragma unroll
    for (u32 i = 0; i < PAIRS; ++i) scores[step] += query[i].x * keys[step][i].x + query[i].y * keys[step][i].y;
  }
  float peak = MINUS_INFINITY_SCORE;
#pragma unroll
  for (int step = 0; step < MAX_STEPS; ++step) {
    scores[step] = warp_sum(scores[step]) * rsqrtf((float)HEAD_WIDTH);
    peak = fmaxf(peak, scores[step]);
  }
  float total = 0.0f, sums[2 * PAIRS] = {};
#pragma unroll
  for (u32 step = 0; step < MAX_STEPS; ++step) {
    float weight = step < op.steps ? __expf(scores[step] - peak) : 0.0f;
    total += weight;
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) sums[i] += weight * (i % 2 ? values[step][i / 2].y : values[step][i / 2].x);
  }
#pragma unroll
  for (int i = 0; i < 2 * PAIRS; ++i) op.output.store(row, first + i / 2 * 64 + i % 2, __fdividef(sums[i], total));
}

// The whole grid shares this; neighbouring heads go to different blocks.
template <class Wait>
DEVICE void attend_all_steps(AttendStepsArguments op, Wait wait_for_input) {
  u32 item = warp() * gridDim.x + blockIdx.x, row = item / op.heads;
  wait_for_input();
  for (; row < op.batch.size; item += warps() * gridDim.x, row = item / op.heads) {
    if (op.head_width == 64)
      attend_head_steps<64>(op, row, item - row * op.heads);
    else
      attend_head_steps<128>(op, row, item - row * op.heads);
  }
}
