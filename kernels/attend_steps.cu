#include "attend_steps.cuh"

KERNEL(128, 1) attend_steps(AttendStepsArguments op) {
  let_next_kernel_start();
  attend_all_steps(op, [] { wait_for_earlier_kernels(); });
}
