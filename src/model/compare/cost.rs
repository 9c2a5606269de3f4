//! What a precision costs: how far it moves the model's predictions from bf16's, under the same tokens.

use anyhow::Result;

use super::converse;
use crate::engine::model::{CODEBOOKS, CallSetup, Codes};
use crate::model::{Logits, Runner, StepTokens};

/// A call that the unquantised model held, with its logits at every step.
pub struct Reference {
    steps: Vec<StepTokens>,
    logits: Vec<Logits>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub text: Divergence,
    /// Over all 8 codebooks.
    pub audio: Divergence,
}

/// Means over a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Divergence {
    /// Kullback-Leibler, from the reference's distribution at temperature 1, in nats.
    pub kl: f64,
    /// The share of steps whose likeliest token is the reference's.
    pub agreement: f64,
}

impl Reference {
    /// Lets `runner`, which has no Mimi, answer `caller` with its usual sampling.
    pub fn record(runner: &mut Runner, caller: &[Codes]) -> Result<Self> {
        let (steps, mut logits) = (converse(runner, &CallSetup::default(), caller)?, Vec::new());
        // A second pass, in the same batches as each comparison, so that precision is all that differs.
        runner.force_call(&steps, |_| true, |_, step| logits.push(step))?;
        Ok(Self { steps, logits })
    }

    pub fn cost_of(&self, runner: &mut Runner) -> Result<Cost> {
        let (mut cost, share) = (Cost::default(), 1.0 / self.steps.len() as f64);
        let compare = |position: usize, logits: Logits| {
            for (stream, (expected, actual)) in self.logits[position].vectors().zip(logits.vectors()).enumerate() {
                let (total, share) =
                    if stream == 0 { (&mut cost.text, share) } else { (&mut cost.audio, share / CODEBOOKS as f64) };
                let divergence = Divergence::between(expected, actual);
                total.kl += share * divergence.kl;
                total.agreement += share * divergence.agreement;
            }
        };
        runner.force_call(&self.steps, |_| true, compare)?;
        Ok(cost)
    }
}

impl Divergence {
    pub fn between(expected: &[f32], actual: &[f32]) -> Self {
        let ((top, normaliser), (actual_top, actual_normaliser)) = (summarise(expected), summarise(actual));
        let term = |(&expected, &actual): (&f32, &f32)| {
            let log_chance = f64::from(expected) - normaliser;
            log_chance.exp() * (log_chance - (f64::from(actual) - actual_normaliser))
        };
        Self { kl: expected.iter().zip(actual).map(term).sum(), agreement: f64::from(top == actual_top) }
    }
}

/// The first of the likeliest tokens, and the logarithm of the softmax's denominator.
fn summarise(logits: &[f32]) -> (usize, f64) {
    let top = (1..logits.len()).fold(0, |top, token| if logits[token] > logits[top] { token } else { top });
    let sum: f64 = logits.iter().map(|logit| f64::from(logit - logits[top]).exp()).sum();
    (top, f64::from(logits[top]) + sum.ln())
}
