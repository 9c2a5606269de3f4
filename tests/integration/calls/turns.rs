//! Barge-in and the transcript, with real speech through the real VAD.

use moshi_bridge::audio::level;
use moshi_bridge::call::Count;
use moshi_bridge::carrier::Event;
use moshi_bridge::engine::fake::Manner;

use super::signals::{ms, placed, span, speech, tone};
use super::sim::{Run, Sim};

/// Ten seconds of talk, a word every 320 ms, then two of rest.
const LONG_REPLIES: Manner = Manner::Talk { frames: 125, rest: 25 };

fn interruption() -> Vec<f32> {
    speech(30_000..32_600)
}

fn words(text: &str) -> usize {
    text.split_whitespace().count()
}

fn first_line_words(run: &Run) -> usize {
    words(&run.record.agent[0].heard)
}

#[test]
fn sustained_speech_ducks_then_clears_and_silences_the_agent() {
    let run = Sim::new(LONG_REPLIES, placed(&interruption(), 2000), 8).run();
    let [clear] = run.heard.clears[..] else { panic!("clears at {:?}", run.heard.clears) };
    assert!((ms(2800)..ms(3000)).contains(&clear), "{clear:?}");
    let loudness = |range| level(&run.heard.recording[span(range)]);
    assert!((loudness(1000..2000) - loudness(2300..2800) - 12.0).abs() < 0.5);
    assert!(loudness(3020..4300) < -90.0);

    let silenced: Vec<_> = run.steering.iter().filter(|step| step.1.silence_agent).map(|step| step.0).collect();
    assert!(silenced[0] <= clear + ms(80) && silenced[silenced.len() - 1] <= clear + ms(1500), "{silenced:?}");
    assert!((loudness(5500..7500) - loudness(1000..2000)).abs() < 0.5, "the agent is let go, at full volume");
    assert_eq!(run.record.counts[Count::BargeIns], 1);
}

#[test]
fn the_transcript_ends_within_a_word_of_what_was_played() {
    // A slow link leaves words in flight when the clear is sent.
    let mut sim = Sim::new(LONG_REPLIES, placed(&interruption(), 2000), 4);
    (sim.model_stall, sim.downlink.delay) = (ms(500)..ms(1000), ms(30));
    let run = sim.run();
    let line = &run.record.agent[0];
    let played = run.heard.speech.as_millis().div_ceil(320) as usize;
    assert!(line.interrupted && words(&line.heard).abs_diff(played) <= 1, "{line:?} against {played}");
    assert!(words(&line.unheard) >= 1, "{line:?}");
}

#[test]
fn a_later_reply_is_cut_by_its_own_playout() {
    let run = Sim::new(Manner::Talk { frames: 50, rest: 450 }, placed(&interruption(), 41_000), 43).run();
    let [first, second] = &run.record.agent[..] else { panic!("{:?}", run.record.agent) };
    assert_eq!((words(&first.heard), first.interrupted), (13, false));
    assert!(second.interrupted && (5..=6).contains(&words(&second.heard)), "{second:?}");
}

#[test]
fn only_marks_and_time_together_show_what_was_heard() {
    let interrupted = || Sim::new(LONG_REPLIES, placed(&interruption(), 1000), 3);
    let mut withheld = interrupted();
    withheld.tamper = Box::new(|_, event| Vec::from_iter(Some(event).filter(|event| !matches!(event, Event::Mark(_)))));
    assert_eq!(first_line_words(&withheld.run()), 0);
    let (honest, instant) = (interrupted().run(), Sim { instant_marks: true, ..interrupted() }.run());
    assert_eq!((first_line_words(&honest), first_line_words(&instant)), (6, 6));
}

#[test]
fn a_backchannel_is_talked_through() {
    let run = Sim::new(LONG_REPLIES, placed(&speech(27_000..27_700), 2000), 6).run();
    assert_eq!((run.heard.clears.len(), run.record.counts[Count::Backchannels], run.heard.underruns), (0, 1, 0));
    assert!(
        (level(&run.heard.recording[span(3000..5000)]) - level(&run.heard.recording[span(1000..2000)])).abs() < 0.5
    );
    assert_eq!(first_line_words(&run), first_line_words(&Sim::new(LONG_REPLIES, placed(&[], 0), 6).run()));
}

#[test]
fn the_agents_own_backchannels_are_no_barge_in() {
    let run = Sim::new(Manner::Talk { frames: 4, rest: 10 }, placed(&speech(13_000..16_400), 1500), 6).run();
    assert!(!run.record.caller.is_empty());
    assert_eq!((run.heard.clears.len(), run.record.counts[Count::Backchannels]), (0, 0));
}

#[test]
fn a_loud_tone_is_not_speech() {
    let run = Sim::new(LONG_REPLIES, placed(&tone(1000.0, 3000), 2000), 6).run();
    assert!(run.heard.clears.is_empty());
}

#[test]
fn speech_that_never_stops_does_not_mute_the_agent_for_ever() {
    let run = Sim::new(LONG_REPLIES, placed(&speech(30_100..32_400).repeat(20), 1000), 40).run();
    assert!(!run.heard.clears.is_empty());
    assert!(run.heard.speech > ms(12_000), "{:?}", run.heard.speech);
}

#[test]
fn the_callers_speech_is_timed() {
    let run = Sim::new(LONG_REPLIES, speech(0..10_000), 10).run();
    let (first, last) = (run.record.caller[0], run.record.caller[run.record.caller.len() - 1]);
    assert!(first.start.abs_diff(ms(6000)) < ms(100) && last.end().abs_diff(ms(7600)) < ms(200), "{first:?} {last:?}");
}
