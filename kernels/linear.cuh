// linear: output = after(matrix * before(input) * row_scale + bias + residual), for a few tokens or a convolution.
//
// The weights are the mma's 16-row operand and the tokens its 8 columns, so one to eight tokens cost the same. A block
// owns TILES tiles of rows and TOKEN_TILES * 8 tokens over all the columns. Its warps take turns at the chunks of
// columns and meet once, at the end, to add up in f32 in a fixed order. Limited by memory: each weight is read once.
//
// A product lasts microseconds on a handful of warps, so every instruction shows. All but the batch size and the
// addresses is therefore a constant of its Shape, whose members `linear.rs` and `tiling.rs` define.
#pragma once
#include "linear_input.cuh"

#define SHAPE(name, format, ...)      \
  struct name {                       \
    typedef format Format;            \
    static constexpr u32 __VA_ARGS__; \
  };

enum After : u32 { NOTHING_AFTER, ELU_AFTER, GELU, SWIGLU };

struct LinearArguments {
  LinearInput input;
  const u8* matrix;
  const float* row_scale;
  const float* bias;
  View residual;
  View output;
  float epsilon;
  u32 unused;
};

// The four results that one lane holds for one tile and eight tokens: two rows by two tokens. With SwiGLU, a tile's
// upper eight rows are gates and its lower eight their partners.
template <class Shape>
struct Quartet {
  static constexpr u32 TILE_OUTPUTS = Shape::AFTER == SWIGLU ? 8 : TILE_ROWS;

  bool exists[2];
  u32 batch_row[2];
  u32 index[2];  // of the upper row's result
  float scale[2], bias[2], residual[2][2];

  // Reads nothing that an earlier op writes.
  static DEVICE Quartet locate(const LinearArguments& op, bool wanted, u32 tile, u32 token) {
    Quartet quartet = {};
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      quartet.batch_row[i] = (token + i) / Shape::TOKENS;
      quartet.exists[i] = wanted && quartet.batch_row[i] < op.input.batch.size;
      quartet.index[i] = ((token + i) % Shape::TOKENS * Shape::ROW_TILES + tile) * TILE_OUTPUTS + quad();
      if (Shape::SCALED && wanted) quartet.scale[i] = in_global(op.row_scale)[tile * TILE_ROWS + quad() + 8 * i];
      if (Shape::BIASED && wanted) quartet.bias[i] = in_global(op.bias)[tile * TILE_ROWS + quad() + 8 * i];
    }
    return quartet;
  }

  DEVICE void load_residual(const LinearArguments& op) {
#pragma unroll
    for (u32 column = 0; column < 2; ++column) {
      if (!Shape::RESIDUAL || !exists[column]) continue;
      const float* upper = op.residual.floats(batch_row[column]) + index[column];
      residual[0][column] = upper[0];
      residual[1][column] = upper[8];
    }
  }

  DEVICE float complete(u32 half, u32 column, float y) const {
    if (Shape::SCALED) y *= scale[half];
    if (Shape::BIASED) y += bias[half];
    if (Shape::RESIDUAL) y += residual[half][column];
    if (Shape::AFTER == ELU_AFTER) return elu(y);
    return Shape::AFTER == GELU ? 0.5f * y * (1.0f + erff(y * 0.70710678f)) : y;
  }

  DEVICE void store(const LinearArguments& op, u32 column, float upper, float lower) const {
    if (!exists[column]) return;
    View output = {op.output.first_row, op.output.row_bytes, Shape::NARROW_OUTPUT};
    upper = complete(0, column, upper);
    lower = complete(1, column, lower);
    if (Shape::AFTER == SWIGLU) {
      output.store(batch_row[column], index[column], __fdividef(upper, 1.0f + __expf(-upper)) * lower);
    } else {
      output.store(batch_row[column], index[column], upper);
      output.store(batch_row[column], index[column] + 8, lower);
    }
  }
};

template <class Shape>
struct Linear {
  typedef typename Shape::Format Format;
  typedef WeightStream<Shape> Weights;
  typedef typename InputReader<Shape>::Fragments Fragments;
  static constexpr u32 TILES = Shape::TILES, TOKEN_TILES = Shape::TOKEN_TILES, THREADS = Shape::WARPS * WARP;
  static constexpr u32 QUARTETS = TILES * TOKEN_TILES * WARP;
  static constexpr bool NORMED = Shape::BEFORE == RMS_NORM || Shape::BEFORE == STANDARDISE;
  // With one quartet a thread, there are registers to spare for fetching its operands beforehand.
  static constexpr bool EARLY_QUARTET = QUARTETS <= THREADS;

  // Each mma waits for the one before it on the same sums, so a lone tile keeps two sets of them.
  static constexpr u32 CHAINS = TILES * TOKEN_TILES == 1 ? 2 : 1;
  typedef float Products[CHAINS][TILES][TOKEN_TILES][4];

  // What a warp leaves for the others, where its weights were.
  struct Partial {
    float4 products[QUARTETS];
    float2 moments[TOKEN_TILES * 8];
  };
  static_assert(sizeof(Partial) <= Shape::WARP_BYTES, "`tiling.rs` leaves too little room");

  const LinearArguments& op;
  u8* memory;
  u32 first_tile, first_token;

