// One matrix product. VARIANT is a `Linear<...>`; the grid is (groups of tiles, groups of tokens).
#include "linear.cuh"

KERNEL(THREADS, RESIDENT_BLOCKS) linear(LinearArguments op) {
  VARIANT product = {op, shared_memory(), blockIdx.x * VARIANT::BLOCK_TILES, blockIdx.y * VARIANT::BLOCK_TOKENS};
  product.start();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  product.finish();
  if (VARIANT::KEEPS_HISTORY) save_history(op.input);
}
