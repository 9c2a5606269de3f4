// fused: a whole stage in one launch, which is how the depth loop runs: 8 steps of 6 layers, and their sampling.
//
// One block stays on each multiprocessor and walks a table of phases, each the same code as the op's own kernel, with
// a grid barrier between dependent phases. Limited by that chain, so the waits are put to use: a product's weights go
// to shared memory while it waits for its input, and the next product's to L2 while it runs.
// SHAPES defines the products' shapes, and SHAPE_NAMES lists them.
#include "attend_steps.cuh"
#include "embed.cuh"
#include "linear.cuh"
#include "sample.cuh"

SHAPES

enum Kind : u32 { EMBED, SAMPLE, ATTEND_STEPS, FIRST_LINEAR };
constexpr u32 SCRATCH_BYTES = 256;  // for embed and sample
// In the last warp, which has the least to do at the end of a product.
constexpr u32 KEEPER = FUSED_THREADS - WARP;

struct Phase {
  u32 kind;   // FIRST_LINEAR + i is a product of the i-th shape
  u32 waits;  // whether it reads what other blocks wrote in the phase before
  const u8* next_weights;
  u32 next_bytes;
  u32 next_share;  // each block's
  union {
    EmbedArguments embed;
    SampleArguments sample;
    AttendStepsArguments attend_steps;
    LinearArguments linear;
  };
};
static_assert(sizeof(Phase) == PHASE_BYTES, "`fused.rs` lays a phase out differently");

// Both only ever rise, and may wrap.
struct Counters {
  u32 arrivals;
  u32 arrivals_before_launch;
};

struct FusedArguments {
  const uint4* phases;
  Counters* counters;
  u32 phase_count;
  u32 table_bytes;
};

struct GridBarrier {
  Counters* counters;
  u32 expected;
  bool entered;

  // Comes after a block barrier.
  DEVICE void enter() {
    if (threadIdx.x == KEEPER) signal(&counters->arrivals);
    expected += gridDim.x;
    entered = true;
  }

  DEVICE void leave() {
    if (!entered) return;
    while (threadIdx.x == KEEPER && (int)(load_acquire(&counters->arrivals) - expected) < 0) {
    }
    __syncthreads();
    entered = false;
  }
};

DEVICE void prefetch_next_weights(const Phase& phase) {
  u32 start = blockIdx.x * phase.next_share;
  if (threadIdx.x == KEEPER - WARP && start < phase.next_bytes) {
    prefetch_l2(phase.next_weights + start, min(phase.next_share, phase.next_bytes - start));
  }
}

template <class Shape, class... Others>
DEVICE void run_linear(u32 shape, const Phase& phase, u8* memory, GridBarrier& barrier) {
  if (shape > 0) {
    if constexpr (sizeof...(Others) > 0) run_linear<Others...>(shape - 1, phase, memory, barrier);
    return;
  }
#pragma unroll 1
  for (u32 tile = blockIdx.x * Shape::TILES; tile < Shape::ROW_TILES; tile += BLOCKS * Shape::TILES) {
    Linear<Shape>{phase.linear, memory, tile, 0}.run([&] { barrier.leave(); });
    if (Shape::ROW_TILES <= BLOCKS * Shape::TILES) break;
    __syncthreads();
  }
}

DEVICE void run_phase(const Phase& phase, u8* scratch, u8* memory, GridBarrier& barrier) {
  if (phase.kind == ATTEND_STEPS) return attend_all_steps(phase.attend_steps, [&] { barrier.leave(); });
  if (phase.kind >= FIRST_LINEAR) {
    prefetch_next_weights(phase);
    run_linear<SHAPE_NAMES>(phase.kind - FIRST_LINEAR, phase, memory, barrier);
    // A block with no tile has not left yet.
    return barrier.leave();
  }
  barrier.leave();
  // Both give a row to the same block, so a token needs no grid barrier on its way from one to the other.
  for (u32 row = blockIdx.x; row < phase.embed.batch.size; row += gridDim.x) {
    if (phase.kind == EMBED) {
      embed_row(phase.embed, scratch, row, 0, 1);
    } else {
      sample_row(phase.sample, scratch, row);
    }
    __syncthreads();
  }
}

KERNEL(FUSED_THREADS, 1) fused(FusedArguments stage) {
  u8* scratch = shared_memory();
  uint4* table = (uint4*)(scratch + SCRATCH_BYTES);
  u8* memory = (u8*)table + stage.table_bytes;
  GridBarrier barrier = {stage.counters, stage.counters->arrivals_before_launch, false};
#pragma unroll 8
  for (u32 i = threadIdx.x; i < stage.table_bytes / 16; i += FUSED_THREADS) table[i] = stage.phases[i];

  for (u32 index = 0; index < stage.phase_count; ++index) {
    __syncthreads();
    const Phase& phase = ((const Phase*)table)[index];
    if (phase.waits) barrier.enter();
    run_phase(phase, scratch, memory, barrier);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) stage.counters->arrivals_before_launch = barrier.expected;
}
