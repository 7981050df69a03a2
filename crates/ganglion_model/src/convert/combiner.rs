//! Coalesces small adjacent writes.
//!
//! A write that starts or ends inside a page makes the system read that page, and a disk is slow
//! to take many small ones. A strip of a down matrix has a few kilobytes for each cluster, but the
//! next strip continues each of them.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use super::partial::Partial;
use crate::Result;

pub(super) const COMBINED_BYTES: usize = 2 << 20;

/// Bounds the list of writes, which would outweigh very small ones.
const MAX_WRITES: usize = 8192;

pub(super) struct Combiner<'a> {
    file: &'a Partial,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    /// An offset in the file, and the part of `bytes` that belongs there.
    writes: Vec<(u64, Range<usize>)>,
}

impl<'a> Combiner<'a> {
    pub fn new(file: &'a Partial) -> Self {
        Self { file, held: Mutex::default() }
    }

    /// Writes `bytes`, by the time that [`finish`](Self::finish) returns.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let held = &mut *self.held.lock().unwrap_or_else(PoisonError::into_inner);
        if held.bytes.len() + bytes.len() > COMBINED_BYTES || held.writes.len() == MAX_WRITES {
            held.write_to(self.file)?;
        }
        let start = held.bytes.len();
        held.bytes.reserve_exact(COMBINED_BYTES.saturating_sub(start));
        held.bytes.extend_from_slice(bytes);
        held.writes.push((offset, start..held.bytes.len()));
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.held.into_inner().unwrap_or_else(PoisonError::into_inner).write_to(self.file)
    }
}

impl Held {
    fn write_to(&mut self, file: &Partial) -> Result<()> {
        self.writes.sort_unstable_by_key(|&(offset, _)| offset);
        let mut joined = Vec::new();
        for run in self.writes.chunk_by(|(at, part), (next, _)| at + part.len() as u64 == *next) {
            joined.clear();
            run.iter().for_each(|(_, part)| joined.extend_from_slice(&self.bytes[part.clone()]));
            file.write_at(&joined, run[0].0)?;
        }
        self.bytes.clear();
        self.writes.clear();
        Ok(())
    }
}
