//! Backchannels and takeovers, each played over the agent's first line in a call of its own.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::clips::{Clip, Clips};
use super::{Rig, mix, ms, row, samples, script, share, spread};
use crate::audio::{PACKET_TIME, is_quiet, level};
use crate::call::simulation::Run;
use crate::call::{Count, TurnSettings};
use crate::engine::FRAME_TIME;

/// Speech starts this far into a clip.
pub const ONSET: Duration = ms(100);
/// Overlaps start in this part of the agent's line.
const PLACES: Range<Duration> = ms(700)..ms(1700);
/// A call goes on this long after its overlap, and after the last place for one.
const TAIL: Duration = ms(700);
const LONGEST_OVERLAP: Duration = ms(2000);
/// A packet this much below the undisturbed call's is ducked, in dB.
const DUCKED: f32 = 6.0;
/// The packet in the caller's ear plays to its end.
const AFTER_CLEAR: Duration = ms(40);
const SILENCED_FOR: Duration = ms(1500);

/// The same call with a silent caller.
struct Undisturbed {
    run: Run,
    /// The times in `PLACES` at which the agent is sounding.
    places: Vec<Duration>,
}

/// Times count from the start of the caller's speech.
struct Takeover {
    ducked: Option<Duration>,
    cleared: Option<Duration>,
    /// The start of the agent's first long silence.
    stopped: Option<Duration>,
    stays_quiet: bool,
    /// The model was rewound to the cut, and the transcript ends within a word of it.
    is_repaired: bool,
}

pub fn measure(rig: &mut Rig, clips: &Clips, recite: bool) -> Result<()> {
    if clips.backchannels.is_empty() && clips.takeovers.is_empty() {
        return Ok(());
    }
    let columns = rig.columns;
    let mut call = |track: Vec<f32>, turns: TurnSettings| {
        if recite { rig.recital(usize::MAX, 0, script(track), turns) } else { rig.call(script(track), turns) }
    };
    let undisturbed = Undisturbed::new(call(vec![0.0; samples(ms(12_000))], TurnSettings::UNGUARDED)?)?;
    let (mut takeovers, mut backchannels) = (Vec::new(), Vec::new());
    for turns in columns {
        let mut play = |(index, clip): (usize, &Clip)| {
            // A stride that is prime spreads the clips over the places, and over the phases of a frame.
            let onset = undisturbed.places[index * 13 % undisturbed.places.len()];
            let speech = onset..onset + clip.end().saturating_sub(ONSET).min(LONGEST_OVERLAP);
            let mut track = vec![0.0; samples(speech.end + TAIL)];
            mix(&mut track, onset - ONSET, &clip.samples);
            let run = call(track, turns)?;
            tracing::debug!(clip.name, ?turns.guard, ?speech, clears = ?run.heard.clears, lines = ?run.record.transcript);
            Ok((run, speech))
        };
        let played = clips.takeovers.iter().enumerate().map(&mut play).collect::<Result<Vec<_>>>()?;
        takeovers.push(played.iter().map(|(run, speech)| undisturbed.takeover(run, speech)).collect::<Vec<_>>());
        let played = clips.backchannels.iter().enumerate().map(&mut play).collect::<Result<Vec<_>>>()?;
        let judge = |(run, _): &(Run, _)| (run.heard.clears.is_empty(), undisturbed.lost_no_word(run));
        backchannels.push(played.iter().map(judge).collect::<Vec<_>>());
    }

    let name = &clips.name;
    let times = |time: fn(&Takeover) -> Option<Duration>| takeovers.iter().map(move |all| spread(all.iter().map(time)));
    let of_cleared = |holds: fn(&Takeover) -> bool| {
        takeovers.iter().map(move |all| share(all.iter().filter(|one| one.cleared.is_some()).map(holds)))
    };
    if !clips.takeovers.is_empty() {
        let count = clips.takeovers.len();
        row(&format!("{name}: {count} takeovers, ducked after (median, p95)"), "280 ms", times(|one| one.ducked));
        row(&format!("{name}: `clear` after"), "500, 950 ms", times(|one| one.cleared));
        row(&format!("{name}: agent stops after"), "", times(|one| one.stopped));
        row(&format!("{name}: then quiet while the caller speaks"), "all", of_cleared(|one| one.stays_quiet));
        row(&format!("{name}: rewound, and transcript cut within a word"), "all", of_cleared(|one| one.is_repaired));
    }
    if !clips.backchannels.is_empty() {
        let cells = backchannels.iter().map(|all| share(all.iter().map(|&(unstopped, whole)| unstopped && whole)));
        row(&format!("{name}: backchannels with no `clear` and no word lost"), "90%", cells);
        let cells = backchannels.iter().map(|all| share(all.iter().map(|&(_, whole)| whole)));
        row(&format!("{name}: no word lost, counting resumptions"), "", cells);
    }
    Ok(())
}

