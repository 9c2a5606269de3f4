// Every line of inline PTX, as named primitives. The emulator replaces this header and nothing else.
//
// Beyond it, kernels use only: threadIdx.x, blockIdx, blockDim.x, gridDim, __syncthreads, __syncwarp, the vector
// types with their make_ functions, min, max, the bit casts between float and integers, and float maths.
#pragma once
#include "scalars.cuh"

#define DEVICE __device__ __forceinline__
#define KERNEL(max_threads, min_blocks) extern "C" __global__ void __launch_bounds__(max_threads, min_blocks)

// The block's dynamic shared memory; there is no static kind.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(128) u8 block_memory[];
  return block_memory;
}

// ---- Memory ----

// Says that a pointer read from memory is to global memory, which the compiler cannot tell.
template <class T>
DEVICE T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Marks lines that are read once, so that they leave L2 first.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// The same pointer, for `copy_async_16` at constant offsets; the whole warp calls it. If ptxas 13.0 can see a uniform
// part in a copy's target, it encodes the copy with its cache hint as an illegal instruction on sm_90.
DEVICE u8* copy_target(u8* shared) {
  u32 address = (u32)__cvta_generic_to_shared(shared);
  return (u8*)__cvta_shared_to_generic(__shfl_sync(0xffffffffu, address, threadIdx.x % WARP));
}

// Starts a 16-byte copy from global to shared memory. It has landed only after a wait covers its group.
DEVICE void copy_async_16(void* shared, const void* global, u64 policy) {
  u32 target = (u32)__cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(target), "l"(global), "l"(policy)
               : "memory");
}

// Closes this thread's current group of copies, which may be empty.
DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's latest groups are in flight.
template <int PENDING>
DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A 16-byte load that leaves nothing in L1.
DEVICE uint4 load_once_16(const void* global, u64 policy) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global), "l"(policy));
  return v;
}

// Asks for `bytes` to be brought to L2. The address and the size are multiples of 16. One thread calls it.
DEVICE void prefetch_l2(const void* global, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#else
  for (u32 at = 0; at < bytes; at += 128) asm volatile("prefetch.global.L2 [%0];" ::"l"((const u8*)global + at));
#endif
}

// ---- Between blocks and kernels ----

// Adds to a counter and gives its old value. Publishes earlier writes, and sees those of earlier arrivals.
DEVICE u32 arrive(u32* counter, u32 amount) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(amount) : "memory");
  return old;
}

// Adds one and publishes earlier writes, with no answer to wait for.
DEVICE void signal(u32* counter) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory"); }

// Reads a counter that other blocks are changing, and sees what they published.
DEVICE u32 load_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Programmatic dependent launch, from sm_90: the next kernel may start once every block has said so...
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ...and here it waits for the one before it to finish.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Within a warp; all 32 lanes take part ----

DEVICE u32 shuffle_xor(u32 value, int lane_mask) { return __shfl_xor_sync(0xffffffffu, value, lane_mask); }

// d += a * b, with a 16x16 and b 16x8.
DEVICE void mma_bf16(float (&d)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

DEVICE void mma_f16(float (&d)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// d += a * b, with a 16x32 of unsigned bytes and b 32x8 of signed bytes.
DEVICE void mma_u8_s8(int (&d)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// ---- Pairs of 16-bit floats in a word, the first in the low half ----

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// a * b + c on each half, rounded once.
DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Each half of `pair` times the low half of `line`, plus the high half of `line`, rounded once.
DEVICE u32 scale_and_offset_bf16(u32 pair, u32 line) {
  u32 d;
  asm("{ .reg .b16 low, high; .reg .b32 scale, offset;\n"
      "  mov.b32 {low, high}, %2; mov.b32 scale, {low, low}; mov.b32 offset, {high, high};\n"
      "  fma.rn.bf16x2 %0, %1, scale, offset; }"
      : "=r"(d)
      : "r"(pair), "r"(line));
  return d;
}

// (word & mask) | bits, in one instruction.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(word), "r"(mask), "r"(bits));
  return d;
}
