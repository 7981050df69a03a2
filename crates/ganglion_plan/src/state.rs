//! The per-sequence state of a recurrent layer.

use ganglion_kernels::DeltaHead;
use ganglion_model::{Architecture, Mixer, NGrams};

use crate::MAX_DRAFT;

/// The sizes of one layer's state: its matrices, and a journal of its latest inputs.
///
/// The matrices lag behind the sequence, and the journal holds the positions that have not been folded
/// into them yet. That lets rejected draft tokens be rolled back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateShape {
    /// The number of floats in all the heads' matrices.
    pub matrices: usize,
    /// The number of floats in a row of the journal.
    pub width: usize,
    /// The number of floats in a position's input projection. The first `width` are its journal row.
    pub projected: usize,
    /// How many earlier rows the convolution reads for each position.
    pub history: usize,
}

impl StateShape {
    /// The maximum number of positions that the matrices lag by: all those of a pass that verifies
    /// draft tokens.
    pub const LAG: usize = MAX_DRAFT + 1;

    /// The state of a `mixer`, if it has one. For attention with an indexer, that is the keys of the
    /// unfinished block.
    pub fn of(mixer: Mixer, hidden: usize) -> Option<Self> {
        match mixer {
            Mixer::DeltaNet(net) => {
                let matrices = net.value_heads * DeltaHead::state_len(net.key_dim, net.value_dim);
                let width = net.channels() + 2 * net.value_heads;
                let gates = if net.grouped_input { mixer.width(hidden) } else { 0 };
                Some(Self { matrices, width, projected: width + gates, history: net.taps - 1 })
            }
            Mixer::Mamba(it) => {
                let matrices = it.heads * DeltaHead::state_len(it.state_dim, it.head_dim);
                let width = it.channels() + it.heads;
                Some(Self { matrices, width, projected: width, history: it.taps - 1 })
            }
            Mixer::Attention(attention) => attention.indexer.map(|it| Self {
                matrices: 0,
                width: it.head_dim,
                projected: (1 + it.heads) * it.head_dim,
                history: it.block - 1,
            }),
            Mixer::Convolution(it) => Some(Self {
                matrices: 0,
                width: hidden,
                projected: 3 * hidden,
                history: it.taps - 1,
            }),
            _ => None,
        }
    }

    /// The state of the convolution over n-gram embeddings, in a residual stream of this `width`.
    pub fn of_ngrams(ngrams: &NGrams, width: usize) -> Self {
        let history = (ngrams.taps - 1) * ngrams.multipliers.len();
        Self { matrices: 0, width, projected: width, history }
    }

    /// All of a `model`'s states: one entry per layer, followed by one per n-gram table.
    pub fn all(model: &Architecture) -> impl Iterator<Item = Option<Self>> {
        let ngrams =
            model.ngrams.iter().map(|it| Some(Self::of_ngrams(it, model.residual_width())));
        model.layers.iter().map(|layer| Self::of(layer.mixer, model.hidden)).chain(ngrams)
    }

    /// The number of rows in the journal.
    pub const fn rows(self) -> usize {
        Self::LAG + self.history
    }

    /// The number of floats in all.
    pub const fn floats(self) -> usize {
        self.matrices + self.rows() * self.width
    }
}

const _: () = assert!(StateShape::LAG <= DeltaHead::BLOCK);
