//! `check` without a trace: what the chosen precision costs against bf16.

use anyhow::{Result, ensure};

use super::open;
use crate::cli::model_options::ModelOptions;
use crate::engine::model::Model;
use crate::model::compare::{Cost, Reference};
use crate::model::{Blueprint, Precision, quantise};

pub fn run(options: &ModelOptions) -> Result<()> {
    let (source, target, chosen) = (options.source()?, options.targets()?[0], options.precision());
    let caller = quantise::bundled_caller();
    // One at a time, since a device may hold no more.
    let load = |precision| open(Blueprint::load_language(&source, precision)?, target);
    let reference = {
        let mut runner = load(Precision::BF16)?;
        println!("against {}, over {} frames", runner.describe(), caller.len());
        Reference::record(&mut runner, &caller)?
    };
    let mut precisions = vec![
        Precision { weights: chosen.weights, ..Precision::BF16 },
        Precision { cache: chosen.cache, ..Precision::BF16 },
    ];
    precisions.retain(|&precision| precision != Precision::BF16 && precision != chosen);
    precisions.push(chosen);

    println!("{:<24} {:>9} {:>10} {:>9} {:>10}", "", "text KL", "same top", "audio KL", "same top");
    for precision in precisions {
        let Cost { text, audio } = reference.cost_of(&mut load(precision)?)?;
        let [text_top, audio_top] = [text, audio].map(|divergence| 100.0 * divergence.agreement);
        println!("{precision:<24} {:>9.2e} {text_top:>9.2}% {:>9.2e} {audio_top:>9.2}%", text.kl, audio.kl);
        ensure!((text.kl + audio.kl).is_finite(), "the logits are not finite; fetch the checkpoint again");
    }
    Ok(())
}
