//! Cuts a checkpoint's one decompression matrix into the two that latent attention multiplies by.

use ganglion_kernels::{Format, PANEL_ROWS};
use num_integer::{gcd, lcm};

use super::{
    pieces::{Matrix, Piece},
    reader::transposed,
};
use crate::{Architecture, Layout, Part, part::Slot};

/// The matrices that a [`Part::KeyValueUp`] becomes.
pub(super) struct LatentHalves {
    keys: Matrix,
    values: Matrix,
    value_dim: usize,
}

impl LatentHalves {
    /// The matrix in `slot`, which has these halves.
    pub fn whole(
        model: &Architecture,
        layout: &Layout,
        slot: Slot,
        from: Format,
    ) -> Option<Matrix> {
        let half = |part: Part| {
            let slot = part.of(slot.layer);
            Matrix::new(layout, slot, 0, slot.shape(model), from)
        };
        let value_dim = model.layers[slot.layer].mixer.attention()?.value_dim();
        let halves = Self { keys: half(Part::KeyUp)?, values: half(Part::ValueUp)?, value_dim };
        let rows = slot.shape(model).rows;
        Some(Matrix { slot, rows, latent: Some(Box::new(halves)), ..half(Part::ValueUp)? })
    }

    /// The rows of the fewest heads that are whole panels of both.
    pub fn least_rows(&self) -> usize {
        let heads = |rows| PANEL_ROWS / gcd(rows, PANEL_ROWS);
        lcm(heads(self.values.cols), heads(self.value_dim)) * (self.keys.cols + self.value_dim)
    }

    /// Each half's share of a `piece` of whole heads, whose rows are `source`.
    pub fn split(&self, piece: &Piece, source: &[u8]) -> [(Piece<'_>, Vec<u8>); 2] {
        let (query_dim, rank, format) = (self.keys.cols, self.values.cols, self.values.from);
        let (head, mut keys, mut values) = (query_dim + self.value_dim, Vec::new(), Vec::new());
        for rows in source.chunks(head * format.row_bytes(rank)) {
            let (key, value) = rows.split_at(query_dim * format.row_bytes(rank));
            keys.extend(transposed(key, rank, format.block_bytes()));
            values.extend(value);
        }
        let rows = |each| piece.rows.start / head * each..piece.rows.end / head * each;
        [
            (Piece { matrix: &self.keys, rows: rows(rank) }, keys),
            (Piece { matrix: &self.values, rows: rows(self.value_dim) }, values),
        ]
    }
}
