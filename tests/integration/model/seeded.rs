//! Made-up weights must keep their numbers in range, or a benchmark would time infinities and NaNs.

use super::*;

#[test]
fn the_seeded_mimi_turns_speech_into_varied_codes_and_audible_sound() {
    let mut runner = on_cpu(Blueprint::load_mimi(&Source::Seeded7b).unwrap(), 1);
    let pcm = trace("mimi").0.floats("pcm", &[162, 1920]).unwrap();
    let codes = moshi_bridge::model::compare::encode(&mut runner, &pcm.as_chunks().0[75..85]).unwrap();
    assert!((0..8).all(|book| codes.iter().any(|frame| frame[book] != codes[0][book])), "{codes:?}");
    let sound = runner.decode(&codes).unwrap();
    let peak = sound.as_flattened().iter().map(|sample| sample.abs()).max_by(f32::total_cmp).unwrap();
    assert!((0.02..1.0).contains(&peak), "{peak}");
}

#[test]
#[ignore = "needs 8 GB of memory"]
fn the_seeded_7b_has_logits_of_ordinary_size() {
    let mut runner = on_cpu(Blueprint::load_language(&Source::Seeded7b, Precision::DEFAULT).unwrap(), 1);
    runner.open(0, &CallSetup::default()).unwrap();
    for &codes in &caller()[..3] {
        step_alone(&mut runner, 0, codes, Steering::default());
        for logits in runner.last_logits(0).unwrap().vectors() {
            let size = (logits.iter().map(|logit| logit * logit).sum::<f32>() / logits.len() as f32).sqrt();
            assert!((0.3..10.0).contains(&size), "{size}");
        }
    }
}
