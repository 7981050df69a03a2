//! Byte-pair encoding of one word: its characters form a linked list, and a heap yields the best
//! pair of neighbours until none can merge.
//!
//! A word can be a whole document, so it is merged one window at a time, with each window
//! restarting from a token near the end of the previous one. The result is exact: a token sequence
//! is the encoding of its text if each adjacent pair is the encoding of that pair's text. It is
//! therefore enough to check that both windows produce the same token at each seam.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Kind, Merges, Vocabulary};

/// The id of a character that the vocabulary lacks.
const MISSING: u32 = u32::MAX;
/// The link before the first symbol, and from one that has been merged away.
const NOWHERE: u32 = u32::MAX;
/// Characters merged at a time, at 32 bytes or so each.
const WINDOW: usize = 4096;

/// What becomes of a character that the vocabulary lacks, tried in this order.
#[derive(Debug, Default)]
pub(crate) struct Fallback {
    /// Spell it with tokens such as `<0x0A>`.
    pub(crate) bytes: bool,
    pub(crate) unknown: Option<u32>,
    /// One unknown token stands for a whole run.
    pub(crate) fuse_unknown: bool,
    /// Drop it before merging, so that its neighbours may join.
    pub(crate) drop_first: bool,
}

#[derive(Debug)]
pub(crate) struct Bpe {
    pub(crate) vocabulary: Vocabulary,
    pub(crate) merges: Merges,
    pub(crate) fallback: Fallback,
    /// A word that is a token is taken whole, whatever the merges would make of it.
    pub(crate) whole_words: bool,
}

/// Buffers that are reused from word to word.
#[derive(Default)]
pub(super) struct Scratch {
    part: String,
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Reverse<Proposal>>,
}

#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    /// Its offset in the part. It ends where `next` starts.
    start: u32,
    previous: u32,
    next: u32,
}

/// Ordered by rank, then leftmost first. It is stale once the pair no longer ends at `after`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Proposal {
    rank: u32,
    left: u32,
    after: u32,
    id: u32,
}

