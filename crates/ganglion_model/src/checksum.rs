//! CRC-32, which is fast enough to check every read, and linear enough to sum out of order.

use crc32fast::Hasher;

/// The checksum of an extent's `len` bytes, its padding left out: zlib's CRC-32.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes)
}

/// A [`checksum`] of bytes that arrive a part at a time, in order.
#[derive(Clone, Debug, Default)]
pub struct Checksum(Hasher);

impl Checksum {
    /// Appends `bytes`.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The checksum of all that was appended.
    pub fn finish(self) -> u32 {
        self.0.finalize()
    }
}
