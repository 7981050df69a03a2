//! A bundle needs three matrices at once, and a checkpoint has them far apart. So each matrix's
//! share is first left in the cluster's own extent, and a second pass makes bundles of what is there.
//!
//! A share is GGUF rows, one for each neuron. A down matrix that has to be transposed arrives a few
//! of those rows' columns at a time, so its share is strips: each neuron's first block, then each
//! neuron's second, and so on.

use std::ops::Range;

use ganglion_kernels::{Format, PANEL_ROWS, dequantize, quantize, to_bundle_row};

use super::{
    combiner::Combiner,
    encoder::Encoder,
    pieces::{Matrix, Piece},
    pipeline::sized,
    writer::PackWriter,
};
use crate::{Bundle, BundleRow, Cluster, Layout, Result};

/// The number of a transposed matrix's rows in a strip.
pub(super) fn strip_len(format: Format) -> usize {
    format.block_len().max(PANEL_ROWS)
}

/// Where a cluster's share of a matrix starts in its extent. No share outgrows its bundle rows.
fn share_start(cluster: &Cluster, bundle: Bundle, row: BundleRow) -> usize {
    cluster.neurons * bundle.range(row).start
}

/// One thread's buffers for the first pass.
#[derive(Default)]
pub(super) struct Stager {
    encoder: Encoder,
    row: Vec<f32>,
    /// One cluster's part of a strip, transposed.
    tile: Vec<f32>,
    encoded: Vec<u8>,
}

impl Stager {
    /// Converts the piece whose rows are `source`, and leaves it in its clusters.
    pub fn write(
        &mut self,
        &Piece { matrix, ref rows }: &Piece,
        source: &[u8],
        layout: &Layout,
        pack: &PackWriter,
        strips: &Combiner,
    ) -> Result<()> {
        let clusters = layout.layers[matrix.slot.layer].clusters_of(matrix.expert);
        let (Some(row), Some(bundle)) = (matrix.bundle_row, clusters[0].bundle()) else {
            unreachable!("only a bundled matrix is staged");
        };
        let share =
            |cluster: &Cluster| cluster.extent.offset + share_start(cluster, bundle, row) as u64;

        if matrix.has_strips {
            let len = strip_len(matrix.to);
            let sources = source.chunks(len * matrix.from.row_bytes(matrix.cols));
            for (first, strip) in rows.clone().step_by(len).zip(sources) {
                for cluster in clusters {
                    let before = cluster.neurons * matrix.to.row_bytes(first);
                    let part = self.transpose(matrix, strip, cluster.neuron_range());
                    strips.write_at(part, share(cluster) + before as u64)?;
                }
            }
            return Ok(());
        }

        let (encoded, len) = (self.encoder.encode(matrix, source), matrix.encoded_row_bytes());
        for cluster in clusters {
            let neurons = cluster.neuron_range();
            let (start, end) = (rows.start.max(neurons.start), rows.end.min(neurons.end));
            if start < end {
                let part = &encoded[(start - rows.start) * len..(end - rows.start) * len];
                pack.file
                    .write_at(part, share(cluster) + ((start - neurons.start) * len) as u64)?;
            }
        }
        Ok(())
    }

    /// Encodes each of the `neurons`' columns of `strip`, whose weights are floats.
    fn transpose(&mut self, matrix: &Matrix, strip: &[u8], neurons: Range<usize>) -> &[u8] {
        let &Matrix { from, to, cols, .. } = matrix;
        let rows = strip.chunks_exact(from.row_bytes(cols));
        let len = rows.len();
        let (floats, tile) =
            (sized(&mut self.row, neurons.len()), sized(&mut self.tile, neurons.len() * len));
        for (index, row) in rows.enumerate() {
            dequantize(
                from,
                &row[from.row_bytes(neurons.start)..from.row_bytes(neurons.end)],
                floats,
            );
            for (column, &value) in tile.chunks_exact_mut(len).zip(&*floats) {
                column[index] = value;
            }
        }
        quantize(to, tile, sized(&mut self.encoded, to.row_bytes(tile.len())));
        &self.encoded
    }
}

/// One thread's buffers for the second pass.
#[derive(Default)]
pub(super) struct Bundler {
    share: Vec<u8>,
    row: Vec<u8>,
    bundles: Vec<u8>,
}

impl Bundler {
    /// Replaces what the first pass left in `cluster` with its bundles.
    pub fn write(
        &mut self,
        (cluster, bundle): (&Cluster, Bundle),
        has_strips: bool,
        pack: &PackWriter,
    ) -> Result<u64> {
        let (neurons, hidden) = (cluster.neurons, cluster.gate.cols);
        let bundles = sized(&mut self.bundles, cluster.extent.len as usize);
        for row in BundleRow::ALL {
            let format = bundle.format(row);
            let share = sized(&mut self.share, neurons * format.row_bytes(hidden));
            let start = cluster.extent.offset + share_start(cluster, bundle, row) as u64;
            pack.file.read_at(share, start)?;

            let width =
                if has_strips && row == BundleRow::Down { strip_len(format) } else { hidden };
            let (whole, len) =
                (sized(&mut self.row, format.row_bytes(hidden)), format.row_bytes(width));
            for (neuron, out) in bundles.chunks_exact_mut(bundle.bytes()).enumerate() {
                for (part, strip) in whole.chunks_mut(len).zip(share.chunks(neurons * len)) {
                    part.copy_from_slice(&strip[neuron * part.len()..][..part.len()]);
                }
                to_bundle_row(format, whole, &mut out[bundle.range(row)]);
            }
        }
        pack.write_bundles(cluster.extent, bundle, bundles).map(|()| cluster.extent.len)
    }
}
