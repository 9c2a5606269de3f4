// linear: output = after(matrix * before(input) * row_scale + bias + residual), for a few tokens or a convolution.
//
// The weights are the mma's 16-row operand and the tokens its 8 columns, so one to eight tokens cost the same. A block
// owns TILES tiles of rows and TOKEN_TILES * 8 tokens over all the columns. Its warps take turns at the chunks of
// columns and meet once, at the end, to add up in f32 in a fixed order. Limited by memory: each weight is read once.
#pragma once
#include "linear_input.cuh"

enum After : u32 { AS_IS, ELU, GELU, SWIGLU };

struct LinearArguments {
  LinearInput input;
  PackedMatrix matrix;
  View residual;  // may be null, as may the next two
  const float* row_scale;
  const float* bias;
  View output;
  u32 after;
  u32 warp_bytes;  // of shared memory
};

// The four results that one lane holds for one tile and eight tokens: two rows by two tokens. With SwiGLU, a tile's
// upper eight rows are gates and its lower eight their partners.
struct Quartet {
  u32 matrix_row, token;
  float scale[2], bias[2], residual[2][2];

  DEVICE bool exists(const LinearArguments& op, int column) const {
    return matrix_row < op.matrix.tiles * TILE_ROWS && token + column < op.input.total_tokens();
  }

  DEVICE u32 batch_row(const LinearArguments& op, int column) const { return (token + column) / op.input.tokens; }

  // Where the upper row's result goes, before SwiGLU halves it.
  DEVICE u32 index(const LinearArguments& op, int column) const {
    return (token + column) % op.input.tokens * op.matrix.tiles * TILE_ROWS + matrix_row;
  }

  DEVICE void load_operands(const LinearArguments& op) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale[half] = op.row_scale && exists(op, 0) ? op.row_scale[matrix_row + 8 * half] : 1.0f;
      bias[half] = op.bias && exists(op, 0) ? op.bias[matrix_row + 8 * half] : 0.0f;
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        bool has = op.residual.first_row && exists(op, column);
        residual[half][column] = has ? op.residual.floats(batch_row(op, column))[index(op, column) + 8 * half] : 0.0f;
      }
    }
  }

  static DEVICE float activate(u32 after, float y) {
    if (after == ELU) return elu(y);
    return after == GELU ? 0.5f * y * (1.0f + erff(y * 0.70710678f)) : y;
  }

  DEVICE void store(const LinearArguments& op, int column, float upper, float lower) const {
    if (!exists(op, column)) return;
    upper = upper * scale[0] + bias[0] + residual[0][column];
    lower = lower * scale[1] + bias[1] + residual[1][column];
    u32 row = batch_row(op, column), at = index(op, column);
    if (op.after == SWIGLU) {
      op.output.store(row, at / TILE_ROWS * 8 + at % 8, __fdividef(upper, 1.0f + __expf(-upper)) * lower);
    } else {
      op.output.store(row, at, activate(op.after, upper));
      op.output.store(row, at + 8, activate(op.after, lower));
    }
  }
};

template <class Format, Input INPUT, int TILES, int TOKEN_TILES, int STAGES>
struct Linear {
  static constexpr u32 BLOCK_TILES = TILES, BLOCK_TOKENS = 8 * TOKEN_TILES;
  static constexpr bool KEEPS_HISTORY = INPUT == CONVOLVED;
  static constexpr bool NORMED = INPUT == RMS_NORM || INPUT == STANDARDISE;
  static constexpr int QUARTETS = TILES * TOKEN_TILES * WARP;

  // What a warp leaves for the others, where its weights were.
  struct Partial {
    float4 products[QUARTETS];
    float2 moments[TOKEN_TILES * 8];
  };

  const LinearArguments& op;
  u8* memory;
  u32 first_tile, first_token;

  DEVICE WeightStream<Format, TILES, STAGES> stream() const {
    return {op.matrix, first_tile, memory + warp() * op.warp_bytes};
  }

  DEVICE Partial& partial(u32 of_warp) const { return *(Partial*)(memory + of_warp * op.warp_bytes); }

