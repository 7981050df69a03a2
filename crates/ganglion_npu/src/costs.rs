//! What the back end on ONNX Runtime takes of a memory budget.
//!
//! At any moment it holds no more than [`Provider::library_bytes`], the [`Costs::resident`] of each
//! loaded block, and the largest [`Costs::passing`] of the blocks that it is given.
//!
//! The CPU provider's figures bound what was measured on x86 Linux, and QNN's what was measured on
//! its simulator. Nothing was measured for `CoreML`, which is given QNN's.

use crate::{
    BATCH_SIZES, Provider, Shape,
    block::{Encoding, GROUP},
};

const KIB: u64 = 1 << 10;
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
    ///
    /// Half of what a load takes is in the C heap, where the GNU allocator may keep it for the next
    /// load unless the program has fixed `M_MMAP_THRESHOLD`.
    pub fn passing(&self) -> u64 {
        self.load.max(self.load / 2 + self.run.max(self.streamed))
    }
}

impl Provider {
    /// An upper bound on what an open back end takes without any block, in bytes: the libraries'
    /// pages and heaps, and the sessions that are kept for streaming.
    pub fn library_bytes(self) -> u64 {
        match self {
            Self::Cpu => 32 * MIB,
            Self::Qnn | Self::CoreMl => 240 * MIB,
        }
    }

    /// What a block of this shape takes.
    pub fn costs(self, shape: Shape) -> Costs {
        let [hidden, neurons, widest] = [shape.hidden(), shape.neurons(), shape.widest]
            .map(|side| side.next_multiple_of(GROUP) as u64);
        // The three matrices' bytes, from the bits that a weight takes by the width of its code.
        let weights = |bits: fn(Option<u64>) -> u64| {
            let codes = self.encodings(shape).map(|it| it.bits().map(|bits| bits as u64));
            codes.map(bits).iter().sum::<u64>() * hidden * neurons / 8
        };
        // The largest batch in F32: the inputs and outputs with their copies, and a few operators'.
        let rows = BATCH_SIZES[BATCH_SIZES.len() - 1] as u64;
        let batch = |neurons| rows * (6 * hidden + 8 * neurons) * 4 + 256 * KIB;
        let cluster = 3 * hidden * widest;
        match self {
            Self::Cpu => Costs {
                // For 32 codes it keeps the scale twice and a sum, in F32, and for 8 bits two sums.
                resident: weights(|code| code.map_or(16, |bits| bits + 2 + bits / 4)) + 512 * KIB,
                // The model, and the copies that are parsed from it.
                load: weights(|code| code.map_or(32, |bits| 3 * bits + 3)) + MIB,
                // F16 weights are widened for each run.
                run: batch(neurons) + weights(|code| code.map_or(32, |_| 0)),
                streamed: batch(widest) + cluster * (2 + 4),
            },
            Self::Qnn | Self::CoreMl => Costs {
                // A session keeps the constants and what it compiles them to.
                resident: BATCH_SIZES.len() as u64
                    * (weights(|code| 2 * code.unwrap_or(16) + 6) + 3 * MIB),
                load: weights(|code| 3 * code.unwrap_or(16) + 20) + 12 * MIB,
                run: batch(neurons) + 4 * MIB,
                streamed: batch(widest) + cluster * (2 + 4) + 12 * MIB,
            },
        }
    }

    /// How its graphs hold a block's gate, up and down matrices.
    pub(crate) fn encodings(self, shape: Shape) -> [Encoding; 3] {
        if self == Self::CoreMl { [Encoding::Halves; 3] } else { shape.encodings }
    }
}
