//! Upper bounds on the memory that the ONNX Runtime back end uses.
//!
//! At any moment it holds no more than [`Provider::library_bytes`], the [`Costs::resident`] of each
//! loaded block, and the largest [`Costs::passing`] of the blocks that it is given.
//!
//! The CPU provider's bounds are from measurements on x86 Linux, and QNN's from its simulator.
//! `CoreML` was not measured, and uses QNN's bounds.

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
    /// Held while the block is loaded: its sessions and their copies of the weights.
    pub resident: u64,
    /// Needed while the block is being loaded, in addition to `resident`.
    pub load: u64,
    /// Needed while a job of any length runs on the loaded block, in addition to `resident`.
    pub run: u64,
    /// Needed while a job of any length runs with the block streamed.
    pub streamed: u64,
}

impl Costs {
    /// The peak temporary memory of any one call. Calls never overlap.
    ///
    /// Half of a load's memory is in the C heap, where glibc may keep it for the next load unless
    /// the program has set `M_MMAP_THRESHOLD`. The result allows for that.
    pub fn passing(&self) -> u64 {
        self.load.max(self.load / 2 + self.run.max(self.streamed))
    }
}

impl Provider {
    /// An upper bound on the memory of an open back end with no blocks loaded, in bytes: the
    /// libraries' pages and heaps, and the sessions that are kept for streaming.
    pub fn library_bytes(self) -> u64 {
        match self {
            Self::Cpu => 32 * MIB,
            Self::Qnn | Self::CoreMl => 240 * MIB,
        }
    }

    /// Upper bounds on the memory that a block of this shape needs.
    pub fn costs(self, shape: Shape) -> Costs {
        let [hidden, neurons, widest] = [shape.hidden(), shape.neurons(), shape.widest]
            .map(|side| side.next_multiple_of(GROUP) as u64);
        // The three matrices' size in bytes. `bits` maps a code width to the bits used per weight.
        let weights = |bits: fn(Option<u64>) -> u64| {
            let codes = self.encodings(shape).map(|it| it.bits().map(|bits| bits as u64));
            codes.map(bits).iter().sum::<u64>() * hidden * neurons / 8
        };
        // The largest batch in F32: inputs, outputs, their copies and a few intermediate tensors.
        let rows = BATCH_SIZES[BATCH_SIZES.len() - 1] as u64;
        let batch = |neurons| rows * (6 * hidden + 8 * neurons) * 4 + 256 * KIB;
        let cluster = 3 * hidden * widest;
        match self {
            Self::Cpu => Costs {
                // For 32 codes it keeps the scale twice and a sum, in F32, and for 8 bits two sums.
                resident: weights(|code| code.map_or(16, |bits| bits + 2 + bits / 4)) + 512 * KIB,
                // The serialised model, and the copies that are parsed from it.
                load: weights(|code| code.map_or(32, |bits| 3 * bits + 3)) + MIB,
                // F16 weights are widened for each run.
                run: batch(neurons) + weights(|code| code.map_or(32, |_| 0)),
                streamed: batch(widest) + cluster * (2 + 4),
            },
            Self::Qnn | Self::CoreMl => Costs {
                // A session keeps both the constants and their compiled form.
                resident: BATCH_SIZES.len() as u64
                    * (weights(|code| 2 * code.unwrap_or(16) + 6) + 3 * MIB),
                load: weights(|code| 3 * code.unwrap_or(16) + 20) + 12 * MIB,
                run: batch(neurons) + 4 * MIB,
                streamed: batch(widest) + cluster * (2 + 4) + 12 * MIB,
            },
        }
    }

    /// The encodings that this provider's graphs use for the gate, up and down matrices.
    pub(crate) fn encodings(self, shape: Shape) -> [Encoding; 3] {
        if self == Self::CoreMl { [Encoding::Halves; 3] } else { shape.encodings }
    }
}
