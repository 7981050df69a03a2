//! How one head's keys and values lie in a page of the KV cache.
//!
//! Both are lines of 32 elements. A line of keys is one dimension at 32 positions, and a line of
//! values is 32 dimensions at one position, so both of attention's products give a lane an output.

use half::{f16, slice::HalfFloatSliceExt};

use crate::{
    Kernels,
    math::{ROUNDER, max},
};

/// The number of positions in a page.
pub const PAGE_POSITIONS: usize = 32;
/// The largest head that the kernels take.
pub const MAX_HEAD_DIM: usize = 512;
/// The number of elements in a line.
pub(super) const LINE: usize = PAGE_POSITIONS;

/// How the KV cache stores keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvFormat {
    /// Half-precision floats.
    #[default]
    F16,
    /// Signed bytes, with a scale for each position of each head. It takes about half the memory,
    /// and changes the logits slightly.
    Q8,
}

/// The layout of one head in a page: keys, values and then, for bytes, their scales.
#[derive(Clone, Copy, Debug)]
pub struct HeadPage {
    /// How keys and values are stored.
    pub format: KvFormat,
    /// The length of a key, and of a value.
    pub head_dim: usize,
}

impl HeadPage {
    /// The size of a head's part of a page.
    pub const fn bytes(self) -> usize {
        match self.format {
            KvFormat::F16 => self.scales_at(),
            KvFormat::Q8 => self.scales_at() + 2 * PAGE_POSITIONS * size_of::<f32>(),
        }
    }

    pub(super) const fn line_bytes(self) -> usize {
        match self.format {
            KvFormat::F16 => 2 * LINE,
            KvFormat::Q8 => LINE,
        }
    }

    /// The length of a value, padded to whole lines.
    pub(super) const fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(LINE)
    }

    pub(super) const fn values_at(self) -> usize {
        self.head_dim * self.line_bytes()
    }

    pub(super) const fn scales_at(self) -> usize {
        self.values_at() + self.padded_dim() * self.line_bytes()
    }

    /// Writes the encoded key and value of `slot`.
    #[inline(always)]
    fn place<const N: usize>(
        self,
        page: &mut [u8],
        slot: usize,
        key: &[[u8; N]],
        value: &[[u8; N]],
    ) {
        let (keys, values) =
            page.as_chunks_mut::<N>().0.as_chunks_mut::<LINE>().0.split_at_mut(self.head_dim);
        for (line, element) in keys.iter_mut().zip(key) {
            line[slot] = *element;
        }
        for (lines, elements) in values.chunks_exact_mut(PAGE_POSITIONS).zip(value.chunks(LINE)) {
            lines[slot][..elements.len()].copy_from_slice(elements);
        }
    }
}

impl Kernels {
    /// Stores one head's `key` and `value` for `position`, in its part of that position's page.
    pub fn store_kv(
        self,
        layout: HeadPage,
        page: &mut [u8],
        position: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let (slot, dim) = (position % PAGE_POSITIONS, layout.head_dim);
        self.vectorized(
            #[inline(always)]
            || match layout.format {
                KvFormat::F16 => {
                    let mut halves = [[f16::ZERO; MAX_HEAD_DIM]; 2];
                    for (halves, floats) in halves.iter_mut().zip([key, value]) {
                        to_finite_halves(floats, &mut halves[..dim]);
                    }
                    let [key, value] =
                        halves.each_ref().map(|halves| bytemuck::cast_slice(&halves[..dim]));
                    layout.place::<2>(page, slot, key, value);
                }
                KvFormat::Q8 => {
                    let mut codes = [[[0]; MAX_HEAD_DIM]; 2];
                    for (index, floats) in [key, value].into_iter().enumerate() {
                        let scale = to_bytes(floats, codes[index].as_flattened_mut());
                        page[layout.scales_at()..].as_chunks_mut().0
                            [index * PAGE_POSITIONS + slot] = scale.to_ne_bytes();
                    }
                    layout.place(page, slot, &codes[0][..dim], &codes[1][..dim]);
                }
            },
        );
    }
}

/// Saturates, because a masked position is multiplied by zero and an infinity would survive that.
#[inline(always)]
fn to_finite_halves(floats: &[f32], halves: &mut [f16]) {
    halves.convert_from_f32_slice(floats);
    for half in halves {
        let bits = half.to_bits();
        *half = f16::from_bits(bits - u16::from(bits & 0x7fff == f16::INFINITY.to_bits()));
    }
}

/// Rounds `floats` to signed bytes, and returns their scale.
#[inline(always)]
fn to_bytes(floats: &[f32], codes: &mut [u8]) -> f32 {
    let largest =
        f32::from_bits(floats.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
    let factor = 127.0 / max(largest, 1e-30);
    for (code, value) in codes.iter_mut().zip(floats) {
        *code = (value * factor + ROUNDER).to_bits() as u8;
    }
    largest / 127.0
}
