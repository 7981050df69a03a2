//! The parts of a block that a panel keeps otherwise than GGUF does.
//!
//! GGUF's blocks of 256 share each byte of codes among several spans of 32 weights, so a kernel
//! would shift by an amount that depends on the span. Here a span has bytes of its own:
//!
//! | Bits of a code | Weight | Is at bit | Of the span's byte |
//! |---|---|---|---|
//! | 4 | `16h + i` | `4h` | `i` |
//! | 2 | `16u + 4q + j` | `2q` | `4u + j` |
//! | 1 | `4q + j` | `q` | `j` |

use bytemuck::cast;

use crate::Format;

/// Rewrites whole GGUF blocks in place.
pub(crate) fn recode(format: Format, blocks: &mut [u8]) {
    rewrite::<false>(format, blocks);
}

/// Undoes [`recode`].
pub(crate) fn restore(format: Format, blocks: &mut [u8]) {
    rewrite::<true>(format, blocks);
}

fn rewrite<const UNDO: bool>(format: Format, blocks: &mut [u8]) {
    match format {
        // Codes are unsigned in every format.
        Format::Q8_0 => {
            each::<34>(blocks, |block| block[2..].iter_mut().for_each(|code| *code ^= 0x80));
        }
        Format::Q5_0 => each::<22>(blocks, |block| each(&mut block[2..6], fifth_bits::<UNDO>)),
        Format::Q5_1 => each::<24>(blocks, |block| each(&mut block[4..8], fifth_bits::<UNDO>)),
        Format::Q2K => each::<84>(blocks, |block| each(&mut block[16..80], two_bits::<UNDO>)),
        Format::Q3K => each::<110>(blocks, |block| {
            each(&mut block[..32], one_bit);
            each(&mut block[32..96], two_bits::<UNDO>);
        }),
        Format::Q4K => each::<144>(blocks, |block| each(&mut block[16..], four_bits)),
        Format::Q5K => each::<176>(blocks, |block| {
            each(&mut block[16..48], one_bit);
            each(&mut block[48..], four_bits);
        }),
        Format::Q6K => each::<210>(blocks, |block| {
            each(&mut block[..128], alternate_four_bits::<UNDO>);
            each(&mut block[128..192], two_bits::<UNDO>);
        }),
        _ => {}
    }
}

fn each<const N: usize>(bytes: &mut [u8], change: impl FnMut(&mut [u8; N])) {
    bytes.as_chunks_mut().0.iter_mut().for_each(change);
}

/// Byte `i` has weight `i` of two spans. This is its own inverse.
fn four_bits(run: &mut [u8; 32]) {
    let (front, back) = run.split_at_mut(16);
    for (a, b) in front.iter_mut().zip(back) {
        (*a, *b) = (*a & 0x0f | *b << 4, *a >> 4 | *b & 0xf0);
    }
}

/// The first 32 bytes have the first and third spans, and the rest the second and fourth.
fn alternate_four_bits<const UNDO: bool>(runs: &mut [u8; 64]) {
    if UNDO {
        runs.as_chunks_mut::<16>().0.swap(1, 2);
    }
    each(runs, four_bits);
    if !UNDO {
        runs.as_chunks_mut::<16>().0.swap(1, 2);
    }
}

/// Byte `i` has weight `i` of four spans.
fn two_bits<const UNDO: bool>(run: &mut [u8; 32]) {
    let [a, b, c, d, e, f, g, h]: [u32; 8] = cast(*run);
    *run = if UNDO {
        cast([transpose([a, c, e, g]), transpose([b, d, f, h])])
    } else {
        let ([a, b, c, d], [e, f, g, h]) = (transpose([a, b, c, d]), transpose([e, f, g, h]));
        cast([a, e, b, f, c, g, d, h])
    };
}

/// Byte `i` has weight `i` of eight spans. This is its own inverse.
fn one_bit(run: &mut [u8; 32]) {
    *run = cast(transpose::<8>(cast(*run)));
}

/// Bit `i` is weight `i`'s.
fn fifth_bits<const UNDO: bool>(bytes: &mut [u8; 4]) {
    let bits = u32::from_le_bytes(*bytes);
    // Multiplying sends a quad's four bits to a byte each, or brings them back.
    let quad = |q: u32| match UNDO {
        false => (((bits >> (4 * q) & 15) * 0x0020_4081) & 0x0101_0101) << q,
        true => (bits >> q & 0x0101_0101).wrapping_mul(0x1020_4080) >> 28 << (4 * q),
    };
    *bytes = (0..8).map(quad).sum::<u32>().to_le_bytes();
}

/// With each byte cut into `N` fields, swaps field `i` of word `j` with field `j` of word `i`.
#[inline(always)]
fn transpose<const N: usize>(mut words: [u32; N]) -> [u32; N] {
    for level in 0..N.ilog2() {
        let (step, shift) = (1 << level, (8 / N) << level);
        let low_fields = u32::MAX / ((1 << shift) + 1);
        for i in 0..N {
            if i & step == 0 {
                let differing = (words[i] >> shift ^ words[i + step]) & low_fields;
                words[i] ^= differing << shift;
                words[i + step] ^= differing;
            }
        }
    }
    words
}
