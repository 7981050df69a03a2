//! Pre-tokenization: a chain of steps, each of which hands pieces of its input to the next. Words
//! reach the end one at a time, so a text's words are never held together.

use std::ops::Range;

use serde::Deserialize;

use super::{Pattern, spelling};
use crate::TextError;

/// How GPT-2 splits words, as do all `ByteLevel` pre-tokenizers.
pub(crate) const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

#[derive(Debug)]
pub(crate) enum Step {
    Split {
        pattern: Pattern,
        matches: Matches,
        invert: bool,
    },
    /// Writes each space as `space`, and starts the piece with one if `padding` says so.
    Spaces {
        space: char,
        padding: Padding,
    },
    /// Writes each byte as a printable character.
    Bytes,
}

/// What a split does with the pattern's matches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub(crate) enum Matches {
    Isolated,
    Removed,
    MergedWithPrevious,
    MergedWithNext,
    Contiguous,
}

/// Which pieces get a space in front, unless they have one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Padding {
    Always,
    First,
    Never,
}

impl Step {
    pub(crate) fn split(
        file: &'static str,
        pattern: &str,
        matches: Matches,
    ) -> Result<Self, TextError> {
        Ok(Self::Split { pattern: Pattern::new(file, pattern)?, matches, invert: false })
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of::<Self>()
            + if let Self::Split { pattern, .. } = self { pattern.heap_bytes() } else { 0 }
    }
}

/// Calls `visit` with each word of `piece`. `first` says whether the piece opens the whole text.
pub(super) fn for_each(
    steps: &[Step],
    piece: &str,
    first: bool,
    visit: &mut dyn FnMut(&str) -> Result<(), TextError>,
) -> Result<(), TextError> {
    if piece.is_empty() {
        return Ok(());
    }
    let Some((step, rest)) = steps.split_first() else {
        return visit(piece);
    };
    match *step {
        Step::Split { ref pattern, matches, invert } => {
            let mut emit = |word: Range<usize>| {
                for_each(rest, &piece[word.clone()], first && word.start == 0, visit)
            };
            let (mut word, mut after_match) = (0..0, false);
            pattern.partition(piece, |range, is_match| {
                let is_match = is_match != invert;
                if matches.joins(after_match, is_match) {
                    word.end = range.end;
                } else {
                    emit(std::mem::replace(&mut word, range))?;
                }
                if is_match && matches == Matches::Removed {
                    word.start = word.end;
                }
                after_match = is_match;
                Ok(())
            })?;
            emit(word)
        }
        Step::Spaces { space, padding } => {
            let pads = padding == Padding::Always || padding == Padding::First && first;
            let pad = (pads && !piece.starts_with([' ', space])).then_some(space);
            let written =
                piece.chars().map(|character| if character == ' ' { space } else { character });
            for_each(rest, &pad.into_iter().chain(written).collect::<String>(), first, visit)
        }
        Step::Bytes => {
            let mut written = String::with_capacity(2 * piece.len());
            written.extend(piece.bytes().map(spelling::byte_to_char));
            for_each(rest, &written, first, visit)
        }
    }
}

impl Matches {
    /// Whether two neighbours belong to one word, given which of them are matches.
    fn joins(self, left: bool, right: bool) -> bool {
        match self {
            Self::Isolated | Self::Removed => false,
            Self::MergedWithPrevious => !left && right,
            Self::MergedWithNext => left && !right,
            Self::Contiguous => left == right,
        }
    }
}
