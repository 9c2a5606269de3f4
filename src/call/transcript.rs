//! The agent's words, with what the caller heard kept apart from what was only generated.

use std::collections::VecDeque;
use std::time::Duration;

/// Over an hour of unbroken talk. Beyond it the oldest words go.
const MOST_WORDS: usize = 12_000;
/// A model that writes no spaces must not grow one word without end.
const LONGEST_WORD: usize = 256;
const GAP_BETWEEN_LINES: Duration = Duration::from_millis(1500);

/// One stretch of the agent's speech.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// When its first and its last word began, on the call's clock.
    pub start: Duration,
    pub last_word: Duration,
    pub heard: String,
    /// What the model went on to write, and the caller never heard.
    pub unheard: String,
    pub interrupted: bool,
}

struct Word {
    /// UTF-8 once it is whole.
    text: Vec<u8>,
    at: Duration,
    /// In playout.
    position: u64,
    heard: bool,
    cut_after: bool,
}

#[derive(Default)]
pub struct Transcript {
    words: VecDeque<Word>,
}

impl Transcript {
    /// Adds the text of the frame at `position`, which will play at `at` unless it is muted.
    pub fn add(&mut self, text: &[u8], position: u64, at: Duration, muted: bool) {
        let unfinished = |word: &&mut Word| word.text.len() < LONGEST_WORD && at < word.at + GAP_BETWEEN_LINES;
        if let Some(word) = self.words.back_mut().filter(unfinished).filter(|_| !text.starts_with(b" ")) {
            return word.text.extend_from_slice(text);
        }
        if self.words.len() == MOST_WORDS {
            self.words.pop_front();
        }
        self.words.push_back(Word { text: text.to_vec(), at, position, heard: !muted, cut_after: false });
    }

    /// Nothing from this position on was played. A word that had begun is kept.
    pub fn drop_from(&mut self, position: u64) {
        self.words.iter_mut().rev().take_while(|word| word.position >= position).for_each(|word| word.heard = false);
    }

    /// Ends the present line as interrupted.
    pub fn interrupt(&mut self) {
        if let Some(word) = self.words.back_mut() {
            word.cut_after = true;
        }
    }

    pub fn lines(&self) -> Vec<Line> {
        let mut lines: Vec<Line> = Vec::new();
        for word in &self.words {
            let continues = |line: &Line| {
                let was_cut = line.interrupted || !line.unheard.is_empty();
                word.at < line.last_word + GAP_BETWEEN_LINES && !(was_cut && word.heard)
            };
            let mut line = lines.pop_if(|line| continues(line)).unwrap_or(Line { start: word.at, ..Line::default() });
            (line.last_word, line.interrupted) = (word.at, line.interrupted || word.cut_after);
            let part = if word.heard { &mut line.heard } else { &mut line.unheard };
            let text = String::from_utf8_lossy(&word.text);
            part.push_str(if part.is_empty() { text.trim_start() } else { &text });
            lines.push(line);
        }
        lines
    }
}
