// fused: a whole stage in one launch, which is how the depth loop runs: 8 steps of 6 layers, and their sampling.
//
// One block stays on each multiprocessor and walks a table of phases, each the same code as the op's own kernel, with
// a grid barrier between dependent phases. Limited by that chain, so the waits are put to use: the next product's
// weights go to shared memory meanwhile, and those of the one after it to L2.
// VARIANTS is the list of `Linear<...>` that the phases name.
#include "attend_steps.cuh"
#include "embed.cuh"
#include "linear.cuh"
#include "sample.cuh"

enum Kind : u32 { NOTHING, EMBED, SAMPLE, ATTEND_STEPS, FIRST_LINEAR };
constexpr int SCRATCH_BYTES = 256;  // for embed and sample

struct Phase {
  u32 kind;          // FIRST_LINEAR + i is the i-th variant
  u32 grid_barrier;  // whether the next phase reads what other blocks wrote
  u32 next_linear;   // a phase whose weights start to load after this one, or 0
  u32 ahead_bytes;
  const u8* ahead;  // weights to bring to L2 after this phase
  union {
    EmbedArguments embed;
    SampleArguments sample;
    AttendStepsArguments attend_steps;
    LinearArguments linear;
  };
};
static_assert(sizeof(Phase) == PHASE_BYTES, "`fused.rs` lays a phase out differently");

struct FusedArguments {
  const uint4* phases;
  u32* arrivals;
  u32 phase_count;
  u32 table_bytes;
};

// Each round of arrivals adds up to 2^31, so the counter's top bit flips when the last block is in, and it never
// needs a reset.
struct GridBarrier {
  u32* arrivals;
  u32 ticket;

  // Comes after a block barrier.
  DEVICE void enter() {
    if (threadIdx.x == 0) ticket = arrive(arrivals, blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1);
  }

  DEVICE void leave() const {
    if (threadIdx.x == 0) {
      while (((load_acquire(arrivals) ^ ticket) & 0x80000000u) == 0) {
      }
    }
    __syncthreads();
  }
};

// Starts this block's first group of tiles or, if that is done, finishes all of its groups.
template <bool STARTED, class Variant, class... Others>
DEVICE void advance_linear(u32 variant, const LinearArguments& op, u8* memory) {
  if (variant > 0) {
    if constexpr (sizeof...(Others) > 0) advance_linear<STARTED, Others...>(variant - 1, op, memory);
    return;
  }
  Variant product = {op, memory, blockIdx.x * Variant::BLOCK_TILES, 0};
  while (product.first_tile < op.matrix.tiles) {
    if (STARTED) {
      product.finish();
      product.first_tile += gridDim.x * Variant::BLOCK_TILES;
      if (product.first_tile >= op.matrix.tiles) return;
      __syncthreads();
    }
    product.start();
    if (!STARTED) return;
  }
}

DEVICE void run_phase(const Phase& phase, u8* scratch, u8* weights) {
  if (phase.kind >= FIRST_LINEAR) {
    advance_linear<true, VARIANTS>(phase.kind - FIRST_LINEAR, phase.linear, weights);
  } else if (phase.kind == ATTEND_STEPS) {
    attend_all_steps(phase.attend_steps);
  } else if (phase.kind != NOTHING) {
    // Both give a row to the same block, so a token needs no grid barrier on its way from one to the other.
    for (u32 row = blockIdx.x; row < phase.embed.batch.size; row += gridDim.x) {
      if (phase.kind == EMBED) embed_row(phase.embed, scratch, row, 0, 1);
      else sample_row(phase.sample, scratch, row);
      __syncthreads();
    }
  }
}

DEVICE void prefetch_share(const u8* bytes, u32 length) {
  u32 share = (length / 16 + gridDim.x - 1) / gridDim.x * 16, start = blockIdx.x * share;
  if (threadIdx.x == blockDim.x - 1 && start < length) prefetch_l2(bytes + start, min(share, length - start));
}

KERNEL(THREADS, 1) fused(FusedArguments stage) {
  u8* scratch = shared_memory();
  uint4* table = (uint4*)(scratch + SCRATCH_BYTES);
  u8* weights = (u8*)table + stage.table_bytes;
  for (u32 i = threadIdx.x; i < stage.table_bytes / 16; i += blockDim.x) table[i] = stage.phases[i];
  __syncthreads();

  const Phase* phases = (const Phase*)table;
  GridBarrier barrier = {stage.arrivals, 0};
  for (u32 index = 0; index < stage.phase_count; ++index) {
    const Phase& phase = phases[index];
    run_phase(phase, scratch, weights);
    __syncthreads();
    if (phase.grid_barrier) barrier.enter();
    if (phase.next_linear) {
      const Phase& next = phases[phase.next_linear];
      advance_linear<false, VARIANTS>(next.kind - FIRST_LINEAR, next.linear, weights);
    }
    if (phase.ahead) prefetch_share(phase.ahead, phase.ahead_bytes);
    if (phase.grid_barrier) barrier.leave();
  }
}
