//! Where results that are slow to make are kept between runs.

use std::path::PathBuf;

/// A folder under `MOSHI_BRIDGE_CACHE`, or under the user's cache folder. It may not exist yet.
pub fn folder(name: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os("MOSHI_BRIDGE_CACHE").map(PathBuf::from);
    Some(chosen.or_else(|| Some(dirs::cache_dir()?.join("moshi-bridge")))?.join(name))
}
