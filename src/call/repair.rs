//! Keeps the model's memory to what the caller heard: rewinds it to a cut, and resumes from there after a false alarm.
//!
//! Frames are counted as the model answered them, so a rewind does not lower the count.

use crate::backend::program::REWIND_STEPS;

/// What one step does to the model's past, and to how many frames of it.
#[derive(Clone, Copy)]
pub enum Mend {
    Rewind(usize),
    /// From the cut.
    Resume(usize),
    /// The end of a long hold.
    Forget(usize),
}

#[derive(Default)]
pub struct Repair {
    /// The first frame that was not played, at the last barge-in.
    cut: u64,
    /// The frames before this one are from before the last resumption, and the model no longer has them all.
    resumed_at: u64,
    must_rewind: bool,
    must_resume: bool,
    /// Frames of forced silence to take out of the model's memory.
    overheld: usize,
}

impl Repair {
    pub fn rewind_to(&mut self, frame: u64) {
        // Until a resumption has reached the model, the earlier cut stands.
        if !self.is_pending() {
            (self.cut, self.must_rewind) = (frame.max(self.resumed_at), true);
        }
        self.must_resume = false;
    }

    pub fn resume(&mut self) {
        self.must_resume = true;
    }

    pub fn forget_silence(&mut self, frames: usize) {
        self.overheld = frames.min(REWIND_STEPS);
    }

    pub fn is_pending(&self) -> bool {
        self.must_rewind || self.must_resume
    }

    pub fn mend(&mut self, frame: u64) -> Option<Mend> {
        let (since_cut, overheld) = (frame.saturating_sub(self.cut) as usize, std::mem::take(&mut self.overheld));
        if std::mem::take(&mut self.must_rewind) {
            return Some(Mend::Rewind(since_cut));
        }
        let resumes = std::mem::take(&mut self.must_resume) && since_cut <= REWIND_STEPS;
        let mend = if resumes { Mend::Resume(since_cut) } else { (overheld > 0).then_some(Mend::Forget(overheld))? };
        self.resumed_at = frame;
        Some(mend)
    }
}
