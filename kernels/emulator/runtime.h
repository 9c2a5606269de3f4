// What the emulator's runtime offers to a kernel, and what it needs to know of one.
//
// A kernel is compiled with a call before each access to memory, and the runtime is not. So everything crosses by
// value, and whatever is slow or touches the runtime's own state lives on the far side.
#pragma once
#include "scalars.cuh"

#define EXPORT extern "C" __attribute__((visibility("default")))
// Depends only on its arguments and on which thread calls it, so the compiler may hoist it.
#define EXPORT_PURE EXPORT __attribute__((const))

namespace emulator {

// Four 32-bit registers, of floats or of integers.
typedef u32 Registers __attribute__((vector_size(16)));

struct Kernel {
  void (*run)(const void* arguments);
  u32 argument_bytes, max_threads, min_blocks;
};

EXPORT_PURE u32 emulator_thread_index();
EXPORT_PURE u32 emulator_block_threads();
EXPORT_PURE u32 emulator_block_index(int axis);
EXPORT_PURE u32 emulator_grid_blocks(int axis);
EXPORT_PURE u8* emulator_shared_memory();

// `line` is the caller's line of source: threads that meet must all come from the same one.
EXPORT void emulator_sync_block(int line);
EXPORT void emulator_sync_warp(int line);
EXPORT u32 emulator_shuffle(u32 value, u32 source_lane, int line);
EXPORT Registers emulator_mma_bf16(Registers c, Registers a, u32 b0, u32 b1, int line);
EXPORT Registers emulator_mma_f16(Registers c, Registers a, u32 b0, u32 b1, int line);
EXPORT Registers emulator_mma_u8_s8(Registers c, Registers a, u32 b0, u32 b1, int line);

EXPORT void emulator_copy_async(void* shared, const void* global, u32 bytes);
EXPORT void emulator_copy_async_commit();
EXPORT void emulator_copy_async_wait(u32 pending);
EXPORT Registers emulator_load_global(const void* global);
EXPORT void emulator_prefetch(const void* global, u32 bytes);
EXPORT u32 emulator_arrive(u32* counter, u32 amount);
EXPORT u32 emulator_load_acquire(const u32* counter);
EXPORT void emulator_wait_for_earlier_kernels();

EXPORT_PURE u32 emulator_pack_bf16(float low, float high);
EXPORT_PURE u32 emulator_pack_f16(float low, float high);
EXPORT_PURE float emulator_f16_to_float(u16 bits);
EXPORT_PURE u32 emulator_fma_bf16(u32 a, u32 b, u32 c);

template <class To, class From>
__attribute__((always_inline)) inline To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace emulator
