// The inputs of a matrix product: read from L2 straight into mma fragments, with the norm or the convolution's
// history applied on the way.
#pragma once
#include "row.cuh"
#include "weights.cuh"

enum Input { NARROW, WIDE, RMS_NORM, STANDARDISE, CONVOLVED };

// A slot keeps an op's history as it stood after each of this many positions, which is what makes a rewind free.
constexpr int HISTORY_POSITIONS = 18;

struct LinearInput {
  Batch batch;
  View values;
  State history;
  const float* gain;
  u32 tokens;  // in a row
  u32 stride;
  u32 columns;
  u32 repeated_channels;  // of the padding; 0 pads with zeros
  u32 elu;
  float epsilon;

  DEVICE u32 history_length() const { return columns - stride; }
  DEVICE u32 total_tokens() const { return batch.size * tokens; }

  DEVICE float* history_after(u32 row, int position) const {
    return (float*)history.of(batch.rows[row]) + position % HISTORY_POSITIONS * history_length();
  }
};

DEVICE float elu(float x) { return x > 0.0f ? x : __expf(x) - 1.0f; }

// One row's input, continued to the left by its history.
struct Signal {
  const float* now;
  const float* past_end;  // null at position 0

  static DEVICE Signal of(const LinearInput& input, u32 row) {
    int position = input.batch.position(row);
    const float* past_end = position > 0 ? input.history_after(row, position - 1) + input.history_length() : nullptr;
    return {input.values.floats(row), past_end};
  }

  // Null stands for zeros.
  DEVICE const float* at(const LinearInput& input, int index) const {
    if (index >= 0) return now + index;
    if (past_end) return past_end + index;
    return input.repeated_channels ? now + (index + input.history_length()) % input.repeated_channels : nullptr;
  }
};

DEVICE uint4 load_or_zero(const void* address, int piece) {
  return address ? ((const uint4*)address)[piece] : make_uint4(0, 0, 0, 0);
}

// The whole grid shares this.
DEVICE void save_history(const LinearInput& input) {
  u32 pieces = input.history_length() / 4;
  u32 threads = gridDim.x * gridDim.y * blockDim.x;
  u32 thread = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  for (u32 item = thread; item < input.batch.size * pieces; item += threads) {
    u32 row = item / pieces, piece = item % pieces;
    int position = input.batch.position(row);
    if (position < 0) continue;
    int index = (int)(input.tokens * input.stride + 4 * piece) - (int)input.history_length();
    ((uint4*)input.history_after(row, position))[piece] = load_or_zero(Signal::of(input, row).at(input, index), 0);
  }
}

// A lane's share of one token: two runs of eight values in each chunk. `request` starts the loads and `take` uses
// them, so that a chunk's product runs in between.
template <Input INPUT>
struct TokenReader {
  static constexpr int RUN_LOADS = INPUT == NARROW ? 1 : 2;

  Signal signal;
  int start;
  uint4 runs[2][RUN_LOADS];
  float sum, sum_of_squares;

  DEVICE void open(const LinearInput& input, u32 token) {
    token = min(token, input.total_tokens() - 1);
    u32 row = token / input.tokens;
    signal = INPUT == CONVOLVED ? Signal::of(input, row) : Signal{input.values.floats(row), nullptr};
    start = (int)(token % input.tokens * input.stride) - (int)input.history_length();
    sum = sum_of_squares = 0.0f;
  }

  DEVICE void request(const LinearInput& input, u32 chunk) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      u32 column = chunk * CHUNK_COLUMNS + 32 * run + 8 * quad_lane();
      int index = start + (int)column;
      const void* address = nullptr;
      if (column < input.columns) {
        if (INPUT == NARROW) address = (const u16*)signal.now + index;
        else if (INPUT == CONVOLVED) address = signal.at(input, index);
        else address = signal.now + index;
      }
#pragma unroll
      for (int load = 0; load < RUN_LOADS; ++load) runs[run][load] = load_or_zero(address, load);
    }
  }

  template <class Format>
  DEVICE void take(const LinearInput& input, const TokenReader<WIDE>& gain, uint2 (&steps)[CHUNK_STEPS]) {
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; ++step) {
      uint4 bits = runs[step / 2][step % RUN_LOADS];
      if constexpr (INPUT == NARROW) {
        steps[step] = step % 2 ? make_uint2(bits.z, bits.w) : make_uint2(bits.x, bits.y);
      } else {
        uint4 gains = gain.runs[step / 2][step % 2];
        steps[step].x = Format::pack(prepare(input, bits.x, gains.x), prepare(input, bits.y, gains.y));
        steps[step].y = Format::pack(prepare(input, bits.z, gains.z), prepare(input, bits.w, gains.w));
      }
    }
  }

  // A norm's divisor is known only at the end, so it is applied to the product.
  DEVICE float prepare(const LinearInput& input, u32 bits, u32 gain) {
    float x = __uint_as_float(bits);
    if (INPUT == STANDARDISE) sum += x;
    if (INPUT == STANDARDISE || INPUT == RMS_NORM) sum_of_squares += x * x;
    if (INPUT == RMS_NORM) return x * __uint_as_float(gain);
    return INPUT == CONVOLVED && input.elu ? elu(x) : x;
  }
};
