//! Compiles kernels at start-up, and keeps the result on disk.
