//! A call's rhythm: how long its runs of speech, pauses, gaps, overlaps and barge-ins lasted.

use std::fmt;
use std::time::Duration;

use super::record::Activity;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    Caller,
    Agent,
}

impl Speaker {
    pub const ALL: [(Self, &str); 2] = [(Self::Caller, "caller"), (Self::Agent, "agent")];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interval {
    Ipu,
    Pause,
    Gap,
    Overlap,
    BargeIn,
}

impl Interval {
    /// With each one's name and meaning, in the order of the variants.
    pub const ALL: [(Self, &str, &str); 5] = [
        (Self::Ipu, "ipu", "A speaker's run of speech between silences of 200 ms."),
        (Self::Pause, "pause", "A silence between two runs of one speaker's."),
        (Self::Gap, "gap", "A silence between two speakers, by who spoke after it."),
        (Self::Overlap, "overlap", "Both speaking at once, by who came in."),
        (Self::BargeIn, "barge_in", "From the start of the caller's speech to the clear that it caused."),
    ];
}

/// The lengths of each kind of interval, for each speaker, in rising order.
#[derive(Debug, Default)]
pub struct Rhythm([[Vec<Duration>; 2]; 5]);

impl Rhythm {
    pub fn of(activity: &Activity) -> Self {
        let mut rhythm = Self::default();
        let mut add = |interval: Interval, speaker: Speaker, from: Duration, to: Duration| {
            rhythm.0[interval as usize][speaker as usize].push(to.saturating_sub(from));
        };
        let caller = activity.caller.iter().map(|run| (run, Speaker::Caller));
        let mut runs: Vec<_> = caller.chain(activity.agent.iter().map(|run| (run, Speaker::Agent))).collect();
        runs.sort_by_key(|(run, _)| run.start);
        // The run so far that ends last.
        let mut latest: Option<(Duration, Speaker)> = None;
        for (run, speaker) in runs {
            add(Interval::Ipu, speaker, run.start, run.end);
            match latest {
                Some((end, _)) if run.start < end => add(Interval::Overlap, speaker, run.start, run.end.min(end)),
                Some((end, last)) if last == speaker => add(Interval::Pause, speaker, end, run.start),
                Some((end, _)) => add(Interval::Gap, speaker, end, run.start),
                None => {}
            }
            latest = latest.filter(|(end, _)| *end > run.end).or(Some((run.end, speaker)));
        }
        for barge_in in &activity.barge_ins {
            add(Interval::BargeIn, Speaker::Caller, barge_in.speech_start, barge_in.cleared_at);
        }
        rhythm.0.as_flattened_mut().iter_mut().for_each(|lengths| lengths.sort_unstable());
        rhythm
    }

    pub fn lengths(&self, interval: Interval, speaker: Speaker) -> &[Duration] {
        &self.0[interval as usize][speaker as usize]
    }

    /// Each kind that occurred, by name, with its count, mean, median and 95th percentile.
    pub fn summaries(&self) -> impl Iterator<Item = (String, usize, [Duration; 3])> {
        let kinds = Interval::ALL.into_iter().flat_map(|interval| Speaker::ALL.map(|speaker| (interval, speaker)));
        kinds.filter_map(|((interval, name, _), (speaker, who))| {
            let lengths = self.lengths(interval, speaker);
            let (median, p95) = (percentile(lengths, 50)?, percentile(lengths, 95)?);
            let mean = lengths.iter().sum::<Duration>() / lengths.len() as u32;
            Some((format!("{who}_{name}"), lengths.len(), [mean, median, p95]))
        })
    }
}

impl fmt::Display for Rhythm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let summaries = self.summaries().map(|(name, count, times)| {
            let [mean, median, p95] = times.map(|time| time.as_millis());
            format!("{name}: {count}, mean {mean} p50 {median} p95 {p95} ms")
        });
        formatter.write_str(&summaries.collect::<Vec<_>>().join("; "))
    }
}

/// Of times in rising order, by nearest rank, so it is one that was seen.
pub fn percentile(sorted: &[Duration], percent: usize) -> Option<Duration> {
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}
