// The emulator's replacement for ../ptx.cuh, which says what each primitive means.
#pragma once
#include "builtins.h"

#define DEVICE __device__ __forceinline__
#define KERNEL(max_threads, min_blocks)                          \
  constexpr u32 LAUNCH_BOUNDS[] = {(max_threads), (min_blocks)}; \
  static void

DEVICE u8* shared_memory() { return emulator::emulator_shared_memory(); }

// ---- Memory ----

DEVICE u64 evict_first_policy() { return 0; }

DEVICE void copy_async_16(void* shared, const void* global, u64) { emulator::emulator_copy_async(shared, global, 16); }

DEVICE void copy_async_commit() { emulator::emulator_copy_async_commit(); }

template <int PENDING>
DEVICE void copy_async_wait() {
  emulator::emulator_copy_async_wait(PENDING);
}

DEVICE uint4 load_once_16(const void* global, u64) {
  return emulator::bit_cast<uint4>(emulator::emulator_load_global(global));
}

DEVICE void prefetch_l2(const void* global, u32 bytes) { emulator::emulator_prefetch(global, bytes); }

// ---- Between blocks and kernels ----

DEVICE u32 arrive(u32* counter, u32 amount) { return emulator::emulator_arrive(counter, amount); }

template <class T>
DEVICE T* in_global(T* pointer) {
  return pointer;
}

DEVICE u8* copy_target(u8* shared) { return shared; }

DEVICE void signal(u32* counter) { arrive(counter, 1); }

DEVICE u32 load_acquire(const u32* counter) { return emulator::emulator_load_acquire(counter); }

// The emulator assumes the worst: that every kernel has said so at its start.
DEVICE void let_next_kernel_start() {}

DEVICE void wait_for_earlier_kernels() { emulator::emulator_wait_for_earlier_kernels(); }

// ---- Within a warp ----

DEVICE u32 shuffle_xor(u32 value, int lane_mask, int line = __builtin_LINE()) {
  return emulator::emulator_shuffle(value, threadIdx.x ^ lane_mask, line);
}

namespace emulator {

template <auto INSTRUCTION, class Sum>
DEVICE void mma(Sum (&d)[4], uint4 a, uint2 b, int line) {
  typedef Sum Sums __attribute__((vector_size(16)));
  Sums c = {d[0], d[1], d[2], d[3]};
  c = (Sums)INSTRUCTION((Registers)c, Registers{a.x, a.y, a.z, a.w}, b.x, b.y, line);
  d[0] = c[0], d[1] = c[1], d[2] = c[2], d[3] = c[3];
}

}  // namespace emulator

DEVICE void mma_bf16(float (&d)[4], uint4 a, uint2 b, int line = __builtin_LINE()) {
  emulator::mma<emulator::emulator_mma_bf16>(d, a, b, line);
}

DEVICE void mma_f16(float (&d)[4], uint4 a, uint2 b, int line = __builtin_LINE()) {
  emulator::mma<emulator::emulator_mma_f16>(d, a, b, line);
}

DEVICE void mma_u8_s8(int (&d)[4], uint4 a, uint2 b, int line = __builtin_LINE()) {
  emulator::mma<emulator::emulator_mma_u8_s8>(d, a, b, line);
}

// ---- Pairs of 16-bit floats ----

DEVICE u32 pack_bf16(float low, float high) { return emulator::emulator_pack_bf16(low, high); }

DEVICE u32 pack_f16(float low, float high) { return emulator::emulator_pack_f16(low, high); }

DEVICE float f16_to_float(u16 bits) { return emulator::emulator_f16_to_float(bits); }

DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) { return emulator::emulator_fma_bf16(a, b, c); }

DEVICE u32 scale_and_offset_bf16(u32 pair, u32 line) {
  return fma_bf16(pair, (line & 0xffff) * 0x10001, (line >> 16) * 0x10001);
}

DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }
