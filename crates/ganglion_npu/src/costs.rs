//! What the back end on ONNX Runtime takes of a memory budget.
//!
//! At any moment it holds no more than [`Provider::library_bytes`], the [`Costs::resident`] of each
//! loaded block, and the largest [`Costs::passing`] of the blocks that it is given.

use crate::{
    BATCH_SIZES, Provider, Shape,
    block::{Encoding, GROUP},
};

const MIB: u64 = 1 << 20;

/// Upper bounds on the memory that one block takes, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Costs {
    /// While it is loaded: every session, and its copy of the weights.
    pub resident: u64,
    /// While it is being loaded, on top of `resident`.
    pub load: u64,
    /// While a job of any length runs on it, on top of `resident`.
    pub run: u64,
    /// While a job of any length streams it.
    pub streamed: u64,
}

impl Costs {
    /// The most that a call takes and gives back. Calls come one at a time.
    pub fn passing(&self) -> u64 {
        self.load.max(self.run).max(self.streamed)
    }
}

impl Provider {
    /// An upper bound on what an open back end takes before it has any block, in bytes.
    pub fn library_bytes(self) -> u64 {
        match self {
            Self::Cpu => 32 * MIB,
            Self::Qnn | Self::CoreMl => 160 * MIB,
        }
    }

    /// How its graphs hold a block's gate, up and down matrices.
    pub(crate) fn encodings(self, shape: Shape) -> [Encoding; 3] {
        if self == Self::CoreMl { [Encoding::Halves; 3] } else { shape.encodings }
    }

    /// What a block of this shape takes.
    pub fn costs(self, shape: Shape) -> Costs {
        let matrix = (shape.hidden() * shape.neurons().next_multiple_of(GROUP)) as u64;
        let bytes =
            |encoding: Encoding| matrix * encoding.bits().map_or(16, |bits| bits as u64 + 2) / 8;
        let copy: u64 = self.encodings(shape).into_iter().map(bytes).sum();
        let rows = BATCH_SIZES[BATCH_SIZES.len() - 1];
        let run = (rows * (shape.hidden() + shape.neurons()) * 32) as u64;
        Costs {
            resident: BATCH_SIZES.len() as u64 * (copy + MIB / 4),
            load: 3 * copy,
            run,
            streamed: run + 18 * matrix,
        }
    }
}
