//! SentencePiece's unigram tokenizer with byte fallback.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use sentencepiece_model::{ModelType, SentencePieceModel, Type};

use super::cells::{PADDING, WORD_START};

/// How pieces spell a space.
const SPACE: &str = "\u{2581}";
/// How far below the rarest piece SentencePiece scores a character that has none.
const UNKNOWN_PENALTY: f32 = 10.0;

pub struct Tokenizer {
    /// What each token prints.
    texts: Vec<Bytes>,
    /// Each piece's token and score.
    pieces: HashMap<String, (i32, f32)>,
    longest_piece: usize,
    byte_tokens: [i32; 256],
    unknown_score: f32,
    leading_space: bool,
    squeeze_spaces: bool,
    /// A unigram model that leaves characters as they are. Any other can only print.
    can_encode: bool,
}

impl Tokenizer {
    pub fn parse(file: &[u8]) -> Result<Self> {
        let model = SentencePieceModel::from_slice(file)?;
        let normaliser = model.normalizer().context("it has no normaliser")?;
        let unigram = model.trainer().is_some_and(|trainer| trainer.model_type() == ModelType::Unigram);
        let mut tokenizer = Self {
            byte_tokens: [WORD_START; 256],
            leading_space: normaliser.add_dummy_prefix(),
            squeeze_spaces: normaliser.remove_extra_whitespaces(),
            can_encode: unigram && normaliser.precompiled_charsmap().is_empty(),
            ..Self::bytes_only()
        };
        for (token, piece) in (0..).zip(model.pieces()) {
            let text = match piece.r#type() {
                Type::Normal | Type::UserDefined => {
                    tokenizer.pieces.insert(piece.piece().to_owned(), (token, piece.score()));
                    tokenizer.longest_piece = tokenizer.longest_piece.max(piece.piece().len());
                    tokenizer.unknown_score = tokenizer.unknown_score.min(piece.score() - UNKNOWN_PENALTY);
                    piece.piece().replace(SPACE, " ").into_bytes()
                }
                Type::Byte => {
                    let byte = u8::from_str_radix(piece.piece().trim_start_matches("<0x").trim_end_matches('>'), 16)?;
                    tokenizer.byte_tokens[usize::from(byte)] = token;
                    vec![byte]
                }
                Type::Unknown | Type::Control | Type::Unused => Vec::new(),
            };
            // Unlike `Bytes::from`, this never allocates when it is cloned.
            tokenizer.texts.push(Bytes::from_owner(text));
        }
        Ok(tokenizer)
    }

    /// For made-up weights: encodes a byte to a token, and prints nothing.
    pub fn bytes_only() -> Self {
        Self {
            texts: Vec::new(),
            pieces: HashMap::new(),
            longest_piece: 0,
            byte_tokens: std::array::from_fn(|byte| PADDING + 1 + byte as i32),
            unknown_score: -UNKNOWN_PENALTY,
            leading_space: true,
            squeeze_spaces: true,
            can_encode: true,
        }
    }

    pub fn vocabulary(&self) -> usize {
        self.texts.len()
    }

    /// The UTF-8 bytes that a token of the text stream prints. They may be part of a character.
    pub fn text(&self, token: i32) -> Bytes {
        let printed = self.texts.get(token as usize).filter(|_| token != PADDING && token != WORD_START);
        printed.cloned().unwrap_or_default()
    }

    /// The likeliest split of `text`, by Viterbi's algorithm.
    pub fn encode(&self, text: &str) -> Result<Vec<i32>> {
        ensure!(self.can_encode, "the tokenizer is not a unigram model with identity normalisation; use no prompt");
        let text = self.normalise(text);
        // For each end, the best score and the start of the last piece.
        let mut best = vec![(f32::NEG_INFINITY, 0); text.len() + 1];
        best[0].0 = 0.0;
        for (start, character) in text.char_indices() {
            let shortest = start + character.len_utf8();
            for end in shortest..=(start + self.longest_piece).clamp(shortest, text.len()) {
                let known = text.get(start..end).and_then(|piece| self.pieces.get(piece)).map(|&(_, score)| score);
                let score = known.or((end == shortest).then_some(self.unknown_score));
                if let Some(total) = score.map(|score| best[start].0 + score).filter(|&total| total > best[end].0) {
                    best[end] = (total, start);
                }
            }
        }
        let (mut tokens, mut end) = (Vec::new(), text.len());
        while end > 0 {
            let piece = &text[best[end].1..end];
            match self.pieces.get(piece) {
                Some(&(token, _)) => tokens.push(token),
                None => tokens.extend(piece.bytes().rev().map(|byte| self.byte_tokens[usize::from(byte)])),
            }
            end = best[end].1;
        }
        tokens.reverse();
        Ok(tokens)
    }

    fn normalise(&self, text: &str) -> String {
        let words: Vec<_> = text.split(' ').filter(|word| !(self.squeeze_spaces && word.is_empty())).collect();
        let joined = words.join(SPACE);
        if self.leading_space && !joined.is_empty() { format!("{SPACE}{joined}") } else { joined }
    }
}
