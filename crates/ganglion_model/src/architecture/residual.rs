//! What some models do to the residual stream between their blocks.

use serde::{Deserialize, Serialize};

/// Hyper-connections: a residual of several streams, each of which starts as the token's embedding.
/// In place of its norm, a block has four parts that say how it reads and writes them:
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
    /// The layer that they come before.
    pub layer: usize,
    /// A factor for a token and for each one before it, as far as the longest n-gram goes.
    pub multipliers: Vec<u64>,
    /// Each head's first row and its number of rows. As many hash two tokens as hash three, and so on.
    pub heads: Vec<(u64, u64)>,
    /// The token that no n-gram reaches past. It stands in for those beyond it.
    pub separator: u32,
    /// The number of rows in the table.
    pub rows: usize,
    /// How many of those each of a checkpoint's tensors has, but for the last. In a pack each such
    /// shard starts a panel.
    pub shard_rows: usize,
    /// The length of a row.
    pub width: usize,
    /// How many positions the convolution sums.
    pub taps: usize,
}

impl NGrams {
    /// The most tokens in an n-gram.
    pub const LONGEST: usize = 8;

    /// Each head's row of the table as it is laid out, for the first of some `tokens`. The others
    /// are those before it, nearest first.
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

    /// Where a `row` of the checkpoint's table is among those that are laid out.
    pub(crate) fn place(&self, row: usize) -> usize {
        let padded = self.shard_rows.next_multiple_of(ganglion_kernels::PANEL_ROWS);
        row / self.shard_rows * padded + row % self.shard_rows
    }

    /// The width of a token's rows for all the heads.
    pub fn embedding(&self) -> usize {
        self.heads.len() * self.width
    }
}
