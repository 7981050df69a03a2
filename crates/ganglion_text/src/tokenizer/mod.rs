//! A BPE tokenizer stored in flat tables, because any memory that it uses is lost to the weight
//! cache.
//!
//! Text goes through four stages: [`added`] tokens are cut out, the rest is rewritten by the
//! [`normalizer`], split into [`words`], and merged by [`bpe`]. GPT-2's and SentencePiece's
//! tokenizers, from either file format, are settings of those stages.

mod added;
mod bpe;
mod merges;
mod normalizer;
mod pattern;
mod spelling;
mod vocabulary;
mod words;

use std::ops::Range;

use added::Fragment;
pub(crate) use added::{AddedSet, AddedToken};
pub(crate) use bpe::{Bpe, Fallback};
pub(crate) use merges::{Merge, Merges, Pair};
pub(crate) use normalizer::{Normalizer, Rewrite};
pub(crate) use pattern::Pattern;
pub(crate) use spelling::{Spelling, byte_to_char};
pub(crate) use vocabulary::{Kind, Vocabulary, VocabularySize};
pub(crate) use words::{GPT2_WORDS, Matches, Padding, Step};

use crate::TextError;

#[derive(Debug)]
pub(crate) struct Tokenizer {
    /// Looked for in the text as it was given, one set after another.
    pub(crate) added: Vec<AddedSet>,
    pub(crate) normalizer: Normalizer,
    /// Looked for in the normalized text.
    pub(crate) added_normalized: AddedSet,
    /// The control tokens of both kinds, as a user would type them.
    pub(crate) controls: AddedSet,
    pub(crate) steps: Vec<Step>,
    pub(crate) bpe: Bpe,
    pub(crate) spelling: Spelling,
}

impl Tokenizer {
    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        &self.bpe.vocabulary
    }

    /// Tokenizes `text`. A control token that covers one of the sorted `quoted` offsets is taken
    /// for text.
    pub(crate) fn encode(&self, text: &str, quoted: &[usize]) -> Result<Vec<u32>, TextError> {
        let mut fragments = vec![Fragment::Text(0..text.len())];
        for set in &self.added {
            for fragment in std::mem::take(&mut fragments) {
                match fragment {
                    Fragment::Text(range) => set.split(text, range, quoted, &mut fragments),
                    token => fragments.push(token),
                }
            }
        }
        let mut tokens = Vec::new();
        for fragment in fragments {
            match fragment {
                Fragment::Token(id) => tokens.push(id),
                Fragment::Text(range) => {
                    self.encode_between_tokens(text, range, quoted, &mut tokens)?;
                }
            }
        }
        Ok(tokens)
    }

    pub(crate) fn append_bytes(&self, id: u32, bytes: &mut Vec<u8>) {
        self.spelling.append(self.vocabulary().text(id), self.vocabulary().kind(id), bytes);
    }

    /// The control token that `text` starts with.
    pub(crate) fn leading_control(&self, text: &str) -> Option<u32> {
        self.controls.longest(text.as_bytes(), |_| true).map(|token| token.id)
    }

    /// Whether more text could make a control token of `text`.
    pub(crate) fn begins_control(&self, text: &str) -> bool {
        self.controls.has_prefix(text)
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let sets = self.added.iter().chain([&self.added_normalized, &self.controls]);
        sets.map(AddedSet::heap_bytes).chain(self.steps.iter().map(Step::heap_bytes)).sum::<usize>()
            + self.normalizer.heap_bytes()
            + self.bpe.heap_bytes()
    }

    fn encode_between_tokens(
        &self,
        text: &str,
        range: Range<usize>,
        quoted: &[usize],
        tokens: &mut Vec<u32>,
    ) -> Result<(), TextError> {
        let inside = &quoted[quoted.partition_point(|&offset| offset < range.start)..];
        let inside = inside.iter().take_while(|&&offset| offset < range.end);
        let mut quoted: Vec<_> = inside.map(|offset| offset - range.start).collect();
        let opens_text = range.start == 0;
        let text = self.normalizer.apply_tracking(&text[range], &mut quoted);

        let mut fragments = Vec::new();
        self.added_normalized.split(&text, 0..text.len(), &quoted, &mut fragments);
        let mut scratch = bpe::Scratch::default();
        for fragment in fragments {
            match fragment {
                Fragment::Token(id) => tokens.push(id),
                Fragment::Text(range) => {
                    let first = opens_text && range.start == 0;
                    words::for_each(&self.steps, &text[range], first, &mut |word| {
                        if i32::try_from(word.len()).is_err() {
                            return Err(TextError::TooCostly {
                                cause: "it has a word of over 2 GiB",
                            });
                        }
                        self.bpe.encode(word, &mut scratch, tokens);
                        Ok(())
                    })?;
                }
            }
        }
        Ok(())
    }
}
