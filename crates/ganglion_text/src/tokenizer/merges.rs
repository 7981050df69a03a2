//! Which neighbours may join, and which join first: by a ranked list of pairs, or by the score of
//! the token that they would make.

use super::{Kind, Vocabulary};

#[derive(Debug)]
pub(crate) enum Merges {
    /// Row `starts[left]..starts[left + 1]` of `pairs`, sorted by `right`, has the merges of `left`.
    Listed { starts: Vec<u32>, pairs: Vec<Pair> },
    /// SentencePiece's way, with a rank for each token.
    Scored { ranks: Vec<u32> },
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Pair {
    pub(crate) right: u32,
    pub(crate) merge: Merge,
}

/// Lower ranks merge first.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Merge {
    pub(crate) rank: u32,
    pub(crate) id: u32,
}

impl Merges {
    pub(crate) fn scored(scores: impl IntoIterator<Item = f32>) -> Self {
        let rank = |score: f32| {
            // Adding zero makes -0 tie with 0.
            let bits = (score + 0.0).to_bits();
            if score < 0.0 { bits } else { i32::MAX as u32 - bits.min(i32::MAX as u32) }
        };
        let mut ranks: Vec<_> = scores.into_iter().map(rank).collect();
        ranks.shrink_to_fit();
        Self::Scored { ranks }
    }

    /// How two tokens, which spell `joined`, merge. Text never merges into a control token.
    pub(super) fn find(
        &self,
        vocabulary: &Vocabulary,
        left: u32,
        right: u32,
        joined: &str,
    ) -> Option<Merge> {
        let merge = match self {
            Self::Listed { starts, pairs } => {
                let [start, end] = *starts.get(left as usize..)?.first_chunk()?;
                let row = &pairs[start as usize..end as usize];
                let pair = row.get(row.partition_point(|pair| pair.right < right))?;
                (pair.right == right).then_some(pair.merge)?
            }
            Self::Scored { ranks } => {
                let id = vocabulary.id(joined)?;
                Merge { rank: *ranks.get(id as usize)?, id }
            }
        };
        (vocabulary.kind(merge.id) != Kind::Control).then_some(merge)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Listed { starts, pairs } => size_of_val(&**starts) + size_of_val(&**pairs),
            Self::Scored { ranks } => size_of_val(&**ranks),
        }
    }
}

/// The pairs of characters that touch inside some token, as a Bloom filter. No merge can cross a
/// pair that is not in it, so a long word can be cut there without changing its tokens.
#[derive(Debug)]
pub(super) struct Bonds(Vec<u64>);

impl Bonds {
    const LOG2_BITS: u32 = 18;

    pub(super) fn new(vocabulary: &Vocabulary) -> Self {
        let mut words = vec![0; (1 << Self::LOG2_BITS) / 64];
        for text in vocabulary.ids().map(|id| vocabulary.text(id)) {
            for (left, right) in text.chars().zip(text.chars().skip(1)) {
                let bit = Self::bit(left, right);
                words[bit / 64] |= 1 << (bit % 64);
            }
        }
        Self(words)
    }

    pub(super) fn may_join(&self, left: char, right: char) -> bool {
        let bit = Self::bit(left, right);
        self.0[bit / 64] & (1 << (bit % 64)) != 0
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    fn bit(left: char, right: char) -> usize {
        let key = u64::from(left) << 32 | u64::from(right);
        (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - Self::LOG2_BITS)) as usize
    }
}
