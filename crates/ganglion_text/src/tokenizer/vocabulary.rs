//! The token table: every token's text in one string, and an open-addressed index of ids into it.
//! A token costs its text and 15 bytes.

use std::hash::{BuildHasher, RandomState};

use crate::TextError;

/// The same as the limit on a model's vocabulary size.
const MAX_IDS: usize = 1 << 21;
/// Looking for an added token costs up to its length at each byte of a text.
const MAX_TOKEN_BYTES: usize = 2048;

/// What a token is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Built from characters by merging.
    Merged,
    /// Text that is matched whole, such as `<think>`.
    Added,
    /// Markup, such as `<|im_end|>`.
    Control,
    /// An id without text.
    Unused,
}

/// The sizes of a [`Vocabulary`], counted first so that each table is allocated once.
#[derive(Debug, Default)]
pub(crate) struct VocabularySize {
    ids: usize,
    text_bytes: usize,
    longest: usize,
}

impl VocabularySize {
    pub(crate) fn count(&mut self, id: u32, text: &str) {
        self.ids = self.ids.max((id as usize).saturating_add(1));
        self.text_bytes += text.len();
        self.longest = self.longest.max(text.len());
    }

    pub(crate) fn ids(&self) -> usize {
        self.ids
    }
}

const VACANT: u32 = u32::MAX;

#[derive(Debug)]
pub(crate) struct Vocabulary {
    arena: String,
    /// The start and end of each token in `arena`.
    spans: Vec<[u32; 2]>,
    kinds: Vec<Kind>,
    /// Ids by the hash of their text, probed linearly.
    slots: Vec<u32>,
    hasher: RandomState,
}

impl Vocabulary {
    /// Room for the tokens that were counted in `file`, all of them unused so far.
    pub(crate) fn with_room(
        file: &'static str,
        census: &VocabularySize,
    ) -> Result<Self, TextError> {
        for (what, found, limit) in [
            ("token ids", census.ids, MAX_IDS),
            ("bytes in a token", census.longest, MAX_TOKEN_BYTES),
        ] {
            if found > limit {
                return Err(TextError::unsupported(
                    file,
                    format!("{found} {what}"),
                    format!("at most {limit}"),
                ));
            }
        }
        Ok(Self {
            arena: String::with_capacity(census.text_bytes),
            spans: vec![[0, 0]; census.ids],
            kinds: vec![Kind::Unused; census.ids],
            slots: vec![VACANT; census.ids + census.ids / 2 + 1],
            hasher: RandomState::new(),
        })
    }

    /// Defines a token that was counted. Returns false, and changes nothing, if the id already has
    /// another text: each id then takes at most one slot, so that probing always ends.
    pub(crate) fn define(&mut self, id: u32, text: &str, kind: Kind) -> bool {
        if self.text(id).is_empty() && !text.is_empty() {
            let start = self.arena.len() as u32;
            self.arena.push_str(text);
            self.spans[id as usize] = [start, self.arena.len() as u32];
            let slot = self.slot(text);
            self.slots[slot] = id;
        } else if self.text(id) != text {
            return false;
        }
        self.kinds[id as usize] = kind;
        true
    }

    /// One more than the highest id in use.
    pub(crate) fn used_len(&self) -> usize {
        self.kinds.iter().rposition(|&kind| kind != Kind::Unused).map_or(0, |last| last + 1)
    }

    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        Some(self.slots[self.slot(text)]).filter(|&id| id != VACANT)
    }

    /// The token as its file spells it; empty for an id that has none.
    pub(crate) fn text(&self, id: u32) -> &str {
        let [start, end] = self.spans.get(id as usize).copied().unwrap_or_default();
        &self.arena[start as usize..end as usize]
    }

    pub(crate) fn kind(&self, id: u32) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Unused)
    }

    pub(crate) fn ids(&self) -> std::ops::Range<u32> {
        0..self.spans.len() as u32
    }

    /// The length of all the tokens' texts, which is no less than that of their bytes.
    pub(crate) fn text_bytes(&self) -> usize {
        self.arena.capacity()
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.text_bytes()
            + size_of_val(&*self.spans)
            + size_of_val(&*self.kinds)
            + size_of_val(&*self.slots)
    }

    /// The slot that holds `text`, or the vacant one where it belongs.
    fn slot(&self, text: &str) -> usize {
        let hash = u128::from(self.hasher.hash_one(text));
        let mut slot = ((hash * self.slots.len() as u128) >> 64) as usize;
        while self.slots[slot] != VACANT && self.text(self.slots[slot]) != text {
            slot = if slot + 1 == self.slots.len() { 0 } else { slot + 1 };
        }
        slot
    }
}
