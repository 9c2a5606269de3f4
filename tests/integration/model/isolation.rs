//! A call depends on nothing but its own audio and seed.

use moshi_bridge::engine::model::Frame;

use super::*;

const STEPS: usize = 40;

fn seeded(seed: u32) -> CallSetup {
    CallSetup { seed, ..CallSetup::default() }
}

#[test]
fn logits_do_not_depend_on_the_batch_or_on_the_slots_last_call() {
    let caller = caller();
    let mut alone = receptionist(Precision::DEFAULT, 1);
    alone.open(0, &seeded(7)).unwrap();

    // More calls than one run takes. The watched slot has first served a call with a prompt, past the ring's end.
    let (slots, watched) = (37, 35);
    let mut shared = receptionist(Precision::DEFAULT, slots);
    assert!(shared.max_batch() < slots);
    shared.open(watched, &CallSetup { prompt: Some("You work for the garage.".into()), ..seeded(1) }).unwrap();
    for &codes in &caller[200..500] {
        step_alone(&mut shared, watched, codes, Steering::default());
    }
    (0..slots)
        .for_each(|slot| shared.open(slot, &seeded(if slot == watched { 7 } else { 100 + slot as u32 })).unwrap());

    for index in 0..STEPS {
        let neighbour = |slot: usize| {
            let rewind = if (index + slot).is_multiple_of(11) { slot % 20 } else { 0 };
            let steering = Steering { rewind, ..Steering::default() };
            Step { slot, caller_codes: caller[13 * slot + index], steering, ..Step::default() }
        };
        let mut batch: Vec<_> =
            (0..slots).filter(|&slot| slot != watched).take(index * 7 % slots).map(neighbour).collect();
        batch.push(Step { slot: watched, caller_codes: caller[index], ..Step::default() });
        shared.step(&mut batch).unwrap();
        step_alone(&mut alone, 0, caller[index], Steering::default());
        let error = worst_error(&shared.last_logits(watched).unwrap(), &alone.last_logits(0).unwrap());
        assert!(error < ROUNDING, "step {index}: {error}");
        assert_eq!(shared.last_tokens(watched).unwrap(), alone.last_tokens(0).unwrap());
    }
}

#[test]
fn sound_does_not_depend_on_the_batch_or_on_the_slots_last_call() {
    let pcm = trace("mimi").0.floats("pcm", &[162, 1920]).unwrap();
    let frames: &[Frame] = pcm.as_chunks().0;
    let mut runner = on_cpu(Blueprint::load(&Source::Demo, Precision::DEFAULT).unwrap(), 3);
    // Each call is a slot, a seed and the frame that it starts at. Returns what the first heard and said.
    let mut hold_calls = |calls: &[(usize, u32, usize)]| -> (Vec<Codes>, Vec<f32>) {
        calls.iter().for_each(|&(slot, seed, _)| runner.open(slot, &seeded(seed)).unwrap());
        let (mut heard, mut said) = (Vec::new(), Vec::new());
        for index in 0..14 {
            let step = |&(slot, _, start): &(usize, u32, usize)| Step {
                slot,
                audio: frames[start + index],
                ..Step::default()
            };
            let mut batch: Vec<_> = calls.iter().rev().map(step).collect();
            runner.step(&mut batch).unwrap();
            heard.push(batch[calls.len() - 1].caller_codes);
            said.extend(batch[calls.len() - 1].audio);
        }
        (heard, said)
    };
    let (heard, said) = hold_calls(&[(0, 7, 0)]);
    assert!(said.iter().any(|sample| sample.abs() > 0.05), "the greeting has begun");
    hold_calls(&[(1, 1, 75)]);
    let (heard_in_company, said_in_company) = hold_calls(&[(1, 7, 0), (0, 2, 80), (2, 3, 140)]);
    assert_eq!(heard_in_company, heard);
    assert!(relative_error(&said_in_company, &said) < ROUNDING);
}
