//! The hold: each sentence is spoken once whole, and once with a pause cut into it.

use std::time::Duration;

use anyhow::Result;

use super::clips::{Clip, Clips};
use super::{Rig, mix, ms, row, samples, script, share, spread};
use crate::audio::{PACKET_SAMPLES, level, line_time};
use crate::call::TurnSettings;

const PAUSE: Duration = ms(700);
/// A start that is heard this soon after the pause was made before the model could hear the caller go on.
const COMMITTED: Duration = ms(200);
/// From the end of the agent's greeting to the caller's turn.
const CALLERS_GAP: Duration = ms(200);
const LONGEST_GAP: Duration = ms(2200);

pub fn measure(rig: &mut Rig, clips: &Clips) -> Result<()> {
    if clips.turns.is_empty() {
        return Ok(());
    }
    let greeting = rig.call(script(vec![0.0; samples(ms(8000))]), TurnSettings::UNGUARDED)?;
    let start = greeting.record.activity.agent.last_end().unwrap_or_default() + CALLERS_GAP;
    let holds = rig.smart_turn.is_some();
    let (mut intrusions, mut gaps) = (Vec::new(), Vec::new());
    for turns in [TurnSettings { holds, ..rig.columns[0] }, TurnSettings::UNGUARDED] {
        // How long after the end of some speech the agent is first heard.
        let mut gap_after = |speech: &[f32], end: Duration, patience: Duration| -> Result<Option<Duration>> {
            let mut track = vec![0.0; samples(start + end + patience)];
            mix(&mut track, start, speech);
            let run = rig.call(script(track), turns)?;
            Ok(run.record.activity.agent.iter().find_map(|run| run.start.checked_sub(start + end)))
        };
        let (mut intruded, mut answered) = (Vec::new(), Vec::new());
        for clip in &clips.turns {
            let (before, after) = clip.samples.split_at(pause_place(clip));
            let paused = [before, &vec![0.0; samples(PAUSE)], after].concat();
            let intrusion = gap_after(&paused, line_time(before.len() as u64), PAUSE + COMMITTED)?;
            let gap = gap_after(&clip.samples, clip.end(), LONGEST_GAP)?;
            tracing::debug!(clip.name, turns.holds, ?intrusion, ?gap);
            intruded.push(intrusion.is_some());
            answered.push(gap);
        }
        intrusions.push(share(intruded.into_iter()));
        gaps.push(spread(answered.into_iter()));
    }
    // Plain VAD does nothing until the agent has started.
    let cells = |mut two: Vec<String>| [two.remove(0), String::new(), two.remove(0)];
    let name = format!("{}, hold {}", clips.name, if holds { "on" } else { "off" });
    row(&format!("{name}: agent starts in a 700 ms mid-sentence pause"), "half of unguarded", cells(intrusions));
    row(&format!("{name}: gap after a finished turn (median, p95)"), "median 100 ms longer", cells(gaps));
    Ok(())
}

/// The middle of the quietest 60 ms in the middle third, which is nearly always between two words.
fn pause_place(clip: &Clip) -> usize {
    let (third, width) = (samples(clip.end()) / 3, 3 * PACKET_SAMPLES);
    let loudness = |at: &usize| level(&clip.samples[*at..clip.samples.len().min(at + width)]);
    let quietest = (third..2 * third).step_by(PACKET_SAMPLES / 2).min_by(|a, b| loudness(a).total_cmp(&loudness(b)));
    quietest.map_or(0, |at| clip.samples.len().min(at + width / 2))
}
