//! Variations on the residual stream: hyper-connections and n-gram embeddings.

use serde::{Deserialize, Serialize};

/// Hyper-connections: several residual streams, each of which starts as the token's embedding. Instead of one
/// norm, each block has four parts that define how it reads and writes the streams:
///
/// ```text
/// n = rms_norm(streams, Norm), for each stream
/// input = mean over the streams of n * sigmoid(Up · silu(Down · n / count))
/// streams += block(input) * 2 * sigmoid(Write · n / count)
/// ```
///
/// The output matrix reads them in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Streams {
    /// The number of streams.
    pub count: usize,
    /// The width between `Down` and `Up`.
    pub rank: usize,
}

/// A table of hashed n-grams, whose rows are added to the [`Streams`] before one layer. With `e` as a
/// token's rows for all the heads, and every norm taken for each stream:
///
/// ```text
/// s = rms_norm(NGramKey · e) · rms_norm(stream) / sqrt(hidden)
/// v = NGramValue · e * sigmoid(sign(s) * sqrt(|s|))
/// stream += v + silu(convolve(rms_norm(v))), over positions that are an n-gram's length apart
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NGrams {
    /// The layer before which the embeddings are added.
    pub layer: usize,
    /// The hash multipliers: one for the current token, and one for each earlier token in the longest n-gram.
    pub multipliers: Vec<u64>,
    /// Each hash head's first row and number of rows. The heads are divided equally among bigrams, trigrams and so on.
    pub heads: Vec<(u64, u64)>,
    /// The token that ends an n-gram. Tokens before it are hashed as this token.
    pub separator: u32,
    /// The number of rows in the table.
    pub rows: usize,
    /// The number of rows in each shard of the table in a checkpoint, except the last. In a pack, each shard
    /// starts a new panel.
    pub shard_rows: usize,
    /// The length of a row.
    pub width: usize,
    /// How many positions the convolution sums.
    pub taps: usize,
}

impl NGrams {
    /// The maximum number of tokens in an n-gram.
    pub const LONGEST: usize = 8;

    /// The row that each head selects, as an index into the pack's table. `tokens` yields the current token
    /// and then the earlier ones, nearest first.
    pub fn rows_for(&self, tokens: impl Iterator<Item = u32>) -> impl Iterator<Item = usize> {
        let mut context = [self.separator; Self::LONGEST];
        let tokens = tokens.enumerate().take_while(|&(back, it)| back == 0 || it != self.separator);
        context.iter_mut().zip(tokens).for_each(|(own, (_, token))| *own = token);
        let terms = context.into_iter().zip(&self.multipliers);
        let hashes = terms.scan(0, |hash, (token, &multiplier)| {
            *hash ^= u64::from(token).wrapping_mul(multiplier);
            Some(*hash)
        });
        let groups = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        hashes.skip(1).zip(groups).flat_map(move |(hash, heads)| {
            heads.iter().map(move |(first, count)| self.place((first + hash % count) as usize))
        })
    }

    /// Maps a `row` of the checkpoint's table to its index in the pack's table.
    pub(crate) fn place(&self, row: usize) -> usize {
        let padded = self.shard_rows.next_multiple_of(ganglion_kernels::PANEL_ROWS);
        row / self.shard_rows * padded + row % self.shard_rows
    }

    /// The width of a token's rows for all the heads.
    pub fn embedding(&self) -> usize {
        self.heads.len() * self.width
    }
}
