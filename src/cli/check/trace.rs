//! `check --trace`: compares a model with what Kyutai's implementation computed.

use std::path::Path;

use anyhow::{Result, ensure};

use super::open;
use crate::cli::model_options::ModelOptions;
use crate::engine::model::Model;
use crate::model::compare::{LanguageMatch, MimiMatch, Trace};
use crate::model::{AgentFrame, Blueprint, Precision, Runner, Source};

pub fn run(options: &ModelOptions, path: &Path) -> Result<()> {
    let (trace, source, target) = (Trace::open(path)?, options.source()?, options.targets()?[0]);
    let mismatch =
        format!("the model does not match {}; check that the trace was made from this model", path.display());
    if trace.is_mimi() {
        let source = if options.model.is_some() { source } else { Source::Echo };
        ensure!(check_mimi(&trace, &mut open(Blueprint::load_mimi(&source)?, target)?)?, mismatch);
        return Ok(());
    }
    let passes_at = |precision| {
        check_language(&trace, &mut open(Blueprint::load_language(&source, precision)?, target)?, precision)
    };
    let chosen = options.precision();
    if options.weights.is_some() || options.kv.is_some() {
        ensure!(passes_at(chosen)?, mismatch);
        return Ok(());
    }
    // The tolerance at 4 bits is too wide to show a small fault in the arithmetic.
    ensure!(passes_at(Precision::BF16)?, mismatch);
    ensure!(
        passes_at(chosen)?,
        "the arithmetic is right, but this model loses too much at {chosen}; choose wider --weights"
    );
    Ok(())
}

fn check_mimi(trace: &Trace, runner: &mut Runner) -> Result<bool> {
    println!("{}", runner.describe());
    let (found, required) = (trace.compare_mimi(runner)?, MimiMatch::REQUIRED);
    println!(
        "  codebook 0     {:.1}% equal (at least {:.0}%)",
        100.0 * found.first_codes,
        100.0 * required.first_codes
    );
    println!("  all codebooks  {:.1}% equal (at least {:.0}%)", 100.0 * found.all_codes, 100.0 * required.all_codes);
    println!("  decoding       {:.1} dB SNR (at least {:.0} dB)", found.decoding, required.decoding);
    Ok(verdict(found.passes()))
}

fn check_language(trace: &Trace, runner: &mut Runner, precision: Precision) -> Result<bool> {
    println!("{}", runner.describe());
    let (found, tolerance) = (trace.compare_language(runner)?, LanguageMatch::tolerance(precision));
    let tokenizer = runner.tokenizer()?;
    let words = |frames: &[AgentFrame]| frames.iter().flat_map(|frame| tokenizer.text(frame.text)).collect::<Vec<_>>();
    let same = |equal| if equal { "the same" } else { "different" };
    let equal_frames = found.frames.iter().zip(&found.traced_frames).filter(|(ours, traced)| ours == traced).count();
    println!("  delayed inputs  {}", same(found.same_inputs));
    println!("  text logits     worst relative error {:.1e} (at most {tolerance:.0e})", found.text_error);
    println!("  audio logits    worst relative error {:.1e} (at most {tolerance:.0e})", found.audio_error);
    println!(
        "  greedy frames   {equal_frames} of {} equal, {} words (reported only)",
        found.frames.len(),
        same(words(&found.frames) == words(&found.traced_frames))
    );
    Ok(verdict(found.passes(precision)))
}

fn verdict(passed: bool) -> bool {
    println!("  {}", if passed { "passed" } else { "FAILED" });
    passed
}
