//! Builds the runtime and the kernels as shared libraries, with `$CXX` or `c++`, and keeps them between runs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use moshi_bridge::backend::cuda::device::KernelSource;
use moshi_bridge::backend::cuda::nvrtc;
use sha2::{Digest, Sha256};

use super::Edit;

/// Where a file is looked for, in order, so that the emulator's `ptx.cuh` hides the real one.
const FOLDERS: [&str; 4] = ["kernels/emulator", "kernels/emulator/runtime", "kernels/emulator/tests", "kernels"];
const COMMON_FLAGS: &str = "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-math-errno -fno-exceptions";
/// The sanitizers only insert calls, which `runtime/access.h` answers; `-nodefaultlibs` leaves their libraries out.
const KERNEL_FLAGS: &str = "-O1 -g1 -fno-plt -fsanitize=thread,alignment,bounds -nodefaultlibs -lm -lc";

/// The runtime library, which every kernel links to.
pub static RUNTIME: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut flags = vec!["-O3", "-ffp-contract=fast", "-ldl"];
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        flags.extend(["-mavx2", "-mfma"]);
    }
    build("runtime", "#include \"runtime.cpp\"\n", &flags, None).expect("the emulator's runtime compiles")
});

pub fn kernel(source: &KernelSource, architecture: u32, edit: Option<Edit>) -> Result<PathBuf> {
    let name = source.name;
    let variant = nvrtc::main_file(source);
    let main = format!("#define __CUDA_ARCH__ {architecture}0\n#include \"ptx.cuh\"\n{variant}EMULATE({name})\n");
    let mut flags = vec![RUNTIME.to_str().context("the build folder's name is not UTF-8")?];
    flags.extend(KERNEL_FLAGS.split(' '));
    build(name, &main, &flags, edit)
}

/// Compiles `main` in a folder that is named for all that goes into the library, and holds those sources.
pub fn build(name: &str, main: &str, flags: &[&str], edit: Option<Edit>) -> Result<PathBuf> {
    let mut files = BTreeMap::from([("main.cpp".to_owned(), main.to_owned())]);
    gather_includes(main, edit, &mut files)?;
    let compiler = std::env::var("CXX").unwrap_or_else(|_| "c++".into());
    let hash = Sha256::digest(format!("{compiler} {COMMON_FLAGS} {flags:?} {files:?}"));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("emulator/{name}-{}", hex::encode(&hash[..10])));
    let library = folder.join("library.so");

    // Tests in other threads and processes often want the same library at the same time.
    fs::create_dir_all(&folder)?;
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    if library.exists() {
        return Ok(library);
    }
    for (name, text) in &files {
        fs::write(folder.join(name), text)?;
    }
    let output = Command::new(&compiler)
        .current_dir(&folder)
        .args(COMMON_FLAGS.split(' '))
        .args(["-shared", "-o", "unfinished.so", "main.cpp"])
        .args(flags)
        .output()
        .with_context(|| format!("cannot run {compiler}; install a C++ compiler, or name one in CXX"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::rename(folder.join("unfinished.so"), &library)?;
    Ok(library)
}

/// Adds the files that `text` includes, and those that they do. A change to one kernel then rebuilds no other.
fn gather_includes(text: &str, edit: Option<Edit>, files: &mut BTreeMap<String, String>) -> Result<()> {
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()) {
        if files.contains_key(name) {
            continue;
        }
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let path = FOLDERS.iter().map(|folder| root.join(folder).join(name)).find(|path| path.exists());
        let mut included = fs::read_to_string(path.with_context(|| format!("there is no kernels/{name}"))?)?;
        if let Some(Edit { from, to, .. }) = edit.filter(|edit| edit.file == name) {
            // A panic, because the tests that edit a kernel expect errors.
            assert!(included.contains(from), "{name} does not contain {from:?}");
            included = included.replace(from, to);
        }
        files.insert(name.to_owned(), included.clone());
        gather_includes(&included, edit, files)?;
    }
    Ok(())
}
