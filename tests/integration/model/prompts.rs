//! The tokenizer, and PersonaPlex's prompt.

use moshi_bridge::model::{Tokenizer, prompt};

use super::*;

fn tokenizer() -> Tokenizer {
    Tokenizer::parse(&std::fs::read(in_project("models/receptionist/tokenizer.model")).unwrap()).unwrap()
}

fn with_role(role: &str) -> CallSetup {
    CallSetup { prompt: Some(role.into()), ..greedy() }
}

#[test]
fn text_is_split_as_sentencepiece_splits_it() {
    let tokenizer = tokenizer();
    let expected = trace("prompt").0.tokens("prompt", &[25], 384).unwrap();
    assert_eq!(tokenizer.encode("  <system> You  work for the bakery. <system> ").unwrap(), expected);
    // From Python's `sentencepiece`.
    let tokens = tokenizer.encode("Thanks, Zoë\n日 42").unwrap();
    assert_eq!(tokens, [278, 268, 272, 261, 94, 369, 199, 175, 14, 234, 155, 169, 261, 56, 54]);
    let printed: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.text(token)).collect();
    assert_eq!(printed, " Thanks, Zoë\n日 42".as_bytes());
}

#[test]
fn a_prompt_gives_the_inputs_and_logits_of_nvidias_generator() {
    let (trace, mut runner) = (trace("prompt"), receptionist(Precision::BF16, 1));
    let frames = prompt::frames(&tokenizer(), &trace.codes("voice").unwrap(), "You work for the bakery.", 100).unwrap();
    let (first, positions) = (frames.len(), trace.0.size("inputs", 0).unwrap());
    runner.open_with_prompt(0, &greedy(), frames).unwrap();
    let chunks = std::iter::from_fn(|| (!runner.is_ready(0)).then(|| runner.prefill(0).unwrap())).count();
    assert_eq!(chunks, first.div_ceil(16));

    let inputs = trace.0.tokens("inputs", &[positions, 17], 2048).unwrap();
    let logits = trace.0.floats("text_logits", &[positions, 384]).unwrap();
    for (position, codes) in (first..positions).zip(trace.codes("caller").unwrap()) {
        step_alone(&mut runner, 0, codes, Steering::default());
        assert_eq!(runner.last_tokens(0).unwrap().inputs, inputs[17 * position..][..17], "position {position}");
        let error = relative_error(&runner.last_logits(0).unwrap().text, &logits[384 * position..][..384]);
        assert!(error < 2e-2, "position {position}: {error}");
    }
}

#[test]
fn each_call_greets_in_its_own_role() {
    let mut runner = receptionist(Precision::DEFAULT, 2);
    runner.open(0, &with_role("You work for the bakery.")).unwrap();
    runner.open(1, &with_role("You work for the garage.\r\n")).unwrap();
    let mut said = [Vec::new(), Vec::new()];
    for &caller_codes in &caller()[..40] {
        let mut batch = [0, 1].map(|slot| Step { slot, caller_codes, ..Step::default() });
        runner.step(&mut batch).unwrap();
        batch.iter().for_each(|step| said[step.slot].extend(&step.text));
    }
    let [bakery, garage] = said.map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(bakery.starts_with(" Thank you for calling the bakery."), "{bakery}");
    assert!(garage.starts_with(" Thank you for calling the garage."), "{garage}");
}

#[test]
fn a_prompt_that_would_fill_the_window_is_refused() {
    let mut runner = receptionist(Precision::BF16, 1);
    for repeats in [200, 1_000_000] {
        let error = runner.open(0, &with_role(&"call ".repeat(repeats))).unwrap_err();
        assert!(error.to_string().contains("limit of 125 tokens; shorten it"), "{error}");
    }
}
