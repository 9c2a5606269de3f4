// The inputs of a matrix product: read from L2 straight into mma fragments, with the norm or the convolution's
// history applied on the way. `linear.cuh` describes a Shape.
#pragma once
#include "row.cuh"
#include "weights.cuh"

enum Before : u32 { NOTHING_BEFORE, ELU_BEFORE, RMS_NORM, STANDARDISE };

// A slot keeps an op's history as it stood after each of this many positions, which is what makes a rewind free.
constexpr u32 HISTORY_POSITIONS = 18;

struct LinearInput {
  Batch batch;
  View values;
  State history;
  const float* gain;
};

DEVICE float elu(float x) { return x > 0.0f ? x : __expf(x) - 1.0f; }

// One row's input, continued to the left by its history.
template <class Shape>
struct Signal {
  static constexpr int HISTORY = Shape::COLUMNS - Shape::STRIDE, VALUE_BYTES = Shape::NARROW_INPUT ? 2 : 4;

  const u8* now;
  const u8* past_end;  // null at position 0

  static DEVICE u8* history_after(const LinearInput& input, u32 row, u32 position) {
    return input.history.of(input.batch.rows[row]) + position % HISTORY_POSITIONS * (HISTORY * VALUE_BYTES);
  }

  static DEVICE Signal of(const LinearInput& input, u32 row) {
    int position = HISTORY > 0 ? input.batch.position(row) : 0;
    return {input.values.bytes(row),
            position > 0 ? history_after(input, row, position - 1) + HISTORY * VALUE_BYTES : nullptr};
  }

  // The next 16 * LOADS bytes.
  template <int LOADS>
  DEVICE void load(int index, uint4 (&values)[LOADS], bool wanted) const {
    const u8* base = now;
    if (HISTORY > 0 && index < 0) {
      if (past_end)
        base = past_end;
      else if constexpr (Shape::REPEATED_CHANNELS > 0)
        index = (u32)(index + HISTORY) % Shape::REPEATED_CHANNELS;
      else
        wanted = false;
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      values[i] = wanted ? ((const uint4*)(base + (long long)index * VALUE_BYTES))[i] : make_uint4(0, 0, 0, 0);
    }
  }

  // The whole grid shares this.
  static DEVICE void save_history(const LinearInput& input) {
    if constexpr (HISTORY > 0) {
      constexpr u32 PIECES = HISTORY / 4;
      u32 threads = gridDim.x * gridDim.y * blockDim.x;
      u32 thread = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
      for (u32 item = thread; item < input.batch.size * PIECES; item += threads) {
        u32 row = item / PIECES, piece = item % PIECES;
        int position = input.batch.position(row);
        if (position < 0) continue;
        uint4 values[1];
        of(input, row).load((int)(Shape::TOKENS * Shape::STRIDE + 4 * piece) - HISTORY, values, true);
        ((uint4*)history_after(input, row, position))[piece] = values[0];
      }
    }
  }
};

// A warp's view of a block's tokens. Each quad reads one token in every eight, and each of its lanes two runs of eight
// values in a chunk. The loads for AHEAD turns are in flight at a time, each in its own set of registers.
template <class Shape>
struct InputReader {
  static constexpr u32 TOKEN_TILES = Shape::TOKEN_TILES, AHEAD = Shape::AHEAD, RUN_LOADS = Shape::NARROW_INPUT ? 1 : 2;
  static constexpr u32 TURN_COLUMNS = Shape::WARPS * CHUNK_COLUMNS;

  typedef typename Shape::Format Format;
  typedef uint2 Fragments[TOKEN_TILES][CHUNK_STEPS][Format::PIECES];

  Signal<Shape> signals[TOKEN_TILES];
  int starts[TOKEN_TILES];
  const float* gain;
  uint4 runs[AHEAD][TOKEN_TILES][2][RUN_LOADS];
  float4 gains[AHEAD][2][2];
  float sums[TOKEN_TILES], sums_of_squares[TOKEN_TILES];

  static DEVICE u32 first_column() { return warp() * CHUNK_COLUMNS + 8 * quad_lane(); }