  // Weights depend on no earlier op, so this may come before the input is ready.
  DEVICE void start() const { stream().start(); }

  DEVICE void finish() const {
    Quartet quartet = locate(threadIdx.x);
    multiply();
    __syncthreads();
    for (u32 item = threadIdx.x; item < QUARTETS; item += blockDim.x) {
      if (item != threadIdx.x) quartet = locate(item);
      if (quartet.exists(op, 0)) add_up(item, quartet);
    }
  }

  DEVICE Quartet locate(u32 item) const {
    Quartet quartet;
    quartet.matrix_row = (first_tile + min(item / WARP / TOKEN_TILES, (u32)TILES - 1)) * TILE_ROWS + quad();
    quartet.token = item < QUARTETS ? first_token + item / WARP % TOKEN_TILES * 8 + 2 * quad_lane() : 1u << 31;
    quartet.load_operands(op);
    return quartet;
  }

  DEVICE void multiply() const {
    TokenReader<INPUT> readers[TOKEN_TILES];
    TokenReader<WIDE> gain = {{op.input.gain, nullptr}};
    auto request = [&](u32 chunk) {
      if (INPUT == RMS_NORM) gain.request(op.input, chunk);
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; ++t) readers[t].request(op.input, chunk);
    };
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) readers[t].open(op.input, first_token + 8 * t + quad());
    request(warp());

    float products[TILES][TOKEN_TILES][4] = {};
    auto weights = stream();
    u32 stage = 0;
    for (u32 chunk = warp(); chunk < op.matrix.chunks; chunk += warps()) {
      uint2 inputs[TOKEN_TILES][CHUNK_STEPS];
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; ++t) readers[t].template take<Format>(op.input, gain, inputs[t]);
      request(chunk + warps());
      accumulate(weights.wait(stage), inputs, products);
      weights.refill(chunk, stage);
      stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    publish(products, readers);
  }

  static DEVICE void accumulate(const u8* chunks, const uint2 (&inputs)[TOKEN_TILES][CHUNK_STEPS],
                                float (&products)[TILES][TOKEN_TILES][4]) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      uint4 steps[CHUNK_STEPS];
      Format::unpack(chunks + tile * Format::CHUNK_BYTES, steps);
#pragma unroll
      for (int step = 0; step < CHUNK_STEPS; ++step) {
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t) Format::mma(products[tile][t], steps[step], inputs[t][step]);
      }
    }
  }

  DEVICE void publish(const float (&products)[TILES][TOKEN_TILES][4],
                      const TokenReader<INPUT> (&readers)[TOKEN_TILES]) const {
    Partial& mine = partial(warp());
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const float(&p)[4] = products[tile][t];
        mine.products[(tile * TOKEN_TILES + t) * WARP + lane()] = make_float4(p[0], p[1], p[2], p[3]);
      }
      if constexpr (NORMED) {
        float sum = INPUT == STANDARDISE ? warp_sum<4>(readers[t].sum) : 0.0f;
        float sum_of_squares = warp_sum<4>(readers[t].sum_of_squares);
        if (quad_lane() == 0) mine.moments[8 * t + quad()] = make_float2(sum, sum_of_squares);
      }
    }
  }

  DEVICE void add_up(u32 item, const Quartet& quartet) const {
    float4 product = make_float4(0.0f, 0.0f, 0.0f, 0.0f), moments = product;
#pragma unroll 4
    for (u32 other = 0; other < warps(); ++other) {
      add(product, partial(other).products[item]);
      if (NORMED) add(moments, *(const float4*)&partial(other).moments[quartet.token - first_token]);
    }
    float first = norm_factor(moments.x, moments.y), second = norm_factor(moments.z, moments.w);
    quartet.store(op, 0, product.x * first, product.z * first);
    quartet.store(op, 1, product.y * second, product.w * second);
  }

  DEVICE float norm_factor(float sum, float sum_of_squares) const {
    if (!NORMED) return 1.0f;
    float share = __fdividef(1.0f, (float)op.input.columns), mean = sum * share;
    return rsqrtf(fmaxf(sum_of_squares * share - mean * mean, 0.0f) + op.input.epsilon);
  }
};
