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

template <int HEAD_WIDTH>
DEVICE void attend_head_steps(const AttendStepsArguments& op, u32 row, u32 head) {
  constexpr int SHARE = HEAD_WIDTH / WARP;
  u32 width = op.heads * HEAD_WIDTH, first = head * HEAD_WIDTH + lane();
  const float* qkv = op.qkv.floats(row) + first;
  float scores[MAX_STEPS] = {}, values[MAX_STEPS][SHARE];
#pragma unroll
  for (u32 step = 0; step < MAX_STEPS; ++step) {
    const float* earlier = qkv + min(step, op.steps - 1) * 3 * width;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      scores[step] += qkv[(op.steps - 1) * 3 * width + WARP * i] * earlier[width + WARP * i];
      values[step][i] = earlier[2 * width + WARP * i];
    }
  }
  float peak = MINUS_INFINITY_SCORE;
#pragma unroll
  for (int step = 0; step < MAX_STEPS; ++step) {
    scores[step] = warp_sum(scores[step]) * rsqrtf((float)HEAD_WIDTH);
    peak = fmaxf(peak, scores[step]);
  }
  float total = 0.0f, sums[SHARE] = {};
#pragma unroll
  for (u32 step = 0; step < MAX_STEPS; ++step) {
    float weight = step < op.steps ? __expf(scores[step] - peak) : 0.0f;
    total += weight;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) sums[i] += weight * values[step][i];
  }
#pragma unroll
  for (int i = 0; i < SHARE; ++i) op.output.store(row, first + WARP * i, __fdividef(sums[i], total));
}

// The whole grid shares this; neighbouring heads go to different blocks.
DEVICE void attend_all_steps(const AttendStepsArguments& op) {
  for (u32 item = warp() * gridDim.x + blockIdx.x; item < op.batch.size * op.heads; item += warps() * gridDim.x) {
    if (op.head_width == 64) attend_head_steps<64>(op, item / op.heads, item % op.heads);
    else attend_head_steps<128>(op, item / op.heads, item % op.heads);
  }
}
