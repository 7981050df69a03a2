//! A cluster's weights, taken back out of their panels or bundles as GGUF rows.

use ganglion_kernels::{Format, PANEL_ROWS, from_bundle_row, panel_row};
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

    /// Whether each row belongs to one neuron. If not, it belongs to one output and has a weight
    /// per neuron.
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

    fn fit(&self, hidden: usize) -> bool {
        let Tensor { format, rows, cols, offset } = self.tensor;
        let neurons = self.cluster.neurons;
        let sides = if self.are_neurons() { [neurons, hidden] } else { [hidden, neurons] };
        if [rows, cols] != sides || !cols.is_multiple_of(format.block_len()) {
            return false;
        }
        let ends_by = |len: u64, limit: usize| offset.saturating_add(len) <= limit as u64;
        match self.cluster.bundle() {
            None => ends_by(self.tensor.bytes(), self.bytes.len()),
            Some(bundle) => {
                Format::suits_bundles(format)
                    && ends_by(format.bundle_row_bytes(cols) as u64, bundle.bytes())
                    && bundle.bytes() <= self.bytes.len() / neurons
            }
        }
    }
}

/// Makes sure that a block's clusters agree with it, and that their bytes are all there.
pub fn check(block: Block) -> Result<(), Error> {
    /// Far beyond any model, and small enough that no size overflows.
    const SIDES: std::ops::Range<usize> = 1..1 << 24;

    let Block { activation, hidden, clusters } = block;
    let invalid = |what: String| Err(Error::Invalid(what));
    if clusters.is_empty() || !SIDES.contains(&hidden) {
        return invalid(format!("a block of {} clusters, {hidden} wide", clusters.len()));
    }
    if !Network::has(activation) {
        return invalid(format!("the activation {activation:?}, which it does not support"));
    }
    for (index, entry @ (cluster, bytes)) in clusters.iter().enumerate() {
        if cluster.layout != clusters[0].0.layout {
            return invalid("a block with both panels and bundles".into());
        }
        let alone = Block { clusters: std::slice::from_ref(entry), ..block };
        let fits = |matrix| Rows::of(alone, matrix).all(|rows| rows.fit(hidden));
        if !SIDES.contains(&cluster.neurons) || !Matrix::ALL.into_iter().all(fits) {
            return invalid(format!(
                "{} bytes for cluster {index}, which do not hold {} neurons {hidden} wide",
                bytes.len(),
                cluster.neurons,
            ));
        }
    }
    Ok(())
}
