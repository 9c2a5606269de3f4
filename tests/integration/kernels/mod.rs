//! The CUDA kernels against the CPU back end.
