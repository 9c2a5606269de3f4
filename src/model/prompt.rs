//! PersonaPlex's prompt: frames that the agent seems to have spoken before the call.

use anyhow::{Result, ensure};

use super::cells::{AgentFrame, PADDING, SILENCE};
use super::tokenizer::Tokenizer;
use crate::engine::model::Codes;

/// The caller's codes throughout a prompt: a 440 Hz tone.
pub const SINE: Codes = [430, 1268, 381, 1611, 1095, 1495, 56, 472];
/// Silent frames on each side of the text.
const GAP: usize = 6;
/// Bounds the tokenizer's work. No window holds a longer role.
const MAX_ROLE_BYTES: usize = 64 * 1024;

/// The prompt for a voice, which may be empty, and a role of at most `max_tokens`.
pub fn frames(tokenizer: &Tokenizer, voice: &[Codes], role: &str, max_tokens: usize) -> Result<Vec<AgentFrame>> {
    let too_long = || format!("the prompt is longer than this model's limit of {max_tokens} tokens; shorten it");
    ensure!(role.len() <= MAX_ROLE_BYTES, too_long());
    let tokens = tokenizer.encode(&format!("<system> {} <system>", role.trim()))?;
    ensure!(tokens.len() <= max_tokens, too_long());
    let voice = voice.iter().map(|&codes| AgentFrame { text: PADDING, codes });
    let text = tokens.into_iter().map(|text| AgentFrame { text, codes: SILENCE });
    Ok(voice.chain([AgentFrame::SILENT; GAP]).chain(text).chain([AgentFrame::SILENT; GAP]).collect())
}
