//! A size-limited buffer for a template's output.

use std::io;

use super::memory::Meter;

pub(super) struct Output<'a> {
    pub bytes: Vec<u8>,
    /// The most that the chat's size allows.
    pub limit: usize,
    pub is_past_limit: bool,
    pub meter: &'a Meter,
}

impl io::Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.is_past_limit = self.bytes.len() + bytes.len() > self.limit;
        if self.is_past_limit || !self.meter.add_output(bytes.len()) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
