// Packed weights, and their way from memory to the tensor cores.
//
// `pack.rs` stores a matrix as [tiles of 16 rows][chunks of 64 columns][CHUNK_BYTES], permuted so that a lane's
// 16-byte loads are already its mma fragments. A chunk is four mma steps. In step s a lane holds columns
// 32 * (s / 2) + 8 * quad_lane + 4 * (s % 2) and the next three, so its share of an input is two runs of eight.
#pragma once
#include "row.cuh"
#include "warp.cuh"

constexpr int TILE_ROWS = 16;
constexpr int CHUNK_COLUMNS = 64;
constexpr int CHUNK_STEPS = 4;
constexpr int WARP_LOAD_BYTES = 16 * WARP;

DEVICE uint4 lane_load(const u8* chunk, int load) { return ((const uint4*)(chunk + load * WARP_LOAD_BYTES))[lane()]; }

struct Bf16Operands {
  static DEVICE u32 pack(float low, float high) { return pack_bf16(low, high); }
  static DEVICE float low(u32 pair) { return low_bf16(pair); }
  static DEVICE void mma(float (&d)[4], uint4 a, uint2 b) { mma_bf16(d, a, b); }
};

struct F16Operands {
  static DEVICE u32 pack(float low, float high) { return pack_f16(low, high); }
  static DEVICE float low(u32 pair) { return f16_to_float((u16)pair); }
  static DEVICE void mma(float (&d)[4], uint4 a, uint2 b) { mma_f16(d, a, b); }
};

// An input is rounded to PIECES numbers that add up to it, and each takes an mma. Beside quantised weights' own error,
// one is enough.
struct Quantised : Bf16Operands {
  static constexpr u32 PIECES = 1;
};

// A small integer OR-ed into the mantissa of bf16 128 gives 128 plus that integer, with no conversion.
constexpr u32 BF16_128 = 0x43004300u;

// A word a step, then for each quad the scale and offset of its two rows in each of the chunk's two groups.
struct Int4 : Quantised {
  static constexpr int CHUNK_BYTES = WARP_LOAD_BYTES + 8 * 16;

  static DEVICE u32 pair(u32 nibbles, u32 line) {
    constexpr u32 ONE = 0x3f803f80u, MINUS_136 = 0xc308c308u;
    return scale_and_offset_bf16(fma_bf16(mask_and_set(nibbles, 0x000f000fu, BF16_128), ONE, MINUS_136), line);
  }

  static DEVICE uint4 step(u32 word, u32 upper_line, u32 lower_line) {
    return make_uint4(pair(word, upper_line), pair(word >> 4, lower_line), pair(word >> 8, upper_line),
                      pair(word >> 12, lower_line));
  }

  static DEVICE void unpack(const u8* chunk, uint4 (&steps)[CHUNK_STEPS]) {
    uint4 words = lane_load(chunk, 0);
    uint4 lines = ((const uint4*)(chunk + WARP_LOAD_BYTES))[quad()];
    steps[0] = step(words.x, lines.x, lines.y);
    steps[1] = step(words.y, lines.x, lines.y);
    steps[2] = step(words.z, lines.z, lines.w);
    steps[3] = step(words.w, lines.z, lines.w);
  }
};

struct Int8 : Quantised {
  static constexpr int CHUNK_BYTES = 2 * WARP_LOAD_BYTES;

  // The mantissa takes 7 bits. The sign bit lands in the exponent, and turns the 128 to subtract into 256.
  static DEVICE u32 pair(u32 bytes) {
    constexpr u32 MINUS_ONE = 0xbf80bf80u;
    return fma_bf16(mask_and_set(bytes, 0x00800080u, BF16_128), MINUS_ONE, mask_and_set(bytes, 0x007f007fu, BF16_128));
  }

  static DEVICE void unpack(const u8* chunk, uint4 (&steps)[CHUNK_STEPS]) {
#pragma unroll
    for (int load = 0; load < 2; ++load) {
      uint4 words = lane_load(chunk, load);
      steps[2 * load] = make_uint4(pair(words.x), pair(words.x >> 8), pair(words.y), pair(words.y >> 8));
      steps[2 * load + 1] = make_uint4(pair(words.z), pair(words.z >> 8), pair(words.w), pair(words.w >> 8));
    }
  }
};

