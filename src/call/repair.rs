//! Keeps the model's memory to what the caller heard: rewinds it to a cut, and resumes from there after a false alarm.
//!
//! Frames are counted as the model answered them, so a rewind does not lower the count.

use crate::backend::program::REWIND_STEPS;

#[derive(Default)]
pub struct Repair {
    /// The first frame that was not played, at the last barge-in.
    cut: u64,
    /// The frames before this one are from before the last resumption, and the model no longer has them all.
    resumed_at: u64,
    must_rewind: bool,
    must_resume: bool,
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

    pub fn is_pending(&self) -> bool {
        self.must_rewind || self.must_resume
    }

    /// For this frame's step: how far to rewind, and how far to go back and resume.
    pub fn steer(&mut self, frame: u64) -> (usize, usize) {
        let since_cut = frame.saturating_sub(self.cut) as usize;
        if std::mem::take(&mut self.must_rewind) {
            (since_cut, 0)
        } else if std::mem::take(&mut self.must_resume) && since_cut <= REWIND_STEPS {
            self.resumed_at = frame;
            (0, since_cut)
        } else {
            (0, 0)
        }
    }
}