impl Undisturbed {
    fn new(run: Run) -> Result<Self> {
        let start = run.heard.first_speech.unwrap_or_default();
        let times = (0..).map(|step| start + PLACES.start + ms(7) * step).take_while(|at| *at < start + PLACES.end);
        let places: Vec<_> = times.filter(|&at| !is_quiet(packet(&run, at))).collect();
        ensure!(!places.is_empty(), "this model does not greet a silent caller; use --recite");
        Ok(Self { run, places })
    }

    fn takeover(&self, run: &Run, speech: &Range<Duration>) -> Takeover {
        let times = || (0..).map(|step| speech.start + PACKET_TIME * step).take_while(|at| *at < run.record.length);
        // Only where the agent would have been sounding can the ear tell.
        let is_lowered = |at: Duration| {
            let usual = packet(&self.run, at);
            (!is_quiet(usual)).then(|| level(packet(run, at)) < level(usual) - DUCKED)
        };
        let stays_lowered = |&at: &Duration| (0..5).all(|step| is_lowered(at + PACKET_TIME * step) != Some(false));
        let lowered = times().filter(|&at| is_lowered(at) == Some(true)).find(stays_lowered);
        let last_loud = |lowered| times().take_while(|&at| at < lowered).filter(|&at| is_lowered(at).is_some()).last();
        let is_silent = |span: Range<Duration>| {
            times().filter(|at| span.contains(at)).all(|at| is_quiet(packet(run, at))) && span.end <= run.record.length
        };
        let clear = run.heard.clears.iter().copied().find(|&at| at >= speech.start);
        let words_played = |clear| words(&self.run).filter(|(at, _)| *at < clear).count();
        let first_line = run.record.transcript.first().map_or(0, |line| line.heard().split_whitespace().count());
        let was_rewound =
            run.steps.iter().any(|step| step.steering.silence_agent) && run.record.counts[Count::RewindsShort] == 0;
        let cut = run.record.activity.barge_ins.iter().find(|barge_in| !barge_in.resumed);
        Takeover {
            ducked: lowered
                .map(|lowered| last_loud(lowered).map_or(Duration::ZERO, |at| at + PACKET_TIME - speech.start)),
            cleared: clear.map(|at| at - speech.start),
            stopped: times().find(|&at| is_silent(at..at + ms(600))).map(|at| at - speech.start),
            stays_quiet: clear.is_some_and(|at| is_silent(at + AFTER_CLEAR..speech.end.min(at + SILENCED_FOR))),
            is_repaired: was_rewound
                && cut.is_some_and(|cut| words_played(cut.cleared_at - time_lost(run)).abs_diff(first_line) <= 1),
        }
    }

    /// Whether the caller heard every word that was due, allowing for the time that a resumption costs.
    fn lost_no_word(&self, run: &Run) -> bool {
        let mut due = words(&self.run).filter(|(at, _)| *at + time_lost(run) + ms(250) < run.record.length);
        let mut heard = words(run);
        // The end of the call may fall inside a word.
        let all_heard = due.all(|(_, due)| heard.next().is_some_and(|(_, heard)| due.starts_with(heard)));
        all_heard && run.record.transcript.iter().all(|line| !line.interrupted)
    }
}

/// The words that were heard, with their times.
fn words(run: &Run) -> impl Iterator<Item = (Duration, &str)> {
    let words = run.record.transcript.iter().flat_map(|line| &line.words);
    words.filter(|word| word.heard).map(|word| (word.at, &*word.text))
}

/// How far resumptions have set the agent back.
fn time_lost(run: &Run) -> Duration {
    run.steps.iter().map(|step| FRAME_TIME * step.steering.resume as u32).sum()
}

/// What the caller heard for 20 ms from this time.
fn packet(run: &Run, at: Duration) -> &[f32] {
    run.heard.recording.get(samples(at)..samples(at + PACKET_TIME)).unwrap_or_default()
}
