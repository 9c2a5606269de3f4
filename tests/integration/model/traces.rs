//! Our arithmetic against the recorded traces.

use moshi_bridge::backend::program::CacheFormat;
use moshi_bridge::backend::weights::WeightFormat;
use moshi_bridge::model::AgentFrame;

use super::*;

#[test]
fn the_receptionist_matches_its_trace_frame_for_frame_at_bf16() {
    let found = trace("receptionist").compare_language(&mut receptionist(Precision::BF16, 1)).unwrap();
    assert!(found.passes(Precision::BF16), "{} {}", found.text_error, found.audio_error);
    assert!(found.frames == found.traced_frames);
}

#[test]
fn the_receptionist_says_the_same_words_at_every_precision() {
    let precisions = [
        Precision { weights: WeightFormat::Int8, cache: CacheFormat::Int8 },
        Precision::DEFAULT,
        Precision { weights: WeightFormat::Int4, cache: CacheFormat::Int4 },
    ];
    for precision in precisions {
        let mut runner = receptionist(precision, 1);
        let found = trace("receptionist").compare_language(&mut runner).unwrap();
        assert!(found.passes(precision), "{precision}: {} {}", found.text_error, found.audio_error);
        let tokenizer = runner.tokenizer().unwrap();
        let words = |frames: &[AgentFrame]| {
            String::from_utf8(frames.iter().flat_map(|frame| tokenizer.text(frame.text)).collect()).unwrap()
        };
        assert!(words(&found.frames).starts_with(" Thank you for calling. I can take a message."));
        assert_eq!(words(&found.frames), words(&found.traced_frames), "{precision}");
    }
}

#[test]
fn mimi_matches_its_trace() {
    let mut runner = on_cpu(Blueprint::load(&Source::Echo, Precision::DEFAULT).unwrap(), 1);
    let found = trace("mimi").compare_mimi(&mut runner).unwrap();
    assert!(found.passes(), "{found:?}");
}

#[test]
fn check_passes_a_true_trace_and_fails_a_falsified_one() {
    let folder = tempfile::tempdir().unwrap();
    let check_trace = |path: &Path| {
        let mut command = check("demo", folder.path());
        command.args(["--weights", "bf16", "--kv", "bf16", "--trace"]).arg(path);
        command
    };
    assert!(succeeds(&mut check_trace(&trace_path("receptionist"))).contains("574 of 574 equal"));

    let (file, falsified) = (std::fs::read(trace_path("receptionist")).unwrap(), folder.path().join("falsified"));
    let edits: [(&str, usize, &[u8]); 3] = [
        ("audio_logits", 4 * 100_000, &500f32.to_le_bytes()),
        ("text_logits", 0, &f32::NAN.to_le_bytes()),
        ("inputs", 8 * 900, &7i64.to_le_bytes()),
    ];
    for (name, at, bytes) in edits {
        let file = edited(&file, |tensors| named(tensors, name).3[at..][..bytes.len()].copy_from_slice(bytes));
        std::fs::write(&falsified, file).unwrap();
        refuses(&mut check_trace(&falsified), &["does not match"]);
    }
}

#[test]
fn check_fails_a_mimi_trace_with_falsified_sound_or_codes() {
    let mut runner = on_cpu(Blueprint::load_mimi(&Source::Echo).unwrap(), 1);
    let file = std::fs::read(trace_path("mimi")).unwrap();
    let mut compare = |edit: fn(&mut Vec<Tensor>)| {
        let shortened = edited(&file, |tensors| {
            for (_, _, shape, bytes) in tensors.iter_mut() {
                bytes.truncate(bytes.len() / shape[0] * 12);
                shape[0] = 12;
            }
            edit(tensors);
        });
        Trace(Tensors::parse("a trace".into(), shortened.into()).unwrap()).compare_mimi(&mut runner).unwrap()
    };
    let late_sound = compare(|tensors| named(tensors, "decoded").3.rotate_right(4));
    assert!(!late_sound.passes() && late_sound.decoding < 45.0, "{late_sound:?}");
    let late_codes = compare(|tensors| named(tensors, "codes").3.rotate_right(64));
    assert!(!late_codes.passes() && late_codes.all_codes < 0.9, "{late_codes:?}");
}
