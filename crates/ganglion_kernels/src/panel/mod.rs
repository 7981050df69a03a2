//! The panel: sixteen rows of a matrix, interleaved so that each vector lane owns one row.
//!
//! Lanes are never combined, so an output is summed in the same order for any vector width and any
//! number of tokens.
//!
//! Each GGUF block is cut into fields, and each field into units of 1, 2 or 4 bytes. A panel holds
//! its blocks in order, a block its fields, and a field its units, with the sixteen rows' copies of
//! a unit side by side. Codes go in units of four bytes, the operand of one lane of `vpdpbusd`,
//! `vpmaddubsw` or `sdot`. Codes are first put in one arrangement, whatever their width, so that
//! every run of 32 is unpacked by the same fixed shifts. A panel is exactly as large as its rows.

mod fields;
mod recode;
mod row;
mod transpose;

pub use row::panel_row;

use crate::{Format, Kernels};

/// The number of rows in a panel.
pub const PANEL_ROWS: usize = 16;

/// How many bytes of a row are moved at a time: four words, and a quarter of a vector.
const PIECE: usize = 16;

/// [`Kernels::interleave`], with the fastest kernels for this CPU.
pub fn interleave<'a>(format: Format, rows: impl IntoIterator<Item = &'a [u8]>, panel: &mut [u8]) {
    Kernels::detect().interleave(format, rows, panel);
}

impl Kernels {
    /// Interleaves up to sixteen GGUF `rows` into one `panel`, the layout in which each SIMD lane
    /// has one row. Missing rows are filled with zeros.
    ///
    /// # Panics
    ///
    /// If there are more than sixteen rows, or one is not whole blocks and a sixteenth of the
    /// panel's size.
    pub fn interleave<'a>(
        self,
        format: Format,
        rows: impl IntoIterator<Item = &'a [u8]>,
        panel: &mut [u8],
    ) {
        let (mut lanes, mut count) = ([&[][..]; PANEL_ROWS], 0);
        for row in rows {
            assert!(
                count < PANEL_ROWS && row.len() * PANEL_ROWS == panel.len(),
                "rows must fit the panel"
            );
            lanes[count] = row;
            count += 1;
        }
        self.interleave_lanes(format, &mut lanes, count, panel);
    }

    /// The kernel always takes sixteen rows, so the first stands in for any after `count`.
    fn interleave_lanes(
        self,
        format: Format,
        rows: &mut [&[u8]; PANEL_ROWS],
        count: usize,
        panel: &mut [u8],
    ) {
        if count == 0 {
            return panel.fill(0);
        }
        let first = rows[0];
        rows[count..].fill(first);
        self.run(transpose::Transpose { format, rows, panel });
        if count < PANEL_ROWS {
            clear_lanes(format, count, panel);
        }
    }
}

/// Zeroes the lanes from `first` on.
fn clear_lanes(format: Format, first: usize, panel: &mut [u8]) {
    for mut rest in panel.chunks_exact_mut(format.group_bytes()) {
        for &(len, field) in fields::of(format) {
            let units;
            (units, rest) = rest.split_at_mut(len * PANEL_ROWS);
            for lanes in units.chunks_exact_mut(field.unit() * PANEL_ROWS) {
                lanes[first * field.unit()..].fill(0);
            }
        }
    }
}
