//! The kernels' source files, embedded so that they are compiled where they run.

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../../kernels/", $name)))),*] };
}

/// Each file's name and text.
pub const FILES: &[(&str, &str)] = embed!["ptx.cuh", "scalars.cuh",];
