//! Turns a piece of a checkpoint into panels of the pack.

use ganglion_kernels::{PANEL_ROWS, interleave};

use super::{
    encoder::Encoder,
    pieces::{Matrix, Piece},
    targets::targets,
    writer::PackWriter,
};
use crate::{Layout, Part, Result, checksum, source::checkpoint::paired_row};

/// One thread's buffers.
#[derive(Default)]
pub(super) struct PanelWriter {
    encoder: Encoder,
    /// One target's share of a piece.
    panels: Vec<u8>,
}

impl PanelWriter {
    /// Converts and writes the piece whose rows are `source`.
    pub fn write(
        &mut self,
        piece: &Piece,
        source: &[u8],
        layout: &Layout,
        pack: &PackWriter,
    ) -> Result<()> {
        if let Some(halves) = &piece.matrix.latent {
            let halves = halves.split(piece, source);
            return halves.iter().try_for_each(|(half, rows)| self.write(half, rows, layout, pack));
        }
        let &Matrix {
            slot, expert, padded_cols: cols, to, paired_head, partner, skipped_rows, ..
        } = piece.matrix;
        let encoded = self.encoder.encode(piece.matrix, source);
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
            let stride =
                panel_bytes + if slot.part == Part::NGramTable { Layout::SEAL_BYTES } else { 0 };
            self.panels.resize((end - start).div_ceil(PANEL_ROWS) * stride, 0);
            let firsts = (start..end).step_by(PANEL_ROWS);
            for (first, panel) in firsts.zip(self.panels.chunks_exact_mut(stride)) {
                let (panel, seal) = panel.split_at_mut(panel_bytes);
                interleave(to, (first..end.min(first + PANEL_ROWS)).map(row), panel);
                if !seal.is_empty() {
                    seal.copy_from_slice(&checksum(panel).to_le_bytes());
                }
            }
            let skipped =
                ((skipped_rows + start - target.first_row) / PANEL_ROWS) as u64 * stride as u64;
            pack.write_weights(target.extent, target.tensor.offset + skipped, &self.panels)?;
        }
        Ok(())
    }
}
