//! Framing in blocks, each with a running checksum, so that a reader can verify a prefix of a file.

use std::io::{self, BufRead, Read, Write};

use ganglion_model::Checksum;

const BLOCK_BYTES: usize = 256 << 10;
/// A block's length comes before it, and its checksum after.
const FRAME_BYTES: u64 = 8;

/// The maximum framed size of `bytes`.
pub fn framed_bytes(bytes: u64) -> u64 {
    bytes + bytes.div_ceil(BLOCK_BYTES as u64) * FRAME_BYTES
}

pub struct Blocks<F> {
    file: F,
    block: Vec<u8>,
    /// How much of the block has been read.
    at: usize,
    sum: Checksum,
}

impl<F> Blocks<F> {
    pub fn new(file: F) -> Self {
        Self { file, block: Vec::new(), at: 0, sum: Checksum::default() }
    }

    /// Goes on from another view of the same file.
    pub fn map<G>(self, view: impl FnOnce(F) -> G) -> Blocks<G> {
        Blocks { file: view(self.file), block: self.block, at: self.at, sum: self.sum }
    }

    fn sum_block(&mut self) -> [u8; 4] {
        self.sum.update(&self.block);
        self.sum.clone().finish().to_le_bytes()
    }
}

impl<F: Write> Write for Blocks<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.block.len() == BLOCK_BYTES {
            self.flush()?;
        }
        self.block.reserve_exact(BLOCK_BYTES - self.block.len());
        self.block.write(&bytes[..bytes.len().min(BLOCK_BYTES - self.block.len())])
    }

    /// Ends the block.
    fn flush(&mut self) -> io::Result<()> {
        let (len, sum) = ((self.block.len() as u32).to_le_bytes(), self.sum_block());
        [&len[..], &self.block, &sum].into_iter().try_for_each(|it| self.file.write_all(it))?;
        self.block.clear();
        Ok(())
    }
}

impl<F: Read> BufRead for Blocks<F> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.at == self.block.len() {
            let len = u32::from_le_bytes(read_array(&mut self.file)?) as usize;
            require((1..=BLOCK_BYTES).contains(&len))?;
            self.block.resize(len, 0);
            self.at = len;
            self.file.read_exact(&mut self.block)?;
            require(read_array(&mut self.file)? == self.sum_block())?;
            self.at = 0;
        }
        Ok(&self.block[self.at..])
    }

    fn consume(&mut self, len: usize) {
        self.at += len;
    }
}

impl<F: Read> Read for Blocks<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&len| self.consume(len))
    }
}

pub fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

pub fn require(holds: bool) -> io::Result<()> {
    holds.then_some(()).ok_or_else(|| io::ErrorKind::InvalidData.into())
}
