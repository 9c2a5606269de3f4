// primitives: runs each arithmetic primitive of ptx.cuh alone, so that a GPU and the emulator can be compared.
//
// A thread reads one `Operands` and writes one `Results`, which src/backend/cuda/primitives.rs fills and names.
#include "ptx.cuh"

template <class Sum>
struct Fragments {
  uint4 a;
  uint2 b;
  Sum c[4];
  u32 padding[2];
};

struct Operands {
  Fragments<float> bf16, f16;
  Fragments<int> bytes;
  float to_pack[2];
  float to_round;
  u32 f16_bits;
  u32 pairs[3];
  u32 lane_mask;
};

struct Results {
  float mma_bf16[4], mma_f16[4];
  int mma_u8_s8[4];
  u32 pack_bf16, pack_f16;
  float f16_to_float;
  int float_to_int;
  u32 fma_bf16, scale_and_offset_bf16, mask_and_set, shuffle_xor;
};

struct PrimitivesArguments {
  const Operands* operands;
  Results* results;
};

KERNEL(WARP, 1) primitives(PrimitivesArguments arguments) {
  u32 index = blockIdx.x * WARP + threadIdx.x;
  Operands in = arguments.operands[index];
  Results out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    out.mma_bf16[i] = in.bf16.c[i];
    out.mma_f16[i] = in.f16.c[i];
    out.mma_u8_s8[i] = in.bytes.c[i];
  }
  mma_bf16(out.mma_bf16, in.bf16.a, in.bf16.b);
  mma_f16(out.mma_f16, in.f16.a, in.f16.b);
  mma_u8_s8(out.mma_u8_s8, in.bytes.a, in.bytes.b);
  out.pack_bf16 = pack_bf16(in.to_pack[0], in.to_pack[1]);
  out.pack_f16 = pack_f16(in.to_pack[0], in.to_pack[1]);
  out.f16_to_float = f16_to_float((u16)in.f16_bits);
  out.float_to_int = __float2int_rn(in.to_round);
  out.fma_bf16 = fma_bf16(in.pairs[0], in.pairs[1], in.pairs[2]);
  out.scale_and_offset_bf16 = scale_and_offset_bf16(in.pairs[0], in.pairs[1]);
  out.mask_and_set = mask_and_set(in.pairs[0], in.pairs[1], in.pairs[2]);
  out.shuffle_xor = shuffle_xor(in.pairs[0], in.lane_mask);
  arguments.results[index] = out;
}
