//! Runs each primitive of `ptx.cuh` alone, so that a GPU and the emulator can be compared.
