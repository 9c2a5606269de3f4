// The part of CUDA C++ that kernels use, for a host compiler. It includes no standard header, as under NVRTC.
#pragma once
#include "runtime.h"

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))

#define VECTOR_TYPES(name, T)                                         \
  struct alignas(8) name##2 { T x, y; };                              \
  struct alignas(16) name##4 { T x, y, z, w; };                       \
  __forceinline__ name##2 make_##name##2(T x, T y) { return {x, y}; } \
  __forceinline__ name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(float, float)
VECTOR_TYPES(uint, u32)
VECTOR_TYPES(int, int)
#undef VECTOR_TYPES

namespace emulator {

struct Line {
  u32 x;
};
struct Grid {
  u32 x, y, z;
};

// Describes the kernel to the runtime. The tests end each variant with `EMULATE(name)`.
template <auto KERNEL, class Arguments>
__attribute__((no_sanitize("thread"))) void run(const void* arguments) {
  KERNEL(*static_cast<const Arguments*>(arguments));
}

template <auto KERNEL, class Arguments>
constexpr Kernel describe(void (*)(Arguments), u32 max_threads, u32 min_blocks) {
  return {run<KERNEL, Arguments>, sizeof(Arguments), max_threads, min_blocks};
}

}  // namespace emulator

#define EMULATE(name) \
  EXPORT const emulator::Kernel emulator_kernel = emulator::describe<name>(name, LAUNCH_BOUNDS[0], LAUNCH_BOUNDS[1]);

#define EACH_AXIS(get) (emulator::Grid{emulator::get(0), emulator::get(1), emulator::get(2)})
#define threadIdx (emulator::Line{emulator::emulator_thread_index()})
#define blockDim (emulator::Line{emulator::emulator_block_threads()})
#define blockIdx EACH_AXIS(emulator_block_index)
#define gridDim EACH_AXIS(emulator_grid_blocks)

__forceinline__ void __syncthreads(int line = __builtin_LINE()) { emulator::emulator_sync_block(line); }
__forceinline__ void __syncwarp(int line = __builtin_LINE()) { emulator::emulator_sync_warp(line); }

__forceinline__ u32 __float_as_uint(float x) { return emulator::bit_cast<u32>(x); }
__forceinline__ int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
__forceinline__ float __uint_as_float(u32 x) { return emulator::bit_cast<float>(x); }
__forceinline__ float __int_as_float(int x) { return emulator::bit_cast<float>(x); }

// cvt.rni.s32.f32 saturates, and turns NaN into 0.
__forceinline__ int __float2int_rn(float x) {
  if (x != x) return 0;
  return x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : (int)__builtin_rintf(x);
}

extern "C" {
float expf(float) noexcept;
float exp2f(float) noexcept;
float expm1f(float) noexcept;
float logf(float) noexcept;
float log2f(float) noexcept;
float erff(float) noexcept;
float tanhf(float) noexcept;
float sqrtf(float) noexcept;
float fabsf(float) noexcept;
float floorf(float) noexcept;
float rintf(float) noexcept;
float fmaf(float, float, float) noexcept;
}

// These are approximate on a GPU, and exact here. The C library has some of their names for itself.
#define __expf expf
#define __logf logf
#define __sincosf sine_and_cosine
__forceinline__ void sine_and_cosine(float x, float* sine, float* cosine) {
  *sine = __builtin_sinf(x);
  *cosine = __builtin_cosf(x);
}
__forceinline__ float __fdividef(float x, float y) { return x / y; }
__forceinline__ float rsqrtf(float x) { return 1.0f / sqrtf(x); }

// A NaN loses to a number.
__forceinline__ float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
__forceinline__ float fminf(float a, float b) { return a < b || b != b ? a : b; }
__forceinline__ float max(float a, float b) { return fmaxf(a, b); }
__forceinline__ float min(float a, float b) { return fminf(a, b); }

// As in CUDA, a signed and an unsigned operand compare as unsigned.
template <class A, class B, class Common = decltype(A() + B())>
__forceinline__ Common max(A a, B b) {
  return (Common)a > (Common)b ? a : b;
}
template <class A, class B, class Common = decltype(A() + B())>
__forceinline__ Common min(A a, B b) {
  return (Common)a < (Common)b ? a : b;
}
