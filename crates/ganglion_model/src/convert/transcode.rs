//! Turns a piece of a checkpoint into panels of the pack.

use ganglion_kernels::{PANEL_ROWS, dequantize, interleave, quantize};

use super::{
    pieces::{Matrix, Piece},
    pipeline::sized,
    targets::targets,
    writer::PackWriter,
};
use crate::{Layout, Result};

/// Weights are quantized this many at a time, which is whole blocks of every format.
const BATCH: usize = 8192;

/// Changes the format of rows.
#[derive(Default)]
pub(super) struct Recoder {
    floats: Vec<f32>,
    encoded: Vec<u8>,
}

impl Recoder {
    /// The rows of `matrix` that are in `source`, in the format and at the length of the pack's.
    pub fn recode<'a>(&'a mut self, matrix: &Matrix, source: &'a [u8]) -> &'a [u8] {
        let &Matrix { from, to, cols, padded_cols, .. } = matrix;
        if from == to && matrix.form.value.is_none() {
            return source;
        }
        let rows = source.len() / from.row_bytes(cols);
        let encoded = sized(&mut self.encoded, rows * matrix.encoded_row_bytes());
        let (taken, given) = if cols == padded_cols { (BATCH, BATCH) } else { (cols, padded_cols) };
        let batches = encoded.chunks_mut(to.row_bytes(given));
        for (input, output) in source.chunks(from.row_bytes(taken)).zip(batches) {
            let floats = sized(&mut self.floats, output.len() / to.block_bytes() * to.block_len());
            let (weights, padding) = floats.split_at_mut(floats.len() - (given - taken));
            dequantize(from, input, weights);
            if let Some(value) = matrix.form.value {
                weights.iter_mut().for_each(|weight| *weight = value(*weight));
            }
            padding.fill(0.0);
            quantize(to, floats, output);
        }
        encoded
    }
}

/// One thread's buffers.
#[derive(Default)]
pub(super) struct Transcoder {
    recoder: Recoder,
    /// One target's share of a piece.
    panels: Vec<u8>,
}

impl Transcoder {
    /// Converts and writes the piece whose rows are `source`.
    pub fn write(
        &mut self,
        piece: &Piece,
        source: &[u8],
        layout: &Layout,
        pack: &PackWriter,
    ) -> Result<()> {
        let &Matrix { slot, expert, padded_cols: cols, to, paired_head, partner, .. } =
            piece.matrix;
        let encoded = self.recoder.recode(piece.matrix, source);
        let (sides, turn) = partner.map_or((1, 1), |(_, turn)| (2, turn));
        let slots = [slot].into_iter().chain(partner.map(|(slot, _)| slot)).enumerate();
        let of_side =
            |(side, slot)| targets(layout, slot, expert).into_iter().map(move |it| (side, it));
        for (side, target) in slots.flat_map(of_side) {
            let start = (piece.rows.start / sides).max(target.first_row);
            let end = (piece.rows.end / sides).min(target.first_row + target.tensor.rows);
            if start >= end {
                continue;
            }
            let row = |row: usize| {
                let row = paired_head.map_or(row, |head| paired_row(row, head));
                let row = (row / turn * sides + side) * turn + row % turn - piece.rows.start;
                let start = row * to.row_bytes(cols) + to.row_bytes(target.first_col);
                &encoded[start..][..to.row_bytes(target.tensor.cols)]
            };
            let panel_bytes = to.panel_bytes(target.tensor.cols);
            self.panels.resize(to.matrix_bytes(end - start, target.tensor.cols), 0);
            let firsts = (start..end).step_by(PANEL_ROWS);
            for (first, panel) in firsts.zip(self.panels.chunks_exact_mut(panel_bytes)) {
                interleave(to, (first..end.min(first + PANEL_ROWS)).map(row), panel);
            }
            let skipped = ((start - target.first_row) / PANEL_ROWS) as u64 * panel_bytes as u64;
            pack.write_weights(target.extent, target.tensor.offset + skipped, &self.panels)?;
        }
        Ok(())
    }
}

/// Where a file that pairs rows `2i` and `2i + 1` of a head keeps the pack's `row`, whose pairs are
/// `i` and `i + head / 2`.
fn paired_row(row: usize, head: usize) -> usize {
    let within = row % head;
    row - within + 2 * (within % (head / 2)) + within / (head / 2)
}
