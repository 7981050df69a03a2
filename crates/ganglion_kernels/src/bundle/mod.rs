//! Bundle rows: one neuron's weights, laid out to be used without their neighbours.
//!
//! A panel gives each lane a row, so it computes sixteen neurons or none. A bundle row is instead
//! spread across the lanes. It is a sequence of *groups* of sixteen blocks, one block per lane, and
//! each group is laid out like a panel one block wide. The last group is padded with zeros. A float
//! is a block of one weight, so float rows keep their natural order.

#![expect(clippy::needless_range_loop, reason = "one index runs over several arrays of registers")]

mod add;
mod ahead;
mod dot;
mod inputs;
mod narrow;
mod products;

pub use add::RowSum;
pub use inputs::{InputGroup, RowInput};

use crate::{Format, InputBlock, interleave, panel_row, simd::LANES};

/// How many rows a kernel takes side by side, from their first group to their last.
const PASS: usize = 8;
/// The number of weights in a quantized group.
const GROUP_COLS: usize = LANES * InputBlock::LEN;

/// Converts a GGUF `row` to a bundle row without changing its values. A bundle row is spread across
/// the SIMD lanes, so that a sparse model can multiply one neuron at a time.
///
/// # Panics
///
/// If `format` does not suit bundles, or `row` and `out` do not hold the same whole number of
/// blocks.
pub fn to_bundle_row(format: Format, row: &[u8], out: &mut [u8]) {
    assert_same_row(format, row, out);
    if format.is_quantized() {
        let size = format.group_bytes();
        for (blocks, group) in row.chunks(size).zip(out.chunks_mut(size)) {
            interleave(format, blocks.chunks(format.block_bytes()), group);
        }
    } else {
        let (weights, padding) = out.split_at_mut(row.len());
        weights.copy_from_slice(row);
        padding.fill(0);
    }
}

/// Undoes [`to_bundle_row`].
///
/// # Panics
///
/// If `format` does not suit bundles, or `bundle_row` and `out` do not hold the same whole number
/// of blocks.
pub fn from_bundle_row(format: Format, bundle_row: &[u8], out: &mut [u8]) {
    assert_same_row(format, out, bundle_row);
    if format.is_quantized() {
        let size = format.group_bytes();
        for (group, blocks) in bundle_row.chunks(size).zip(out.chunks_mut(size)) {
            for (lane, block) in blocks.chunks_mut(format.block_bytes()).enumerate() {
                panel_row(format, group, lane, block);
            }
        }
    } else {
        out.copy_from_slice(&bundle_row[..out.len()]);
    }
}

fn assert_same_row(format: Format, row: &[u8], bundle_row: &[u8]) {
    if !format.suits_bundles() {
        unsuited(format);
    }
    assert!(
        row.len().is_multiple_of(format.block_bytes())
            && bundle_row.len() == row.len().next_multiple_of(format.group_bytes()),
        "{} bytes of {format} do not make a bundle row of {}",
        row.len(),
        bundle_row.len(),
    );
}

fn unsuited(format: Format) -> ! {
    panic!("a bundle row cannot be {format}")
}
