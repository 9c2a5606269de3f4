//! One binary, so that the tests link once.

mod calls;
mod cpu;
mod emulator;
mod kernels;
mod model;
