//! NVRTC and the driver, as far as they can be tried without a GPU.

use std::process::Command;

use moshi_bridge::backend::cuda::device::KernelSource;
use moshi_bridge::backend::cuda::{nvrtc, primitives};

use super::compile;

/// What the program says when asked for a GPU, on a machine as `fake_machine.cpp` describes it.
fn complaint(machine: &str) -> String {
    let library = compile::build("machine", "#include \"fake_machine.cpp\"\n", &[machine], None).unwrap();
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libnvrtc.so"] {
        std::fs::copy(&library, folder.path().join(name)).unwrap();
    }
    let output = Command::new(env!("CARGO_BIN_EXE_moshi-bridge"))
        .args(["bench", "--device", "cuda"])
        .env("LD_LIBRARY_PATH", folder.path())
        .output()
        .unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), complaint.lines().count()), (Some(1), 1), "{complaint}");
    complaint
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux, as CUDA does")]
fn an_unfit_machine_gets_one_line_with_the_cause_and_the_remedy() {
    let machines = [
        ("-DINIT_RESULT=100", "no NVIDIA GPU was found", "--device cpu"),
        ("-DINIT_RESULT=803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "nvidia-smi"),
        ("-DDRIVER=12020", "offers CUDA 12.2", "update it"),
        ("-DCARD=75", "is sm_75", "a newer card"),
        ("-DNVRTC=11", "NVRTC 11.0 is older", "pip install"),
        ("-DNVRTC=14", "too new for this driver", "install NVRTC 13"),
    ];
    for (machine, cause, remedy) in machines {
        let complaint = complaint(machine);
        assert!(complaint.contains(cause) && complaint.contains(remedy), "{machine}: {complaint}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_gives_machine_code_and_a_report() {
    let [older, newer] = [80, 90].map(|architecture| nvrtc::compile(&primitives::source(), architecture).unwrap());
    assert!(older.cubin.starts_with(b"\x7fELF") && older.cubin != newer.cubin);
    assert!((16..=64).contains(&newer.report.registers), "{:?}", newer.report);
    assert_eq!((newer.report.spill_bytes, newer.report.stack_bytes), (0, 0));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_explains_a_failure_in_one_line() {
    let failure = |source, architecture| nvrtc::compile(&source, architecture).err().unwrap().to_string();
    assert!(failure(primitives::source(), 999).contains("install a newer CUDA toolkit"));
    let broken = failure(KernelSource { name: "primitives", defines: vec![("lane_mask", "1, 2".into())] }, 80);
    assert!(broken.contains("primitives.cu(") && !broken.contains('\n'), "{broken}");
}
