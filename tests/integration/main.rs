//! One binary, so that the tests link once.

mod calls;
mod cpu;
mod emulator;
mod hearing;
mod kernels;
mod model;
