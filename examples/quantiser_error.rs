//! Measures the 4-bit quantiser against min/max rounding, on a trained model's layers and inputs that it never saw.
//!
//! ```sh
//! python scripts/quantiser/record_activations.py smollm2.safetensors
//! cargo run --release --example quantiser_error smollm2.safetensors
//! ```

use std::path::Path;

use anyhow::{Context, Result};
use moshi_bridge::model::quantise::Recipe;
use moshi_bridge::model::tensors::Tensors;

const KINDS: [&str; 4] = ["qkv", "attention out", "gate", "down"];
/// The least reduction in squared error that the calibration should buy.
const TARGET: f64 = 0.25;

/// One matrix's squared output errors.
struct Errors {
    plain: f64,
    ours: f64,
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("give the file that scripts/quantiser/record_activations.py wrote")?;
    let tensors = Tensors::map(Path::new(&path))?;
    let layers = (0..).take_while(|layer| tensors.has(&format!("{layer}.qkv.weight"))).count();
    println!("reduction in squared output error against min/max rounding in groups of 32");
    println!("{:<14} {:>8} {:>7} {:>7} {:>7}", "matrix", "matrices", "mean", "least", "pooled");
    let mut all = Vec::new();
    for kind in KINDS {
        let errors =
            (0..layers).map(|layer| measure(&tensors, &format!("{layer}.{kind}"))).collect::<Result<Vec<_>>>()?;
        report(kind, &errors);
        all.extend(errors);
    }
    let verdict = if report("all", &all) >= TARGET { "met" } else { "missed" };
    println!("the target of {:.0}% is {verdict}", 100.0 * TARGET);
    Ok(())
}

fn measure(tensors: &Tensors, name: &str) -> Result<Errors> {
    let read = |part: &str| {
        let name = format!("{name}.{part}");
        tensors.dense(&name, tensors.shape(&name)?)
    };
    let (weights, test) = (read("weight")?, read("test")?.values());
    let recipe = Recipe::search(&weights, &read("fit")?.values(), &read("check")?.values());
    let error = |recipe: Recipe| recipe.output_error(&weights, weights.rows, &test);
    Ok(Errors { plain: error(Recipe::plain(weights.columns)), ours: error(recipe) })
}

/// Returns the lower of the mean reduction and that of the pooled errors, which a few large layers dominate.
fn report(label: &str, errors: &[Errors]) -> f64 {
    let reductions = errors.iter().map(|errors| 1.0 - errors.ours / errors.plain);
    let (mean, least) = (reductions.clone().sum::<f64>() / errors.len() as f64, reductions.fold(1.0, f64::min));
    let total = |of: fn(&Errors) -> f64| errors.iter().map(of).sum::<f64>();
    let pooled = 1.0 - total(|errors| errors.ours) / total(|errors| errors.plain);
    println!("{label:<14} {:>8} {:>6.1}% {:>6.1}% {:>6.1}%", errors.len(), 100.0 * mean, 100.0 * least, 100.0 * pooled);
    mean.min(pooled)
}