template <class Operands>
struct Halves : Operands {
  // With one, Mimi picks another code three times as often, and bf16 is a poor reference for the other formats.
  static constexpr u32 PIECES = 2;
  static constexpr int CHUNK_BYTES = CHUNK_STEPS * WARP_LOAD_BYTES;

  static DEVICE void unpack(const u8* chunk, uint4 (&steps)[CHUNK_STEPS]) {
#pragma unroll
    for (int step = 0; step < CHUNK_STEPS; ++step) steps[step] = lane_load(chunk, step);
  }
};

typedef Halves<Bf16Operands> Bf16;
typedef Halves<F16Operands> F16;

// A block's warps take the chunks of columns in rotation, and a warp's i-th chunk is called its turn i.
template <class Shape>
struct Turns {
  static constexpr u32 CHUNKS = (Shape::COLUMNS + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS;
  static constexpr u32 COUNT = (CHUNKS + Shape::WARPS - 1) / Shape::WARPS;

  static DEVICE u32 chunk(u32 turn) { return turn * Shape::WARPS + warp(); }
  static DEVICE bool has(u32 turn) {
    return turn < CHUNKS / Shape::WARPS || (CHUNKS % Shape::WARPS && chunk(turn) < CHUNKS);
  }
};

// One warp's pipeline through STAGES stages of its own shared memory. No other warp takes part, so it needs no block
// barrier.
template <class Shape>
struct WeightStream {
  static constexpr u32 CHUNK_BYTES = Shape::Format::CHUNK_BYTES, STAGE_BYTES = Shape::TILES * CHUNK_BYTES;
  static_assert(Shape::STAGES * STAGE_BYTES <= Shape::WARP_BYTES, "`tiling.rs` leaves too little room");

  const u8* stages;
  const u8* source;  // this lane's, as is the next
  u8* target;

  static DEVICE WeightStream open(const u8* matrix, u32 first_tile, u8* memory) {
    const u8* source = matrix + (u64)(first_tile * Turns<Shape>::CHUNKS + warp()) * CHUNK_BYTES + 16 * lane();
    u8* stages = memory + warp() * Shape::WARP_BYTES;
    WeightStream stream = {stages, source, copy_target(stages + 16 * lane())};
#pragma unroll
    for (u32 stage = 0; stage < Shape::STAGES; ++stage) stream.request(stage, stage);
    return stream;
  }

  DEVICE void request(u32 turn, u32 stage) const {
    if (Turns<Shape>::has(turn)) {
      u64 policy = evict_first_policy();
#pragma unroll
      for (u32 at = 0; at < CHUNK_BYTES; at += WARP_LOAD_BYTES) {
        if (at + WARP_LOAD_BYTES > CHUNK_BYTES && at + 16 * lane() >= CHUNK_BYTES) break;
        const u8* from = source + turn * (Shape::WARPS * CHUNK_BYTES) + at;
#pragma unroll
        for (u32 tile = 0; tile < Shape::TILES; ++tile) {
          u8* to = target + stage * STAGE_BYTES + tile * CHUNK_BYTES + at;
          copy_async_16(to, from + tile * Turns<Shape>::CHUNKS * CHUNK_BYTES, policy);
        }
      }
    }
    copy_async_commit();
  }

  // The oldest stage, once it has landed.
  DEVICE const u8* wait(u32 stage) const {
    copy_async_wait<Shape::STAGES - 1>();
    __syncwarp();
    return stages + stage * STAGE_BYTES;
  }

  // Gives the stage that held `turn` to a later one.
  DEVICE void refill(u32 turn, u32 stage) const {
    if (Turns<Shape>::COUNT <= Shape::STAGES) return copy_async_commit();
    __syncwarp();
    request(turn + Shape::STAGES, stage);
  }
};