impl Bpe {
    pub(super) fn encode(&self, word: &str, scratch: &mut Scratch, tokens: &mut Vec<u32>) {
        match self.whole_words.then(|| self.text_id(word)).flatten() {
            Some(id) => tokens.push(id),
            None => self.encode_in_windows(word, WINDOW, scratch, tokens),
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.vocabulary.heap_bytes() + self.merges.heap_bytes()
    }

    fn encode_in_windows(
        &self,
        word: &str,
        window: usize,
        scratch: &mut Scratch,
        tokens: &mut Vec<u32>,
    ) {
        let first_token = tokens.len();
        let mut characters = word.chars().filter(|&character| !self.drops(character)).peekable();
        let (mut seam_len, mut after_unknown) = (None, false);
        scratch.part.clear();
        while characters.peek().is_some() {
            scratch.part.extend(characters.by_ref().take(window));
            self.merge(scratch);
            if seam_len.is_some_and(|len| {
                scratch.merged().next().is_some_and(|(_, text)| text.len() != len)
            }) {
                tokens.truncate(first_token);
                return self.encode_in_windows(word, window.saturating_mul(8), scratch, tokens);
            }
            let overlap = if characters.peek().is_some() { window / 4 } else { 0 };
            let mut settled = 0;
            seam_len = None;
            for (id, text) in scratch.merged() {
                if settled + text.len() + overlap > scratch.part.len() {
                    seam_len = Some(text.len());
                    break;
                }
                settled += text.len();
                let was_unknown = std::mem::take(&mut after_unknown);
                if id != MISSING {
                    tokens.push(id);
                } else if let Some(ids) = self.byte_ids(text) {
                    tokens.extend(ids);
                } else {
                    after_unknown = self.fallback.fuse_unknown;
                    tokens.extend(self.fallback.unknown.filter(|_| !was_unknown));
                }
            }
            scratch.part.drain(..settled);
        }
    }

    /// Merges `scratch.part` into `scratch.symbols`, whose last only marks where the text ends.
    fn merge(&self, scratch: &mut Scratch) {
        let Scratch { part, symbols, queue } = scratch;
        let characters = part.char_indices().map(|(start, character)| {
            (start, self.text_id(&part[start..start + character.len_utf8()]).unwrap_or(MISSING))
        });
        symbols.clear();
        for ((start, id), index) in characters.chain([(part.len(), MISSING)]).zip(0u32..) {
            let previous = index.checked_sub(1).unwrap_or(NOWHERE);
            symbols.push(Symbol { id, start: start as u32, previous, next: index + 1 });
        }
        let end = symbols.len() as u32 - 1;
        let propose = |symbols: &[Symbol], left: u32| {
            let first = symbols.get(left as usize).filter(|first| first.next != end)?;
            let second = symbols[first.next as usize];
            let joined = &part[first.start as usize..symbols[second.next as usize].start as usize];
            let merge = self.merges.find(&self.vocabulary, first.id, second.id, joined)?;
            Some(Reverse(Proposal { rank: merge.rank, left, after: second.next, id: merge.id }))
        };
        queue.extend((0..end).filter_map(|left| propose(symbols, left)));
        while let Some(Reverse(Proposal { left, after, id, .. })) = queue.pop() {
            let Symbol { previous, next: right, .. } = symbols[left as usize];
            if symbols.get(right as usize).is_none_or(|second| second.next != after) {
                continue;
            }
            symbols[right as usize].next = NOWHERE;
            symbols[left as usize].id = id;
            symbols[left as usize].next = after;
            symbols[after as usize].previous = left;
            queue.extend(propose(symbols, previous));
            queue.extend(propose(symbols, left));
        }
    }

    fn text_id(&self, text: &str) -> Option<u32> {
        self.vocabulary.id(text).filter(|&id| self.vocabulary.kind(id) != Kind::Control)
    }

    fn byte_ids(&self, text: &str) -> Option<Vec<u32>> {
        let id = |byte| self.vocabulary.id(&format!("<0x{byte:02X}>"));
        self.fallback.bytes.then(|| text.bytes().map(id).collect())?
    }

    fn drops(&self, character: char) -> bool {
        let mut buffer = [0; 4];
        let text = character.encode_utf8(&mut buffer);
        self.fallback.drop_first && self.text_id(text).is_none() && self.byte_ids(text).is_none()
    }
}

impl Scratch {
    /// The id and text of each symbol that is left.
    fn merged(&self) -> impl Iterator<Item = (u32, &str)> {
        let next = |symbol: &Symbol| self.symbols.get(symbol.next as usize);
        std::iter::successors(self.symbols.first(), move |symbol| next(symbol)).filter_map(
            move |symbol| {
                Some((symbol.id, &self.part[symbol.start as usize..next(symbol)?.start as usize]))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tokenizer::VocabularySize;

    proptest! {
        #[test]
        fn small_windows_give_the_tokens_of_merging_all_at_once(
            longer in prop::collection::btree_map("[aé]{2,4}", 0u8..4, 0..16),
            word in "[aé]{0,120}",
            window in 4usize..12,
        ) {
            let scored = [("a", 0), ("é", 0)].into_iter().chain(longer.iter().map(|(text, &score)| (&**text, score)));
            let (texts, scores): (Vec<_>, Vec<_>) = scored.unzip();
            let id = |text: &str| texts.iter().position(|&token| token == text);

            let mut pieces: Vec<String> = word.chars().map(String::from).collect();
            let score = |pair: &[String]| Some(Reverse(scores[id(&pair.concat())?]));
            while let Some((_, at)) = pieces.windows(2).zip(0..).filter_map(|(pair, at)| Some((score(pair)?, at))).min() {
                let right = pieces.remove(at + 1);
                pieces[at] += &right;
            }

            let mut census = VocabularySize::default();
            (0..).zip(&texts).for_each(|(id, text)| census.count(id, text));
            let mut vocabulary = Vocabulary::with_room("", &census).unwrap();
            prop_assert!((0..).zip(&texts).all(|(id, text)| vocabulary.define(id, text, Kind::Merged)));
            let merges = Merges::scored(scores.iter().copied().map(f32::from));
            let bpe = Bpe { vocabulary, merges, fallback: Fallback::default(), whole_words: false };
            let mut tokens = Vec::new();
            bpe.encode_in_windows(&word, window, &mut Scratch::default(), &mut tokens);
            prop_assert_eq!(tokens.iter().map(|&id| texts[id as usize]).collect::<Vec<_>>(), pieces);
        }
    }
}
