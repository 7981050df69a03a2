//! Byte-pair encoding of one word: its characters form a linked list, and a heap yields the best
//! pair of neighbours until none can merge.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::merges::Bonds;
use super::{Kind, Merges, Vocabulary};

/// The id of a character that the vocabulary lacks.
const MISSING: u32 = u32::MAX;
/// The link before the first symbol, and from one that has been merged away.
const NOWHERE: u32 = u32::MAX;
/// A word is merged in parts of at least this many characters.
const PART: usize = 64;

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
    merges: Merges,
    bonds: Bonds,
    fallback: Fallback,
    /// A word that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool,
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
    pub(crate) fn new(
        vocabulary: Vocabulary,
        merges: Merges,
        fallback: Fallback,
        whole_words: bool,
    ) -> Self {
        Self { bonds: Bonds::new(&vocabulary), vocabulary, merges, fallback, whole_words }
    }

    pub(super) fn encode(&self, word: &str, scratch: &mut Scratch, tokens: &mut Vec<u32>) {
        if self.whole_words
            && let Some(id) = self.text_id(word)
        {
            return tokens.push(id);
        }
        let mut last = ' ';
        for character in word.chars() {
            let id = self.text_id(character.encode_utf8(&mut [0; 4])).unwrap_or(MISSING);
            if id == MISSING && self.fallback.drop_first && self.byte_ids(character).is_none() {
                continue;
            }
            if scratch.symbols.len() >= PART
                && id != MISSING
                && !self.bonds.may_join(last, character)
            {
                self.flush(scratch, tokens);
            }
            scratch.push(id);
            scratch.part.push(character);
            last = character;
        }
        self.flush(scratch, tokens);
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.vocabulary.heap_bytes() + self.merges.heap_bytes() + self.bonds.heap_bytes()
    }

    fn text_id(&self, text: &str) -> Option<u32> {
        self.vocabulary.id(text).filter(|&id| self.vocabulary.kind(id) != Kind::Control)
    }

    /// Merges the part that has been gathered, and moves its tokens out.
    fn flush(&self, scratch: &mut Scratch, tokens: &mut Vec<u32>) {
        let end = scratch.symbols.len() as u32;
        scratch.push(MISSING);
        self.merge(scratch, end);
        let (mut index, mut after_unknown) = (0, false);
        while index != end {
            let Symbol { id, start, next, .. } = scratch.symbols[index as usize];
            let character = scratch.part[start as usize..].chars().next().unwrap_or_default();
            let was_unknown = std::mem::take(&mut after_unknown);
            if id != MISSING {
                tokens.push(id);
            } else if let Some(ids) = self.byte_ids(character) {
                tokens.extend(ids);
            } else {
                after_unknown = self.fallback.fuse_unknown;
                tokens.extend(self.fallback.unknown.filter(|_| !was_unknown));
            }
            index = next;
        }
        scratch.symbols.clear();
        scratch.part.clear();
    }

    /// `end` is the index of a last symbol that only marks where the text ends.
    fn merge(&self, scratch: &mut Scratch, end: u32) {
        let Scratch { part, symbols, queue } = scratch;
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

    fn byte_ids(&self, character: char) -> Option<Vec<u32>> {
        if !self.fallback.bytes {
            return None;
        }
        let id = |byte| self.vocabulary.id(&format!("<0x{byte:02X}>"));
        character.encode_utf8(&mut [0; 4]).bytes().map(id).collect()
    }
}

impl Scratch {
    fn push(&mut self, id: u32) {
        let index = self.symbols.len() as u32;
        let previous = index.checked_sub(1).unwrap_or(NOWHERE);
        self.symbols.push(Symbol { id, start: self.part.len() as u32, previous, next: index + 1 });
    }
}
