//! A cluster's weights, taken back out of their panels or bundles as GGUF rows.

use ganglion_kernels::{PANEL_ROWS, from_bundle_row, panel_row};
use ganglion_model::{BundleRow, Cluster, ClusterLayout, Tensor};

use super::network::{Matrix, Network};
use crate::{Block, Error};

/// One matrix of one cluster, which [`check`] has passed.
pub struct Rows<'a> {
    cluster: &'a Cluster,
    bytes: &'a [u8],
    matrix: Matrix,
    pub tensor: Tensor,
    /// The cluster's first neuron, counted within the block.
    pub first: usize,
}

impl<'a> Rows<'a> {
    /// A matrix of each of a block's clusters.
    pub fn of(block: Block<'a>, matrix: Matrix) -> impl Iterator<Item = Self> {
        block.clusters.iter().scan(0, move |next, (cluster, bytes)| {
            let first = std::mem::replace(next, *next + cluster.neurons);
            let tensor = [cluster.gate, cluster.up, cluster.down][matrix as usize];
            Some(Self { cluster, bytes, matrix, tensor, first })
        })
    }

    /// Whether a row is a neuron's. Otherwise it is an output's, and has a weight for each neuron.
    pub fn are_neurons(&self) -> bool {
        self.matrix != Matrix::Down || self.cluster.layout == ClusterLayout::Bundles
    }

    /// Reads a row into `out`, and returns it.
    pub fn read<'b>(&self, row: usize, out: &'b mut Vec<u8>) -> &'b [u8] {
        let Tensor { format, cols, .. } = self.tensor;
        out.resize(format.row_bytes(cols), 0);
        if let Some(bundle) = self.cluster.bundle() {
            let range = bundle.range(BundleRow::ALL[self.matrix as usize]);
            let bytes = &self.bytes[row * bundle.bytes() + range.start..];
            from_bundle_row(format, &bytes[..format.bundle_row_bytes(cols)], out);
        } else {
            let size = format.panel_bytes(cols);
            let panel = &self.bytes[self.tensor.range()][row / PANEL_ROWS * size..][..size];
            panel_row(format, panel, row % PANEL_ROWS, out);
        }
        out
    }
}

/// Makes sure that a block is sound, and that there is a graph for it.
pub fn check(block: Block) -> Result<(), Error> {
    let activation = block.activation;
    if !Network::has(activation) {
        return Err(Error::Invalid(format!(
            "the activation {activation:?}, for which it has no graph"
        )));
    }
    block.check()
}
