// relay: each block writes its number, waits for all the others, and then reads its neighbour's.
#include "ptx.cuh"

struct Arguments {
  u32* arrivals;
  // [2, blocks]: what each block wrote, and what it read.
  u32* numbers;
};

KERNEL(64, 2) relay(Arguments arguments) {
  if (threadIdx.x == 0) {
    arguments.numbers[blockIdx.x] = blockIdx.x;
    arrive(arguments.arrivals, 1);
    while (load_acquire(arguments.arrivals) < gridDim.x) {
    }
  }
  __syncthreads();
  if (threadIdx.x == 63) arguments.numbers[gridDim.x + blockIdx.x] = arguments.numbers[(blockIdx.x + 1) % gridDim.x];
}
