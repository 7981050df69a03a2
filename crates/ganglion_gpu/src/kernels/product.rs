//! Matrix products, with weights in a pack's panels.

use ganglion_kernels::Format;

use super::{Rows, Work, settings};
use crate::{BufferId, Gpu, shaders::Shader};

/// A range of a matrix's rows or columns, stored as panels: a slice of a matrix, or one cluster's
/// part.
///
/// A table of pieces lists the same number for each expert, in order. An empty piece marks weights
/// that are not in the buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Piece {
    /// Where it starts in its buffer, in bytes.
    pub at: usize,
    /// Its first row or column.
    pub first: usize,
    /// The number of rows or columns.
    pub len: usize,
}

/// The list that pieces.wgsl reads, and the number of workgroups. Each tile has some `strips` for each
/// of its expert's pieces, or else for all of them `together`.
pub(super) fn list_pieces(
    rows: Rows,
    pieces: &[Piece],
    strips: usize,
    together: bool,
) -> (impl Iterator<Item = u32>, usize) {
    let each = pieces.len() / rows.experts;
    let across = if together { 1 } else { each };
    let table = pieces.iter().flat_map(|piece| [piece.at, piece.first, piece.len]);
    (
        [each, across, strips].into_iter().chain(table).map(|word| word as u32),
        rows.most_tiles() * across * strips,
    )
}

pub(super) fn longest(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.len).max().unwrap_or(0)
}

settings! {
    /// Multiplies each row by a matrix, or each route by its expert's.
    Multiply {
        /// The offset of the float inputs, which a float matrix reads.
        input: usize,
        /// The offset of the 8-bit inputs, which a quantized matrix reads.
        rounded: usize,
        /// How many routes share an input row, if more than one.
        fan_out: usize,
        /// The number of columns in the whole matrix.
        cols: usize,
        /// The number of rows in the whole matrix.
        outputs: usize,
        /// Whether the pieces are ranges of columns, whose products are summed, instead of ranges
        /// of rows.
        cuts_columns: bool,
        /// The offset of the bias, if any: one value per output and expert. The piece that has the
        /// first column adds it.
        bias: Option<usize>,
        /// The offset of the output.
        output: usize,
        /// The distance from one output row to the next.
        stride: usize,
        /// Whether the products are added to the output instead of overwriting it.
        accumulates: bool,
    }
}

impl Gpu {
    /// Multiplies by those `pieces` of a matrix that are in one `buffer`. Its `format` must
    /// [have a shader](crate::has_shader).
    pub fn multiply(
        &mut self,
        rows: Rows,
        (buffer, format): (BufferId, Format),
        pieces: &[Piece],
        product: Multiply,
    ) {
        let (outputs, across) = match product.cuts_columns {
            true => (product.outputs, product.outputs),
            false => (longest(pieces), product.cols),
        };
        let strips = outputs.div_ceil(rows.tiling().threads().0);
        let (list, groups) = list_pieces(rows, pieces, strips, product.cuts_columns);
        // As if the routes were spread evenly over the experts.
        let weights = pieces.iter().map(|piece| piece.len * across).sum::<usize>() / rows.experts;
        let bytes = weights * format.block_bytes() / format.block_len() * rows.most_tiles();
        let work = match rows.tiling() {
            super::Tiling::Narrow => Work { groups, bytes, macs: 0 },
            wide => Work {
                groups,
                bytes: bytes / wide.rows(),
                macs: weights.saturating_mul(
                    rows.most_tiles() * wide.rows() * crate::Rates::cost_of(format),
                ),
            },
        };
        self.dispatch(
            (Shader::Multiply(format, rows.tiling()), Some(buffer)),
            (rows, product),
            list,
            work,
        );
    }
}
