// reverse: each block reverses its own 128 float4s, through shared memory. The emulator's tests break it in many ways.
#include "ptx.cuh"

struct Arguments {
  const float4* input;
  float4* output;
};

constexpr int THREADS = 128;

KERNEL(THREADS, 2) reverse(Arguments arguments) {
  float4* staged = (float4*)shared_memory();
  u32 thread = threadIdx.x, index = blockIdx.x * THREADS + thread;
  wait_for_earlier_kernels();
  copy_async_16(&staged[thread], &arguments.input[index], evict_first_policy());
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();
  // The two halves of the mirror image: across warps, then across lanes.
  float4 value = staged[thread ^ (THREADS - WARP)];
  float parts[4] = {value.x, value.y, value.z, value.w};
  for (int i = 0; i < 4; i++) parts[i] = __uint_as_float(shuffle_xor(__float_as_uint(parts[i]), WARP - 1));
  arguments.output[index] = make_float4(parts[0], parts[1], parts[2], parts[3]);
}
