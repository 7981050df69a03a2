//! CRC-32, which is fast enough to verify every read. It is linear, so parts can be checksummed out of order.

use std::{
    io,
    sync::atomic::{AtomicU32, Ordering},
};

use crc32fast::Hasher;

/// zlib's CRC-32 of `bytes`. For an extent, pass its `len` bytes without the padding.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes)
}

/// The [`checksum`] of concatenated parts of `len` bytes each, computed from the parts' checksums.
pub fn joined_checksum(sums: &[u32], len: u64) -> u32 {
    sums.iter().fold(0, |joined, &sum| shift(joined, len) ^ sum)
}

/// A [`joined_checksum`] of very many parts.
///
/// Shifting a CRC past a part is linear, so it is the exclusive-or of what each of its four bytes
/// gives alone, and those are looked up.
pub(crate) struct Joiner {
    shifted: [[u32; 256]; 4],
    sum: u32,
}

impl Joiner {
    /// For parts of `len` bytes.
    pub fn new(len: u64) -> Self {
        let mut shifted = [[0; 256]; 4];
        for (byte, table) in shifted.iter_mut().enumerate() {
            for bit in 0..8 {
                let alone = shift(1 << (8 * byte + bit), len);
                for lower in 0..1 << bit {
                    table[1 << bit | lower] = alone ^ table[lower];
                }
            }
        }
        Self { shifted, sum: 0 }
    }

    /// Appends parts that have these checksums.
    pub fn extend(&mut self, sums: impl Iterator<Item = u32>) {
        self.sum = sums.fold(self.sum, |joined, sum| {
            let bytes = joined.to_le_bytes().into_iter().zip(&self.shifted);
            bytes.fold(sum, |sum, (byte, table)| sum ^ table[usize::from(byte)])
        });
    }

    pub fn finish(self) -> u32 {
        self.sum
    }
}

/// A [`checksum`] of bytes that arrive a part at a time, in order.
#[derive(Clone, Debug, Default)]
pub struct Checksum(Hasher);

impl Checksum {
    /// Continues after earlier bytes whose checksum is `sum`.
    pub(crate) fn after(sum: u32) -> Self {
        Self(Hasher::new_with_initial(sum))
    }

    /// Appends `bytes`.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The checksum of all that was appended.
    pub fn finish(self) -> u32 {
        self.0.finalize()
    }
}

impl io::Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A [`checksum`] of `len` bytes that are supplied in parts, from any thread and in any order. Each byte may
/// be supplied at most once, and counts as zero otherwise.
///
/// The CRC of the whole is the CRC of `len` zeros, exclusive-or each part's contribution: its raw remainder,
/// shifted by the number of bytes that follow it.
#[derive(Debug)]
pub struct ScatteredChecksum {
    len: u64,
    sum: AtomicU32,
}

impl ScatteredChecksum {
    /// The checksum of `len` zeros.
    pub fn new(len: u64) -> Self {
        Self { len, sum: AtomicU32::new(!shift(!0, len)) }
    }

    /// Puts `part` at `offset`. It must end within the length.
    pub fn add(&self, offset: u64, part: &[u8]) {
        self.add_checksum(offset, part.len() as u64, checksum(part));
    }

    /// Puts `len` bytes whose own checksum is `sum` at `offset`.
    pub fn add_checksum(&self, offset: u64, len: u64, sum: u32) {
        let remainder = sum ^ Self::new(len).finish();
        self.sum.fetch_xor(shift(remainder, self.len - offset - len), Ordering::Relaxed);
    }

    /// The checksum so far.
    pub(crate) fn get(&self) -> u32 {
        self.sum.load(Ordering::Relaxed)
    }

    /// Restores a value returned by [`get`](Self::get).
    pub(crate) fn set(&mut self, sum: u32) {
        self.sum = sum.into();
    }

    /// The checksum of the whole.
    pub fn finish(self) -> u32 {
        self.sum.into_inner()
    }
}

fn shift(remainder: u32, bytes: u64) -> u32 {
    let mut hasher = Hasher::new_with_initial(remainder);
    hasher.combine(&Hasher::new_with_initial_len(0, bytes));
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_in_any_order_give_the_published_check_value() {
        let sum = ScatteredChecksum::new(9);
        sum.add(6, b"789");
        sum.add(0, b"12");
        sum.add(2, b"3456");
        assert_eq!(sum.finish(), 0xCBF4_3926);
        assert_eq!(checksum(b"123456789"), 0xCBF4_3926);
        assert_eq!(
            joined_checksum(&[b"123", b"456", b"789"].map(|it| checksum(it)), 3),
            0xCBF4_3926
        );
    }

    #[test]
    fn many_parts_join_to_the_checksum_of_the_whole() {
        let bytes: Vec<u8> = (0..90_000_u32).map(|i| (i.wrapping_mul(i) >> 7) as u8).collect();
        for len in [1, 18, 4500] {
            let mut joiner = Joiner::new(len as u64);
            bytes.chunks(45_000).for_each(|half| joiner.extend(half.chunks(len).map(checksum)));
            assert_eq!(joiner.finish(), checksum(&bytes));
        }
    }
}
