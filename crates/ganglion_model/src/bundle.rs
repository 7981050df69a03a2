//! A bundle is one neuron's weights, stored together so that a single read fetches them.
//!
//! ```text
//! header | gate row | up row | down row
//! ```
//!
//! Each row has a checksum of its own in the header, since a reader may stop after the gate.

use std::ops::Range;

use ganglion_kernels::Format;

use crate::{Cluster, ClusterLayout, Tensor, checksum};

/// The shape of a cluster's bundles. Neuron `i` starts `i * bytes()` into the cluster's extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bundle {
    formats: [Format; 3],
    /// Where each row starts, and then where the last ends.
    bounds: [usize; 4],
}

/// One of a neuron's three rows, each with `hidden` weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BundleRow {
    /// Its row of the gate matrix.
    Gate,
    /// Its row of the up matrix.
    Up,
    /// Its column of the down matrix.
    Down,
}

impl BundleRow {
    /// All three, in the order of a bundle.
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

impl Bundle {
    /// The size of the header, which is where the gate row starts.
    pub const HEADER_BYTES: usize = 32;

    /// The formats must suit bundles.
    pub(crate) fn new(formats: [Format; 3], hidden: usize) -> Self {
        let mut bounds = [Self::HEADER_BYTES; 4];
        for (index, format) in formats.into_iter().enumerate() {
            bounds[index + 1] = bounds[index] + format.bundle_row_bytes(hidden);
        }
        Self { formats, bounds }
    }

    /// The size of one bundle in bytes, including its header. It is a multiple of 32.
    pub const fn bytes(&self) -> usize {
        self.bounds[3]
    }

    /// How a row's weights are encoded.
    pub const fn format(&self, row: BundleRow) -> Format {
        self.formats[row as usize]
    }

    /// A row's byte range, relative to the start of the bundle.
    pub const fn range(&self, row: BundleRow) -> Range<usize> {
        self.bounds[row as usize]..self.bounds[row as usize + 1]
    }

    /// Checks a row against its checksum. `bytes` starts at the header, and may end with the row.
    pub fn is_intact(&self, bytes: &[u8], row: BundleRow) -> bool {
        (bytes.get(self.range(row)))
            .is_some_and(|weights| bytes[checksum_range(row)] == checksum(weights).to_le_bytes())
    }

    /// Writes the header of a bundle whose rows are in place.
    pub(crate) fn seal(&self, bytes: &mut [u8]) {
        bytes[..Self::HEADER_BYTES].fill(0);
        for row in BundleRow::ALL {
            let sum = checksum(&bytes[self.range(row)]);
            bytes[checksum_range(row)].copy_from_slice(&sum.to_le_bytes());
        }
    }

    /// The [`Tensor`] that describes `row` in a cluster of these bundles.
    pub(crate) fn tensor(&self, row: BundleRow, neurons: usize, hidden: usize) -> Tensor {
        let offset = self.range(row).start as u64;
        Tensor { format: self.format(row), rows: neurons, cols: hidden, offset }
    }
}

fn checksum_range(row: BundleRow) -> Range<usize> {
    let start = row as usize * size_of::<u32>();
    start..start + size_of::<u32>()
}

impl Cluster {
    /// The shape of the cluster's bundles, or `None` if it is stored in panels. All clusters of a layer have the same.
    pub fn bundle(&self) -> Option<Bundle> {
        let Self { gate, up, down, extent, neurons, .. } = *self;
        (self.layout == ClusterLayout::Bundles).then(|| Bundle {
            formats: [gate.format, up.format, down.format],
            bounds: [gate.offset, up.offset, down.offset, extent.len / neurons as u64]
                .map(|bound| bound as usize),
        })
    }
}
