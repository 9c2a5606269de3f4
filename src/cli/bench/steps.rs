//! Step time by batch size.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Arguments;
use crate::backend::Profile;
use crate::cli::spread::Spread;
use crate::engine::model::{CallSetup, Model, Step};

const USUAL_BATCHES: [usize; 6] = [1, 2, 4, 8, 16, 32];
const FEWEST_STEPS: usize = 5;
const MOST_STEPS: usize = 1000;

#[derive(serde::Serialize)]
struct Report {
    model: String,
    calls: usize,
    steps: usize,
    step_ms: Spread,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Profile>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut model = arguments.load(USUAL_BATCHES[USUAL_BATCHES.len() - 1])?;
    let mut batches = arguments.calls();
    if batches.is_empty() {
        batches.extend(USUAL_BATCHES.iter().filter(|&&calls| calls <= model.slots()));
    }
    if !arguments.json {
        println!("{:>6} {:>10} {:>10} {:>12} {:>6}", "calls", "p50 ms", "p99 ms", "ms per call", "steps");
    }
    let mut profiles = Vec::new();
    for calls in batches {
        let times = time_steps(model.as_mut(), calls, arguments)?;
        let (steps, step_ms) = (times.len(), Spread::of(times).expect("some steps were timed"));
        // A larger batch is several passes, each like one of the largest size.
        let rows = calls.min(model.max_batch());
        let profile = arguments.kernels.then(|| model.profile_full_step(rows)).transpose()?;
        if arguments.json {
            println!("{}", serde_json::to_string(&Report { model: model.describe(), calls, steps, step_ms, profile })?);
        } else {
            let Spread { p50, p99, .. } = step_ms;
            println!("{calls:>6} {p50:>10.2} {p99:>10.2} {:>12.3} {steps:>6}", p50 / calls as f64);
            profiles.extend(profile.map(|profile| (rows, profile)));
        }
    }
    profiles.dedup_by_key(|(rows, _)| *rows);
    profiles.iter().for_each(|(rows, profile)| print_kernels(*rows, profile));
    Ok(())
}

fn time_steps(model: &mut dyn Model, calls: usize, arguments: &Arguments) -> Result<Vec<Duration>> {
    let mut batch = Vec::new();
    if arguments.short_caches {
        (0..calls).try_for_each(|slot| model.open(slot, &CallSetup::default()))?;
        for slot in 0..calls {
            while !model.is_ready(slot) {
                model.prefill(slot)?;
            }
            batch.push(Step { slot, ..Step::default() });
        }
    }
    let mut time_one = || {
        if batch.is_empty() {
            return model.time_full_step(calls);
        }
        let started = Instant::now();
        model.step(&mut batch).map(|()| started.elapsed())
    };
    // The first step of a size pays for page faults.
    time_one()?;
    let (fewest, most) = arguments.steps.map_or((FEWEST_STEPS, MOST_STEPS), |steps| (steps.get(), steps.get()));
    let (started, budget, mut times) = (Instant::now(), arguments.seconds_or(2), Vec::new());
    while times.len() < fewest || (times.len() < most && started.elapsed() < budget) {
        times.push(time_one()?);
    }
    Ok(times)
}

fn print_kernels(rows: usize, profile: &Profile) {
    let total: f64 = profile.kernels.iter().map(|kernel| kernel.seconds).sum();
    let copy = profile.copy_bandwidth;
    println!("\nBatch of {rows}: kernels take {:.3} ms; a copy moves {:.0} GB/s", total * 1e3, copy / 1e9);
    println!(
        "{:<14} {:<22} {:>8} {:>9} {:>8} {:>9} {:>8} {:>8}",
        "stage", "kernel", "launches", "ms", "of step", "MB", "GB/s", "of copy"
    );
    for (index, kernel) in profile.kernels.iter().chain(&profile.stages).enumerate() {
        if index == profile.kernels.len() {
            println!("Whole stages:");
        }
        let bandwidth = kernel.bytes as f64 / kernel.seconds;
        println!(
            "{:<14} {:<22} {:>8} {:>9.3} {:>7.1}% {:>9.1} {:>8.0} {:>7.0}%",
            kernel.stage,
            kernel.name,
            kernel.launches,
            kernel.seconds * 1e3,
            100.0 * kernel.seconds / total,
            kernel.bytes as f64 / 1e6,
            bandwidth / 1e9,
            100.0 * bandwidth / copy,
        );
    }
}