  // Whether a run of a turn that exists lies inside the input.
  static DEVICE bool has(u32 offset) {
    return Shape::COLUMNS % TURN_COLUMNS == 0 || offset + first_column() < Shape::COLUMNS;
  }

  // Reads nothing that an earlier op writes.
  DEVICE void open(const LinearInput& input, u32 first_token) {
#pragma unroll
    for (u32 t = 0; t < TOKEN_TILES; ++t) {
      u32 token = min(first_token + 8 * t + quad(), input.batch.size * Shape::TOKENS - 1);
      signals[t] = Signal<Shape>::of(input, token / Shape::TOKENS);
      starts[t] = (int)(token % Shape::TOKENS * Shape::STRIDE + first_column()) - Signal<Shape>::HISTORY;
      sums[t] = sums_of_squares[t] = 0.0f;
    }
    gain = Shape::BEFORE == RMS_NORM ? in_global(input.gain) + first_column() : nullptr;
#pragma unroll
    for (u32 turn = 0; turn < AHEAD; ++turn) request_gain(turn, turn);
  }

  DEVICE void start() {
#pragma unroll
    for (u32 turn = 0; turn < AHEAD; ++turn) request_tokens(turn, turn);
  }

  // Gives a turn's fragments, and asks for a later turn in their place.
  DEVICE void take(u32 turn, u32 set, Fragments& fragments) {
#pragma unroll
    for (u32 t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
      for (u32 step = 0; step < CHUNK_STEPS; ++step) convert(set, t, step, fragments[t][step]);
    }
    if (turn + AHEAD >= Turns<Shape>::COUNT) return;
    request_gain(turn + AHEAD, set);
    request_tokens(turn + AHEAD, set);
  }

  DEVICE void request_gain(u32 turn, u32 set) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      if (Shape::BEFORE != RMS_NORM) break;
      u32 offset = turn * TURN_COLUMNS + 32 * (i / 2);
      gains[set][i / 2][i % 2] =
          has(offset) ? ((const float4*)(gain + offset))[i % 2] : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    }
  }

  DEVICE void request_tokens(u32 turn, u32 set) {
#pragma unroll
    for (u32 t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
      for (u32 run = 0; run < 2; ++run) {
        u32 offset = turn * TURN_COLUMNS + 32 * run;
        signals[t].load(starts[t] + (int)offset, runs[set][t][run], has(offset));
      }
    }
  }

  DEVICE void convert(u32 set, u32 t, u32 step, uint2 (&pieces)[Format::PIECES]) {
    uint4 bits = runs[set][t][step / 2][step % RUN_LOADS];
    if constexpr (Shape::NARROW_INPUT) {
      pieces[0] = step % 2 ? make_uint2(bits.z, bits.w) : make_uint2(bits.x, bits.y);
    } else {
      float4 x = make_float4(prepare(t, bits.x), prepare(t, bits.y), prepare(t, bits.z), prepare(t, bits.w));
      if constexpr (Shape::BEFORE == RMS_NORM) {
        float4 by = gains[set][step / 2][step % 2];
        x = make_float4(x.x * by.x, x.y * by.y, x.z * by.z, x.w * by.w);
      }
#pragma unroll
      for (uint2& piece : pieces) {
        piece = make_uint2(Format::pack(x.x, x.y), Format::pack(x.z, x.w));
        add(x, make_float4(-Format::low(piece.x), -Format::low(piece.x >> 16), -Format::low(piece.y),
                           -Format::low(piece.y >> 16)));
      }
    }
  }

  // A norm's divisor is known only at the end, so it is applied to the product.
  DEVICE float prepare(u32 t, u32 bits) {
    float x = __uint_as_float(bits);
    if (Shape::BEFORE == STANDARDISE) sums[t] += x;
    if (Shape::BEFORE == STANDARDISE || Shape::BEFORE == RMS_NORM) sums_of_squares[t] += x * x;
    return Shape::BEFORE == ELU_BEFORE ? elu(x) : x;
  }
};
