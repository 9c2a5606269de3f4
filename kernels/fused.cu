// fused: a whole stage in one launch, which is how the depth loop runs: 8 steps of 6 layers, and their sampling.
//
// One block stays on each multiprocessor and walks a table of phases, each the same code as the op's own kernel, with
// a grid barrier between dependent phases. Limited by that chain, so the waits are put to use: before a product, the
// block's share of the next one is sent for to shared memory, and of the one after that to L2.
// SHAPES defines the products' shapes, and SHAPE_NAMES lists them.
#include "attend_steps.cuh"
#include "embed.cuh"
#include "linear.cuh"
#include "sample.cuh"

SHAPES

enum Kind : u32 { EMBED, SAMPLE, ATTEND_STEPS, FIRST_LINEAR };
constexpr u32 SCRATCH_BYTES = 256;  // for embed and sample
// The last warp keeps the grid barrier. It copies no weights, which its fence would have to wait for.
constexpr u32 KEEPER = FUSED_THREADS - WARP;

// The first `threads` threads share this.
DEVICE void copy_async(u8* to, const u8* from, u32 bytes, u32 threads) {
  to = copy_target(to + 16 * threadIdx.x);
  const u8* end = from + bytes;
  u64 policy = evict_first_policy();
#pragma unroll 2
  for (from += 16 * threadIdx.x; from < end; from += 16 * threads, to += 16 * threads) copy_async_16(to, from, policy);
}

// A matrix in equal slabs of whole tiles, one a block. A ragged last slab moves back, as `Linear` expects.
struct Slabs {
  const u8* matrix;
  u32 matrix_bytes;
  u32 slab_bytes;

  // Null for a block that has none.
  DEVICE const u8* mine() const {
    u32 start = blockIdx.x * slab_bytes;
    return start < matrix_bytes ? matrix + min(start, matrix_bytes - slab_bytes) : nullptr;
  }

  // Is one group of copies, even if empty.
  DEVICE void copy_to(u8* memory) const {
    const u8* from = mine();
    if (from && threadIdx.x < KEEPER) copy_async(memory, from, slab_bytes, KEEPER);
    copy_async_commit();
  }

  DEVICE void prefetch() const {
    if (threadIdx.x == KEEPER - WARP && mine()) prefetch_l2(mine(), slab_bytes);
  }
};

struct Phase {
  u32 kind;   // FIRST_LINEAR + i is a product of the i-th shape
  u32 waits;  // whether it reads what other blocks wrote in the phase before
  // Products lie at the two ends of the arena by turns. These are this one's offset and the next one's.
  u32 offset, next_offset;
  Slabs next, later;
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
  const u8* phases;
  Counters* counters;
  Slabs first;  // lies at offset 0
  u32 phase_count;
  u32 table_bytes;
};

struct GridBarrier {
  Counters* counters;
  u32 expected;

  // Comes after a block barrier.
  DEVICE void enter() {
    if (threadIdx.x == KEEPER) signal(&counters->arrivals);
    expected += gridDim.x;
  }

  // Is a block barrier too, and only that in a phase that did not enter.
  DEVICE void leave(bool entered) const {
    while (entered && threadIdx.x == KEEPER && (int)(load_acquire(&counters->arrivals) - expected) < 0) {
    }
    __syncthreads();
  }
};

template <class Shape, class... Others>
DEVICE void run_linear(u32 shape, const Phase& phase, u8* arena, const GridBarrier& barrier) {
  if (shape > 0) {
    if constexpr (sizeof...(Others) > 0) run_linear<Others...>(shape - 1, phase, arena, barrier);
    return;
  }
  auto wait_for_input = [&] {
    phase.next.copy_to(arena + phase.next_offset);
    phase.later.prefetch();
    copy_async_wait<1>();
    barrier.leave(phase.waits);
  };
  u32 first_tile = blockIdx.x * Shape::TILES;
  if (first_tile >= Shape::ROW_TILES) return wait_for_input();
  // A copy, so that it is in registers before the wait.
  LinearArguments op = phase.linear;
  Linear<Shape, ResidentWeights<Shape>>{op, arena + phase.offset, first_tile, 0}.run(wait_for_input);
}

DEVICE void run_phase(const Phase& phase, u8* scratch, u8* arena, const GridBarrier& barrier) {
  if (phase.kind >= FIRST_LINEAR) return run_linear<SHAPE_NAMES>(phase.kind - FIRST_LINEAR, phase, arena, barrier);
  if (phase.kind == ATTEND_STEPS) return attend_all_steps(phase.attend_steps, [&] { barrier.leave(phase.waits); });
  barrier.leave(phase.waits);
  // Both give a row to the same block, so a token needs no grid barrier on its way from one to the other.
  for (u32 row = blockIdx.x; row < phase.embed.batch.size; row += gridDim.x) {
    if (phase.kind == EMBED)
      embed_row(phase.embed, scratch, row, 0, 1);
    else
      sample_row(phase.sample, scratch, row);
    __syncthreads();
  }
}

KERNEL(FUSED_THREADS, 1) fused(FusedArguments stage) {
  u8* scratch = shared_memory();
  u8* table = scratch + SCRATCH_BYTES;
  u8* arena = table + stage.table_bytes;
  GridBarrier barrier = {stage.counters, stage.counters->arrivals_before_launch};
  copy_async(table, stage.phases, stage.table_bytes, FUSED_THREADS);
  stage.first.copy_to(arena);
  copy_async_wait<0>();

  for (u32 index = 0; index < stage.phase_count; ++index) {
    __syncthreads();
    const Phase& phase = ((const Phase*)table)[index];
    if (phase.waits) barrier.enter();
    run_phase(phase, scratch, arena, barrier);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) stage.counters->arrivals_before_launch = barrier.expected;
}
