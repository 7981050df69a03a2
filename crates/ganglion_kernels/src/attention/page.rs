//! The layout of one head's keys and values in a page of the KV cache.
//!
//! Both are integer codes, with a scale for each position, in lines of 32 pairs. A line of keys is two
//! dimensions at 32 positions, and a line of values is 32 dimensions at positions `p` and `p + 16`. So
//! both of attention's products give a lane an output, and sum it exactly.

use super::softmax::TILE;
use crate::{
    Kernels,
    elementwise::dot,
    math::{ROUNDER, largest_magnitude, max},
    simd::LANES,
};

/// The number of positions in a page.
pub const PAGE_POSITIONS: usize = 32;
/// The maximum head dimension that the kernels support.
pub const MAX_HEAD_DIM: usize = 512;
/// The maximum key length. Only [latent](HeadPage::latent) keys may exceed [`MAX_HEAD_DIM`].
pub const MAX_KEY_DIM: usize = MAX_HEAD_DIM + 128;
/// The number of pairs in a line.
pub(super) const LINE: usize = PAGE_POSITIONS;

/// The Euclidean length of the codes of a query, a key, or a tile's weights. Each code then fits two
/// signed bytes, and the product of two such vectors fits 32 bits.
pub(super) const LENGTH: f32 = 32_000.0;
/// The largest code of a value, for which a tile's weighted sum still fits 32 bits.
const LARGEST_VALUE: f32 = 5_900.0;
/// Keeps a scale's reciprocal finite.
pub(super) const MIN_SQUARE: f32 = 1e-36;

const _: () = {
    let product = (LENGTH + TILE as f32) * LARGEST_VALUE;
    assert!(product * product * (TILE as f32) < i32::MAX as f32 * i32::MAX as f32);
};

/// How the KV cache stores keys and values. Both formats use integers, with one scale per position
/// and head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvFormat {
    /// 16-bit integers, which are about as accurate as half-precision floats.
    #[default]
    F16,
    /// 8-bit integers. This takes about half the memory, and changes the logits slightly.
    Q8,
}

/// The layout of one head in a page: keys, values, and then their scales, each a `bf16`.
#[derive(Clone, Copy, Debug)]
pub struct HeadPage {
    /// How keys and values are stored.
    pub format: KvFormat,
    /// The length of a key.
    pub head_dim: usize,
    /// For latent attention, the length of a value. Each value is then the start of its key, and
    /// only keys are stored.
    pub latent: Option<usize>,
}

impl HeadPage {
    /// The size of a head's part of a page.
    pub const fn bytes(self) -> usize {
        self.scales_at() + 2 * PAGE_POSITIONS * size_of::<u16>()
    }

    /// The length of a value.
    pub const fn value_dim(self) -> usize {
        if let Some(rank) = self.latent { rank } else { self.head_dim }
    }

    pub(super) const fn line_bytes(self) -> usize {
        match self.format {
            KvFormat::F16 => 4 * LINE,
            KvFormat::Q8 => 2 * LINE,
        }
    }

    /// How many runs of 32 dimensions a head has. Values are padded to whole runs.
    pub(super) const fn runs(self) -> usize {
        self.head_dim.div_ceil(LINE)
    }

    /// The size of a run of the values, or of the keys.
    pub(super) const fn run_bytes(self) -> usize {
        LANES * self.line_bytes()
    }

    pub(super) const fn values_at(self) -> usize {
        self.key_lines() * self.line_bytes()
    }

    /// Keys that are also values are padded to whole runs.
    const fn key_lines(self) -> usize {
        if self.latent.is_some() { self.runs() * LANES } else { self.head_dim.div_ceil(2) }
    }

    const fn scales_at(self) -> usize {
        self.values_at() + if self.latent.is_some() { 0 } else { self.runs() * self.run_bytes() }
    }

    /// The scales of a page's keys (`which` 0) or values (1), sixteen to a vector.
    #[inline(always)]
    pub(super) fn scales(self, page: &[u8], which: usize) -> &[[u8; 2 * LANES]; 2] {
        &page[self.scales_at()..].as_chunks().0.as_chunks().0[which]
    }