  DEVICE Partial& partial(u32 of_warp) const { return *(Partial*)(memory + of_warp * Shape::WARP_BYTES); }

  // A ragged last block moves back to stay inside the matrix, and drops the tiles that are not its own.
  DEVICE u32 first_read_tile() const {
    return Shape::ROW_TILES % TILES ? min(first_tile, Shape::ROW_TILES - TILES) : first_tile;
  }

  // All that depends on no earlier op comes before `wait_for_input`.
  template <class Wait>
  DEVICE void run(Wait wait_for_input) const {
    Weights weights = Weights::open(op.matrix, first_read_tile(), memory);
    InputReader<Shape> inputs;
    inputs.open(op.input, first_token);
    Quartet<Shape> quartet = EARLY_QUARTET ? locate(threadIdx.x) : Quartet<Shape>{};
    wait_for_input();
    inputs.start();
    if (EARLY_QUARTET) quartet.load_residual(op);
    multiply(weights, inputs);
    __syncthreads();
#pragma unroll 2
    for (u32 first = 0; first < QUARTETS; first += THREADS) {
      if (!EARLY_QUARTET) {
        quartet = locate(first + threadIdx.x);
        quartet.load_residual(op);
      }
      add_up(first + threadIdx.x, quartet);
    }
  }

  static DEVICE u32 token_in_block(u32 item) { return item / WARP % TOKEN_TILES * 8 + 2 * quad_lane(); }

  DEVICE Quartet<Shape> locate(u32 item) const {
    u32 tile = first_read_tile() + item / WARP / TOKEN_TILES;
    bool wanted = item < QUARTETS && (Shape::ROW_TILES % TILES == 0 || tile >= first_tile);
    return Quartet<Shape>::locate(op, wanted, tile, first_token + token_in_block(item));
  }

  DEVICE void multiply(const Weights& weights, InputReader<Shape>& inputs) const {
    Products products = {};
#pragma unroll 1
    for (u32 first = 0; first < Turns<Shape>::COUNT; first += Shape::STAGES) {
#pragma unroll
      for (u32 stage = 0; stage < Shape::STAGES; ++stage) {
        u32 turn = (Turns<Shape>::COUNT <= Shape::STAGES ? 0 : first) + stage;
        if (Turns<Shape>::CHUNKS % (Shape::WARPS * Shape::STAGES) != 0 && !Turns<Shape>::has(turn)) break;
        Fragments fragments;
        inputs.take(turn, stage % Shape::AHEAD, fragments);
        accumulate(weights.wait(stage), fragments, products);
        weights.refill(turn, stage);
      }
    }
    __syncwarp();
    publish(products, inputs);
  }

  static DEVICE void accumulate(const u8* chunks, const Fragments& inputs, Products& products) {
#pragma unroll
    for (u32 tile = 0; tile < TILES; ++tile) {
      uint4 steps[CHUNK_STEPS];
      Format::unpack(chunks + tile * Format::CHUNK_BYTES, steps);
#pragma unroll
      for (u32 step = 0; step < CHUNK_STEPS; ++step) {
#pragma unroll
        for (u32 t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
          for (uint2 piece : inputs[t][step]) Format::mma(products[step % CHAINS][tile][t], steps[step], piece);
        }
      }
    }
  }

  static DEVICE float4 as_vector(const float (&p)[4]) { return make_float4(p[0], p[1], p[2], p[3]); }

  DEVICE void publish(const Products& products, const InputReader<Shape>& inputs) const {
    Partial& mine = partial(warp());
#pragma unroll
    for (u32 t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
      for (u32 tile = 0; tile < TILES; ++tile) {
        float4 sum = as_vector(products[0][tile][t]);
        if (CHAINS == 2) add(sum, as_vector(products[CHAINS - 1][tile][t]));
        mine.products[(tile * TOKEN_TILES + t) * WARP + lane()] = sum;
      }
      if constexpr (NORMED) {
        float sum = Shape::BEFORE == STANDARDISE ? warp_sum<4>(inputs.sums[t]) : 0.0f;
        float sum_of_squares = warp_sum<4>(inputs.sums_of_squares[t]);
        if (quad_lane() == 0) mine.moments[8 * t + quad()] = make_float2(sum, sum_of_squares);
      }
    }
  }

  DEVICE void add_up(u32 item, const Quartet<Shape>& quartet) const {
    if (!quartet.exists[0]) return;
    float4 product = make_float4(0.0f, 0.0f, 0.0f, 0.0f), moments = product;
#pragma unroll
    for (u32 other = 0; other < Shape::WARPS; ++other) {
      add(product, partial(other).products[item]);
      if (NORMED) add(moments, *(const float4*)&partial(other).moments[token_in_block(item)]);
    }
    float first = norm_factor(moments.x, moments.y), second = norm_factor(moments.z, moments.w);
    quartet.store(op, 0, product.x * first, product.z * first);
    quartet.store(op, 1, product.y * second, product.w * second);
  }

  DEVICE float norm_factor(float sum, float sum_of_squares) const {
    if (!NORMED) return 1.0f;
    float share = 1.0f / Shape::COLUMNS, mean = Shape::BEFORE == STANDARDISE ? sum * share : 0.0f;
    return rsqrtf(fmaxf(sum_of_squares * share - mean * mean, 0.0f) + op.epsilon);
  }
};
