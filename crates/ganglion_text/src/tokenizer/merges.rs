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
