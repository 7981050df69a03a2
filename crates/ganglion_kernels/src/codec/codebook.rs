//! Decodes the formats that have a [`Codebook`], one weight at a time.

use half::f16;

use super::floats::read_scale;
use crate::codebook::{Codebook, Field, OCTET, SPLIT_SCALE};

pub(super) fn decode<C: Codebook>(bytes: &[u8], out: &mut [f32]) {
    let blocks = bytes.chunks_exact(C::FORMAT.block_bytes());
    for (block, out) in blocks.zip(out.chunks_exact_mut(C::FORMAT.block_len())) {
        let words = block[C::UNIT_BYTES..].as_chunks().0;
        let read = |field: Field, span, item| {
            let (word, shift) = field.place(span, item);
            u32::from_le_bytes(words[word]) >> shift & field.mask()
        };
        let unit = if C::UNIT_BYTES == 0 {
            f16::from_bits((0..4).map(|i| (read(SPLIT_SCALE, 0, i) as u16) << (4 * i)).sum())
                .to_f32()
        } else {
            read_scale(block)
        };
        for (index, out) in out.as_chunks_mut::<OCTET>().0.iter_mut().enumerate() {
            let (span, octet) = (index / 4, index % 4);
            let point = |item| {
                let upper = C::UPPER.map_or(0, |upper| read(upper, span, item) << C::INDEX.width);
                C::POINTS[(read(C::INDEX, span, item) | upper) as usize]
            };
            let digits =
                if C::HALVED { point(2 * octet) | point(2 * octet + 1) << 4 } else { point(octet) };
            let signs = read(C::SIGNS, span, octet);
            let signs = match C::SIGNS.width {
                1 => signs * 0xff,
                7 => signs | signs.count_ones() << 7,
                _ => signs,
            };
            let steps = 2 * read(C::SCALE, span, octet * C::GROUPS / 4) + 1;
            let scale = unit * C::STEP * steps as f32;
            for (i, value) in out.iter_mut().enumerate() {
                let level = digits >> (i % 4 * 8 + i / 4 * 4) & 7 | (signs >> i & 1) << 3;
                *value = scale * f32::from(C::LEVELS[level as usize]);
            }
        }
    }
}
