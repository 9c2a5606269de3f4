// The grid is the rows.
#include "sample.cuh"

KERNEL(1024, 1) sample(SampleArguments op) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  sample_row(op, shared_memory(), blockIdx.x);
}
