//! GGUF's values, turned into JSON as they stream past, so that no count in a file is trusted with
//! an allocation.

use std::io::{self, BufReader, Read, Write};

use serde::Serialize;

use crate::{
    Error, Result,
    source::{
        allowance::Allowance,
        blob::{Blob, Stream},
    },
};

/// The most that the metadata and the list of tensors may take.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_STRING_BYTES: u64 = 32 << 20;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_NESTING: usize = 4;

pub(super) struct Cursor<'a> {
    blob: &'a dyn Blob,
    stream: BufReader<Stream<'a>>,
    pub position: u64,
    allowance: &'a Allowance,
}

impl<'a> Cursor<'a> {
    pub fn new(blob: &'a dyn Blob, allowance: &'a Allowance) -> Result<Self> {
        let stream = BufReader::with_capacity(64 << 10, blob.stream(0..blob.len(), None)?);
        Ok(Self { blob, stream, position: 0, allowance })
    }

    pub fn damaged(&self, problem: impl ToString) -> Error {
        Error::damaged(self.blob.name(), problem)
    }

    /// Accounts for `bytes` of the header that are kept in memory.
    pub fn keep(&self, bytes: u64) -> Result<()> {
        self.allowance.spend(self.blob.name(), bytes)
    }

    /// Fails unless the header has room for `bytes` more.
    fn expect(&self, bytes: u64) -> Result<()> {
        let end = self.position.saturating_add(bytes);
        if end > MAX_HEADER_BYTES {
            return Err(
                self.damaged(format!("its header runs past {} MiB", MAX_HEADER_BYTES >> 20))
            );
        }
        Error::check_len(self.blob.name(), end, self.blob.len())
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.expect(buffer.len() as u64)?;
        self.position += buffer.len() as u64;
        self.stream.read_exact(buffer).map_err(Error::io("read", self.blob.name()))
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// Reads how many of `what` follow.
    pub fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        match self.u64()? {
            count if count <= limit => Ok(count),
            count => {
                Err(self.damaged(format!("it claims {count} {what}, and the limit is {limit}")))
            }
        }
    }

    pub fn name(&mut self) -> Result<String> {
        self.string("bytes in a name", MAX_NAME_BYTES)
    }

    /// JSON cannot hold the stray bytes that some vocabularies have, so they become U+FFFD.
    fn string(&mut self, what: &str, limit: u64) -> Result<String> {
        let len = self.count(what, limit)?;
        self.expect(len)?;
        // Each stray byte becomes three.
        self.allowance.check(self.blob.name(), 4 * len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into_owned()))
    }

    /// Reads a type and a value of it, and writes the value as JSON.
    pub fn value(&mut self, out: &mut dyn Write) -> Result<()> {
        let kind = self.u32()?;
        self.value_of(kind, 0, out)
    }

    fn value_of(&mut self, kind: u32, depth: usize, out: &mut dyn Write) -> Result<()> {
        let written = match kind {
            0 => json(out, u8::from_le_bytes(self.bytes()?)),
            1 => json(out, i8::from_le_bytes(self.bytes()?)),
            2 => json(out, u16::from_le_bytes(self.bytes()?)),
            3 => json(out, i16::from_le_bytes(self.bytes()?)),
            4 => json(out, self.u32()?),
            5 => json(out, i32::from_le_bytes(self.bytes()?)),
            6 => json(out, f32::from_le_bytes(self.bytes()?)),
            7 => json(out, self.bytes()? != [0]),
            8 => json(out, self.string("bytes in a string", MAX_STRING_BYTES)?),
            9 if depth < MAX_NESTING => return self.array(depth + 1, out),
            9 => {
                return Err(
                    self.damaged(format!("its arrays are nested more than {MAX_NESTING} deep"))
                );
            }
            10 => json(out, self.u64()?),
            11 => json(out, i64::from_le_bytes(self.bytes()?)),
            12 => json(out, f64::from_le_bytes(self.bytes()?)),
            _ => return Err(self.damaged(format!("a value is of the unknown type {kind}"))),
        };
        written.map_err(Error::io("copy", self.blob.name()))
    }

    fn array(&mut self, depth: usize, out: &mut dyn Write) -> Result<()> {
        let failed = Error::io("copy", self.blob.name());
        let kind = self.u32()?;
        let len = self.count("values in an array", MAX_HEADER_BYTES)?;
        self.expect(len)?;
        out.write_all(b"[").map_err(&failed)?;
        for index in 0..len {
            if index > 0 {
                out.write_all(b",").map_err(&failed)?;
            }
            self.value_of(kind, depth, out)?;
        }
        out.write_all(b"]").map_err(&failed)
    }
}

pub(super) fn json(out: &mut dyn Write, value: impl Serialize) -> io::Result<()> {
    serde_json::to_writer(out, &value).map_err(io::Error::from)
}
