//! Runs of a file's rows: where each lands in a slot, and how it becomes panels there.
//!
//! Panels are as large as their rows, so no second slot is needed. A run lands at or above the place
//! of its panels. A few rows at a time are copied out and written back lower down, over rows that have
//! been dealt with.

use std::ops::Range;

use ganglion_flash::{ALIGN, Part as Read};
use ganglion_kernels::{Format, PANEL_ROWS, dequantize, interleave};
use num_integer::lcm;

use crate::{ClusterLayout, Tensor, source::checkpoint::paired_row};

/// How a matrix lies in the files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Origin {
    pub offset: u64,
    /// The layout's own, unless that is F32.
    pub format: Format,
    /// The size of a head, if its rows are [in pairs](paired_row).
    pub paired_head: Option<usize>,
    /// How many of its rows come at a time, if they alternate with as many of another matrix.
    pub turn: Option<usize>,
}

impl Origin {
    pub fn plain(offset: u64, format: Format) -> Self {
        Self { offset, format, paired_head: None, turn: None }
    }

    /// The file's rows from the first to the last of those that have `rows`, which are whole heads.
    fn span(self, rows: Range<usize>) -> Range<usize> {
        self.in_turn(rows.start)..self.in_turn(rows.end - 1) + 1
    }

    /// The file's row for one of the layout's.
    fn row(self, row: usize) -> usize {
        self.in_turn(self.paired_head.map_or(row, |head| paired_row(row, head)))
    }

    fn in_turn(self, row: usize) -> usize {
        self.turn.map_or(row, |turn| row + row / turn * turn)
    }
}

/// Some rows of one matrix.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    /// What they become, and where in the slot.
    tensor: Tensor,
    origin: Origin,
    /// The number of the first in the whole matrix.
    first: usize,
    /// How many are laid out together: whole panels, and whole heads or bands.
    band: usize,
    /// How many columns a panel has.
    width: usize,
}

impl Rows {
    pub fn new(tensor: Tensor, origin: Origin, first: usize) -> Self {
        let head = origin.paired_head.or(origin.turn).unwrap_or(1);
        let band = lcm(head, PANEL_ROWS);
        Self { tensor, origin, first, band, width: tensor.cols }
    }

    /// The same as a [strip](ClusterLayout::Down).
    pub fn in_bands(self, width: usize) -> Self {
        Self { band: ClusterLayout::BAND_ROWS, width, ..self }
    }

    pub fn scratch_floats(&self) -> usize {
        let rows = self.origin.span(0..self.band.min(self.tensor.rows)).len();
        (rows * self.tensor.format.row_bytes(self.tensor.cols)).div_ceil(size_of::<f32>())
    }

    /// Cuts it into pieces of `step` rows.
    fn pieces(self, step: usize) -> impl Iterator<Item = Self> {
        (0..self.tensor.rows).step_by(step).map(move |skipped| {
            let offset = self.tensor.offset + Tensor { rows: skipped, ..self.tensor }.bytes();
            let tensor =
                Tensor { rows: step.min(self.tensor.rows - skipped), offset, ..self.tensor };
            Self { tensor, first: self.first + skipped, ..self }
        })
    }

    /// Their bytes, counted from the start of the matrix in the file.
    fn source(&self) -> Range<u64> {
        let span = self.origin.span(self.first..self.first + self.tensor.rows);
        let row_bytes = self.origin.format.row_bytes(self.tensor.cols) as u64;
        span.start as u64 * row_bytes..span.end as u64 * row_bytes
    }

    /// Writes the panels of one band to `out`, from a copy of its [source](Self::source).
    fn write_band(&self, source: &[u8], mut out: &mut [u8]) {
        let Tensor { format, rows, cols, .. } = self.tensor;
        let (base, row_bytes) = (self.origin.in_turn(self.first), format.row_bytes(cols));
        let mut starts = [0; PANEL_ROWS];
        for col in (0..cols).step_by(self.width) {
            let (skipped, len) =
                (format.row_bytes(col), format.row_bytes(self.width.min(cols - col)));
            for first in (0..rows).step_by(PANEL_ROWS) {
                let starts = &mut starts[..PANEL_ROWS.min(rows - first)];
                for (row, start) in (self.first + first..).zip(&mut *starts) {
                    *start = (self.origin.row(row) - base) * row_bytes + skipped;
                }
                let panel;
                (panel, out) = out.split_at_mut(PANEL_ROWS * len);
                interleave(format, starts.iter().map(|&start| &source[start..][..len]), panel);
            }
        }
    }
}

/// Rows that one read brings in.
pub(super) struct Run {
    pub read: Read,
    rows: Rows,
}

/// Gives `rows`, which come in the order of their places in a slot, their reads.
pub(super) fn runs(rows: impl Iterator<Item = Rows>) -> impl Iterator<Item = Run> {
    // The other matrix's rows between two turns are not read.
    let pieces = rows.flat_map(|it| it.pieces(it.origin.turn.map_or(it.tensor.rows, |_| it.band)));
    pieces.scan(0, |free, rows| {
        let source = rows.source();
        let len = (source.end - source.start) as usize;
        // Rows that grow, by padding or into F32, must end no lower than their panels will.
        let lowest =
            rows.tensor.offset as usize + (rows.tensor.bytes() as usize).saturating_sub(len);
        let at = lowest.next_multiple_of(ALIGN).max(*free);
        let read = Read { offset: rows.origin.offset + source.start, len, at };
        *free = read.room().end;
        Some(Run { read, rows })
    })
}

impl Run {
    /// Moves its rows, which have landed a `lead` after their place in `slot`, into their panels.
    pub fn lay_out(&self, slot: &mut [u8], lead: usize, scratch: &mut [f32]) {
        let (Rows { tensor, origin, band, .. }, start) = (self.rows, self.rows.source().start);
        let landed = |source: Range<u64>| {
            let at = |offset| self.read.at + lead + (offset - start) as usize;
            at(source.start)..at(source.end)
        };
        // The panels of a vector are its values in order.
        if tensor.cols == 1 && origin == Origin::plain(origin.offset, tensor.format) {
            return slot.copy_within(landed(self.rows.source()), tensor.offset as usize);
        }
        for band in self.rows.pieces(band) {
            let source = &slot[landed(band.source())];
            if origin.format == tensor.format {
                bytemuck::cast_slice_mut(scratch)[..source.len()].copy_from_slice(source);
            } else {
                let weights =
                    source.len() / origin.format.block_bytes() * origin.format.block_len();
                dequantize(origin.format, source, &mut scratch[..weights]);
            }
            band.write_band(bytemuck::cast_slice(scratch), &mut slot[band.tensor.range()]);
        }
    }
}
