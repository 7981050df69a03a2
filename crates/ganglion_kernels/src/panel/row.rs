//! From a panel back to one GGUF row.

use bytemuck::cast;

use super::{
    PANEL_ROWS, PIECE,
    fields::{self, Field},
    recode::{Codes, OneRow},
};
use crate::Format;

/// Extracts the GGUF row in one `lane` of a `panel`.
///
/// # Panics
///
/// If there is no such lane, or `out` is not a sixteenth of the panel's size.
pub fn panel_row(format: Format, panel: &[u8], lane: usize, out: &mut [u8]) {
    assert!(lane < PANEL_ROWS && out.len() * PANEL_ROWS == panel.len(), "no such row in the panel");
    match format {
        Format::F32 => return gather::<4>(panel, lane, out, |unit| unit),
        Format::F16 | Format::Bf16 => return gather::<2>(panel, lane, out, |unit| unit),
        _ => {}
    }
    let size = format.block_bytes();
    for (mut source, block) in panel.chunks_exact(size * PANEL_ROWS).zip(out.chunks_exact_mut(size))
    {
        let mut rest = block;
        for &(len, field) in fields::of(format) {
            let (out, units);
            (out, rest) = rest.split_at_mut(len);
            (units, source) = source.split_at(len * PANEL_ROWS);
            match field {
                Field::Bytes => gather::<1>(units, lane, out, |unit| unit),
                Field::Halves => gather::<2>(units, lane, out, |unit| unit),
                Field::Words => gather::<4>(units, lane, out, |unit| unit),
                Field::Signed => {
                    gather::<4>(units, lane, out, |unit| cast(cast::<_, u32>(unit) ^ 0x8080_8080));
                }
                Field::InOrder(width) => {
                    gather::<4>(units, lane, out, |unit| {
                        cast(width.recode::<true, _>(OneRow, cast(unit)))
                    });
                }
                Field::Shared(codes) => gather_shared(codes, units, lane, out),
            }
        }
    }
}

fn gather<const UNIT: usize>(
    units: &[u8],
    lane: usize,
    out: &mut [u8],
    restore: impl Fn([u8; UNIT]) -> [u8; UNIT],
) {
    let lanes = units.as_chunks::<UNIT>().0.as_chunks::<PANEL_ROWS>().0;
    for (unit, lanes) in out.as_chunks_mut::<UNIT>().0.iter_mut().zip(lanes) {
        *unit = restore(lanes[lane]);
    }
}

#[inline(always)]
fn gather_shared(codes: Codes, units: &[u8], lane: usize, out: &mut [u8]) {
    let pieces = units.as_chunks::<{ PIECE * PANEL_ROWS }>().0;
    for (run, out) in out.as_chunks_mut::<{ 2 * PIECE }>().0.iter_mut().enumerate() {
        let mut halves = [[0; PIECE]; 2];
        for (half, place) in halves.iter_mut().zip(codes.places(run)) {
            gather::<4>(&pieces[place], lane, half, |unit| unit);
        }
        *out = cast(codes.recode::<true, _>(OneRow, cast(halves)));
    }
}
