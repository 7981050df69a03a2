//! The panel: sixteen rows of a matrix, interleaved so that each vector lane owns one row.
//!
//! A lane never meets another, so an output is summed in the same order whatever the vector width
//! and however many tokens share the pass.
//!
//! Each GGUF block is cut into fields, and each field into units of 1, 2 or 4 bytes. A panel holds
//! its blocks in order, a block its fields, and a field its units, with the sixteen rows' copies of
//! a unit side by side. Codes go in units of four bytes, the operand of one lane of `vpdpbusd`,
//! `vpmaddubsw` or `sdot`. Codes are first put in one arrangement, whatever their width, so that
//! every run of 32 is unpacked by the same fixed shifts. A panel is exactly as large as its rows.

use crate::{
    Format,
    recode::{recode, restore},
};

/// The number of rows in a panel.
pub const PANEL_ROWS: usize = 16;

/// How many bytes of each row are interleaved at a time. The largest block fits.
const LINE: usize = 256;

/// A block's fields in GGUF's order, as (bytes in the field, bytes in its unit).
const fn fields(format: Format) -> &'static [(usize, usize)] {
    match format {
        Format::F32 => &[(4, 4)],
        Format::F16 | Format::Bf16 => &[(2, 2)],
        // Scale; codes.
        Format::Q8_0 => &[(2, 2), (32, 4)],
        Format::Q4_0 | Format::Iq4Nl => &[(2, 2), (16, 4)],
        Format::Mxfp4 => &[(1, 1), (16, 4)],
        // Scale and minimum; fifth bits, if any; nibbles.
        Format::Q4_1 => &[(4, 2), (16, 4)],
        Format::Q5_1 => &[(4, 2), (4, 4), (16, 4)],
        // Scale; fifth bits; low nibbles.
        Format::Q5_0 => &[(2, 2), (4, 4), (16, 4)],
        // Scale of scales and scale of minima; 6-bit scales and minima; codes.
        Format::Q4K => &[(4, 2), (12, 1), (128, 4)],
        // The same, with fifth bits before the nibbles.
        Format::Q5K => &[(4, 2), (12, 1), (32, 4), (128, 4)],
        // Low nibbles; upper two bits; scales; scale of scales.
        Format::Q6K => &[(128, 4), (64, 4), (16, 1), (2, 2)],
        // 4-bit scales and minima; codes; scale of scales and scale of minima.
        Format::Q2K => &[(16, 1), (64, 4), (4, 2)],
        // Third bits; low two bits; 6-bit scales; scale of scales.
        Format::Q3K => &[(32, 4), (64, 4), (12, 1), (2, 2)],
        // Scale of scales; 6-bit scales; codes.
        Format::Iq4Xs => &[(2, 2), (6, 1), (128, 4)],
        // Scale of scales, unless it is strewn over the rest; words of indices, signs and scales.
        Format::Iq1S => &[(2, 2), (48, 4)],
        Format::Iq1M => &[(56, 4)],
        Format::Iq2Xxs => &[(2, 2), (64, 4)],
        Format::Iq2Xs => &[(2, 2), (72, 4)],
        Format::Iq2S => &[(2, 2), (80, 4)],
        Format::Iq3Xxs => &[(2, 2), (96, 4)],
        Format::Iq3S => &[(2, 2), (108, 4)],
    }
}

/// Lays up to sixteen GGUF `rows` out as one `panel`. Rows that are missing become zeros.
///
/// # Panics
///
/// If there are more than sixteen rows, or one is not a sixteenth of the panel's size.
pub fn interleave<'a>(format: Format, rows: impl IntoIterator<Item = &'a [u8]>, panel: &mut [u8]) {
    let (mut lanes, mut count) = ([&[][..]; PANEL_ROWS], 0);
    for row in rows {
        assert!(
            count < PANEL_ROWS && row.len() * PANEL_ROWS == panel.len(),
            "rows must fit the panel"
        );
        lanes[count] = row;
        count += 1;
    }
    interleave_lines(format, &lanes[..count], panel);
}

/// Goes through copies of the rows, a fixed distance apart, so that the panel is written in order
/// and a unit's sixteen reads share one check of their bounds.
fn interleave_lines(format: Format, rows: &[&[u8]], panel: &mut [u8]) {
    let size = format.block_bytes();
    let step = LINE / size * size;
    let mut lines = [[0; LINE]; PANEL_ROWS];
    for (index, mut target) in panel.chunks_mut(step * PANEL_ROWS).enumerate() {
        let len = target.len() / PANEL_ROWS;
        for (line, row) in lines.iter_mut().zip(rows) {
            line[..len].copy_from_slice(&row[index * step..][..len]);
        }
        for line in &mut lines[..rows.len()] {
            recode(format, &mut line[..len]);
        }
        let mut at = 0;
        while at < len {
            for &(bytes, unit) in fields(format) {
                let units;
                (units, target) = target.split_at_mut(bytes * PANEL_ROWS);
                match unit {
                    1 => scatter::<1>(&lines, at, units),
                    2 => scatter::<2>(&lines, at, units),
                    _ => scatter::<4>(&lines, at, units),
                }
                at += bytes;
            }
        }
    }
}

/// Fills `units` from the field that starts `at` a byte of every line.
fn scatter<const UNIT: usize>(lines: &[[u8; LINE]; PANEL_ROWS], at: usize, units: &mut [u8]) {
    let units = units.as_chunks_mut::<UNIT>().0.as_chunks_mut::<PANEL_ROWS>().0;
    for (index, lanes) in units.iter_mut().enumerate() {
        for (lane, line) in lanes.iter_mut().zip(lines) {
            lane.copy_from_slice(&line[at + index * UNIT..][..UNIT]);
        }
    }
}

/// Takes the GGUF row in one `lane` back out of a `panel`.
///
/// # Panics
///
/// If there is no such lane, or `out` is not a sixteenth of the panel's size.
pub fn panel_row(format: Format, panel: &[u8], lane: usize, out: &mut [u8]) {
    assert!(lane < PANEL_ROWS && out.len() * PANEL_ROWS == panel.len(), "no such row in the panel");
    let size = format.block_bytes();
    for (mut source, block) in panel.chunks_exact(size * PANEL_ROWS).zip(out.chunks_exact_mut(size))
    {
        let mut rest = block;
        for &(bytes, unit) in fields(format) {
            let (field, units);
            (field, rest) = rest.split_at_mut(bytes);
            (units, source) = source.split_at(bytes * PANEL_ROWS);
            match unit {
                1 => gather::<1>(units, lane, field),
                2 => gather::<2>(units, lane, field),
                _ => gather::<4>(units, lane, field),
            }
        }
    }
    restore(format, out);
}

fn gather<const UNIT: usize>(units: &[u8], lane: usize, field: &mut [u8]) {
    let lanes = units.as_chunks::<UNIT>().0.as_chunks::<PANEL_ROWS>().0;
    for (unit, lanes) in field.as_chunks_mut::<UNIT>().0.iter_mut().zip(lanes) {
        *unit = lanes[lane];
    }
}
