// 16-bit floats and the tensor cores' arithmetic, as the PTX manual defines them.
#pragma once
#include <cmath>
#include <cstdint>

#include "runtime.h"

namespace emulator {

// The only NaN that an instruction with a 16-bit result gives.
constexpr u32 NAN_16 = 0x7fff;

// Drops the low bits, rounding to nearest and ties to even.
template <int DROPPED, class Bits>
Bits round_off(Bits bits) {
  return (bits + ((1 << (DROPPED - 1)) - 1) + (bits >> DROPPED & 1)) >> DROPPED;
}

inline float from_bf16(u32 bits) { return bit_cast<float>(bits << 16); }

inline u32 to_bf16(float value) { return value != value ? NAN_16 : round_off<16>(bit_cast<u32>(value)); }

inline float from_f16(u32 bits) {
  u32 size = bits & 0x7fff;
  // Masks, not branches, so that a whole fragment converts at once.
  u32 is_subnormal = -u32(size < 0x400), is_not_finite = -u32(size >= 0x7c00);
  u32 subnormal = bit_cast<u32>(float(int(size)) * 0x1p-24f);
  u32 normal = ((size << 13) + ((127 - 15) << 23)) | (is_not_finite & 0x7f800000);
  return bit_cast<float>((bits & 0x8000) << 16 | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

inline u32 to_f16(float value) {
  if (value != value) return NAN_16;
  u32 sign = bit_cast<u32>(value) >> 16 & 0x8000;
  float size = std::fabs(value);
  if (size >= 65520.0f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | u32(std::rint(size * 0x1p24f));
  return sign | round_off<13>(bit_cast<u32>(size) - ((127 - 15) << 23));
}

// a * b + c on the low halves, rounded once.
inline u32 fused_bf16(u32 a, u32 b, u32 c) {
  double product = double(from_bf16(a)) * from_bf16(b), addend = from_bf16(c);
  float sum = float(product + addend);
  // Rounding twice goes wrong only if the first rounding lands on a tie; then what it lost breaks the tie.
  if (std::isfinite(sum) && (bit_cast<u32>(sum) & 0xffff) == 0x8000) {
    double lost = std::fabs(product) > std::fabs(addend) ? (product - sum) + addend : (addend - sum) + product;
    if (lost != 0) sum = std::nextafter(sum, lost > 0 ? INFINITY : -INFINITY);
  }
  return to_bf16(sum);
}

__attribute__((noinline, cold)) inline u32 fused_bf16_by_halves(u32 a, u32 b, u32 c) {
  return fused_bf16(a, b, c) | fused_bf16(a >> 16, b >> 16, c >> 16) << 16;
}

// The same, but quick when the sums are exact as floats, as they are in dequantising.
inline u32 fused_bf16_pair(u32 a, u32 b, u32 c) {
  typedef float Floats __attribute__((vector_size(16)));
  typedef u64 Pairs __attribute__((vector_size(16)));
  typedef u16 Halves __attribute__((vector_size(16)));
  auto widen = [](u32 pair) {
    Halves halves = (Halves)Registers{pair};
    return (Floats)Halves{halves[7], halves[0], halves[7], halves[1], halves[7], halves[7], halves[7], halves[7]};
  };
  Floats product = widen(a) * widen(b), addend = widen(c), sum = product + addend;
  auto product_is_exact = (((Registers)product & 0x7f800000) != 0) | (product == 0);
  auto is_exact = product_is_exact & (sum - product == addend) & (sum - addend == product);
  if (((Pairs)is_exact)[0] != ~0ull) return fused_bf16_by_halves(a, b, c);
  u64 rounded = ((Pairs)round_off<16>((Registers)sum))[0];
  return u32(rounded | rounded >> 16);
}

// The formats of mma: how many elements a register holds, the first in its lowest bits, and what each is worth.
struct Bf16 {
  using Sum = float;
  static constexpr int PACKED = 2;
  static float a(u32 word, int i) { return from_bf16(word >> 16 * i); }
  static float b(u32 word, int i) { return a(word, i); }
};

struct F16 {
  using Sum = float;
  static constexpr int PACKED = 2;
  static float a(u32 word, int i) { return from_f16(word >> 16 * i); }
  static float b(u32 word, int i) { return a(word, i); }
};

// The sum wraps, as it does without .satfinite.
struct U8S8 {
  using Sum = u32;
  static constexpr int PACKED = 4;
  static u32 a(u32 word, int i) { return uint8_t(word >> 8 * i); }
  static u32 b(u32 word, int i) { return int8_t(word >> 8 * i); }
};

// The operands of one mma.m16n8k16 (or k32, for bytes). Along k they are counted in registers, which makes the two
// shapes' fragments alike: see "Matrix Fragments for mma.m16n8k16" and "... m16n8k32" in the PTX manual.
struct alignas(64) Tiles {
  u32 a[16][8], b[8][8], c[16][8], d[16][8];

  void put(u32 lane, Registers c_fragment, Registers a_fragment, u32 b0, u32 b1) {
    u32 group = lane / 4, member = lane % 4;
    for (int i = 0; i < 4; i++) a[group + i % 2 * 8][member + i / 2 * 4] = a_fragment[i];
    b[member][group] = b0;
    b[member + 4][group] = b1;
    for (int i = 0; i < 4; i++) c[group + i / 2 * 8][member * 2 + i % 2] = c_fragment[i];
  }

  Registers take(u32 lane) const {
    const u32 *upper = &d[lane / 4][lane % 4 * 2], *lower = &d[lane / 4 + 8][lane % 4 * 2];
    return Registers{upper[0], upper[1], lower[0], lower[1]};
  }

  // Sums round to nearest here; a tensor core keeps a few more bits and truncates.
  template <class Format>
  __attribute__((noinline)) void multiply() {
    using Sum = typename Format::Sum;
    typedef Sum Row __attribute__((vector_size(8 * sizeof(Sum))));
    Row sums[16];
    __builtin_memcpy(sums, c, sizeof c);
    for (int i = 0; i < Format::PACKED; i++) {
      alignas(64) Sum left[16][8], right[8][8];
      for (int row = 0; row < 16; row++)
        for (int k = 0; k < 8; k++) left[row][k] = Format::a(a[row][k], i);
      for (int k = 0; k < 8; k++)
        for (int column = 0; column < 8; column++) right[k][column] = Format::b(b[k][column], i);
      Row right_rows[8];
      __builtin_memcpy(right_rows, right, sizeof right);
      for (int row = 0; row < 16; row++)
        for (int k = 0; k < 8; k++) sums[row] += left[row][k] * right_rows[k];
    }
    __builtin_memcpy(d, sums, sizeof d);
  }
};

}  // namespace emulator
