// One matrix product. SHAPES defines Shape0, and the grid is (groups of tiles, groups of tokens).
#include "linear.cuh"

SHAPES

KERNEL(Shape0::WARPS* WARP, 1) linear(LinearArguments op) {
  u32 first_tile = blockIdx.x * Shape0::TILES, first_token = blockIdx.y * 8 * Shape0::TOKEN_TILES;
  Linear<Shape0>{op, shared_memory(), first_tile, first_token}.run([] {
    wait_for_earlier_kernels();
    let_next_kernel_start();
  });
  Signal<Shape0>::save_history(op.input);
}