    /// Decodes the `key` and `value` at `position` from a head's part of a `page`. Not for latent
    /// heads.
    pub fn load(self, page: &[u8], position: usize, key: &mut [f32], value: &mut [f32]) {
        let (slot, size) = (position % PAGE_POSITIONS, self.line_bytes() / (2 * LINE));
        let code = |line: usize, pair: usize, half: usize| {
            let bytes = &page[line * self.line_bytes() + (2 * pair + half) * size..];
            match self.format {
                KvFormat::F16 => f32::from(i16::from_le_bytes([bytes[0], bytes[1]])),
                KvFormat::Q8 => f32::from(bytes[0].cast_signed()),
            }
        };
        let scales = page[self.scales_at()..].as_chunks().0;
        let scale = |which: usize| {
            f32::from_bits(
                u32::from(u16::from_le_bytes(scales[which * PAGE_POSITIONS + slot])) << 16,
            )
        };
        for (dim, (key, value)) in key.iter_mut().zip(value).enumerate() {
            *key = code(dim / 2, slot, dim % 2) * scale(0);
            *value = code(
                self.key_lines() + dim / LINE * LANES + slot % LANES,
                dim % LINE,
                slot / LANES,
            ) * scale(1);
        }
    }

    /// Writes the low `N` bytes of the codes of `slot`.
    #[inline(always)]
    fn place<const N: usize>(self, page: &mut [u8], slot: usize, [key, value]: [&[i16]; 2]) {
        let page = &mut page[..self.scales_at()];
        let lines = page.as_chunks_mut::<N>().0.as_chunks_mut::<2>().0.as_chunks_mut::<LINE>().0;
        let (keys, values) = lines.split_at_mut(self.key_lines());
        let bytes = |code: i16| std::array::from_fn(|i| code.to_le_bytes()[i]);
        for (line, &pair) in keys.iter_mut().zip(key.as_chunks::<2>().0) {
            line[slot] = pair.map(bytes);
        }
        for (lines, codes) in values.chunks_exact_mut(LANES).zip(value.as_chunks::<LINE>().0) {
            for (pair, &code) in lines[slot % LANES].iter_mut().zip(codes) {
                pair[slot / LANES] = bytes(code);
            }
        }
    }
}

impl Kernels {
    /// Stores one head's `key` and `value` for `position`, in its part of that position's page. A
    /// latent key needs no `value`.
    pub fn store_kv(
        self,
        layout: HeadPage,
        page: &mut [u8],
        position: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let (slot, padded) = (position % PAGE_POSITIONS, layout.runs() * LINE);
        self.vectorized(
            #[inline(always)]
            || {
                let largest = largest_magnitude(layout.latent.map_or(value, |rank| &key[..rank]));
                let mut scales = match layout.format {
                    KvFormat::F16 => [length_scale(key), largest / LARGEST_VALUE],
                    KvFormat::Q8 => [largest_magnitude(key) / 127.0, largest / 127.0],
                };
                // A masked position's value scale is still multiplied by zero, so it must be
                // finite.
                if !(largest < f32::MAX && scales[0] < f32::MAX) {
                    scales = [f32::NAN, 0.0];
                } else if layout.latent.is_some() {
                    scales = [max(scales[0], scales[1]); 2];
                }
                let mut codes = [[0; MAX_KEY_DIM]; 2];
                for (which, floats) in [key, value].into_iter().enumerate() {
                    // Rounding up keeps the codes in range.
                    let scale = (max(MIN_SQUARE, scales[which]).to_bits() + 0xffff) >> 16;
                    to_codes(floats, f32::from_bits(scale << 16), &mut codes[which]);
                    page[layout.scales_at()..].as_chunks_mut().0[which * PAGE_POSITIONS + slot] =
                        (scale as u16).to_le_bytes();
                }
                let codes = [&codes[0][..padded], &codes[1][..padded]];
                match layout.format {
                    KvFormat::F16 => layout.place::<2>(page, slot, codes),
                    KvFormat::Q8 => layout.place::<1>(page, slot, codes),
                }
            },
        );
    }
}

/// The scale that gives the codes of `floats` the [`LENGTH`].
#[inline(always)]
pub(super) fn length_scale(floats: &[f32]) -> f32 {
    (dot(floats, floats) + MIN_SQUARE).sqrt() / LENGTH
}

#[inline(always)]
pub(super) fn to_codes(floats: &[f32], scale: f32, codes: &mut [i16]) {
    let factor = scale.recip();
    for (code, value) in codes.iter_mut().zip(floats) {
        *code = (value * factor + ROUNDER).to_bits() as i16;
    }
}
