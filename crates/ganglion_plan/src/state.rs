//! What a recurrent layer keeps of a sequence.

use ganglion_kernels::DeltaHead;
use ganglion_model::Mixer;

use crate::MAX_DRAFT;

/// The sizes of one layer's state: its matrices, and a journal of its latest inputs.
///
/// The matrices lag behind the sequence, and the journal has the positions that they lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateShape {
    /// The number of floats in all the heads' matrices.
    pub matrices: usize,
    /// The number of floats in a row of the journal.
    pub width: usize,
    /// The number of floats that a position is projected to. They start with its journal's row.
    pub projected: usize,
    /// How many rows before its own a position is convolved with.
    pub history: usize,
}

impl StateShape {
    /// The most positions that the matrices lag by: all those of a pass that checks draft tokens.
    pub const LAG: usize = MAX_DRAFT + 1;

    /// That of a `mixer`, if it is recurrent.
    pub fn of(mixer: Mixer, hidden: usize) -> Option<Self> {
        match mixer {
            Mixer::DeltaNet(net) => {
                let matrices = net.value_heads * DeltaHead::state_len(net.key_dim, net.value_dim);
                let width = net.channels() + 2 * net.value_heads;
                Some(Self { matrices, width, projected: width, history: net.taps - 1 })
            }
            Mixer::Convolution(it) => Some(Self {
                matrices: 0,
                width: hidden,
                projected: 3 * hidden,
                history: it.taps - 1,
            }),
            _ => None,
        }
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
