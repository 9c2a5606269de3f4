// The grid is (rows, parts of a row).
#include "embed.cuh"

KERNEL(256, 1) embed(EmbedArguments op) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  embed_row(op, shared_memory(), blockIdx.x, blockIdx.y, gridDim.y);
}
