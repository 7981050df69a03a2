//! An append-only buffer that threads share without a lock.
//!
//! A thread claims a chunk of cells at a time and fills them alone. A reader takes whichever cells
//! are filled, so a trace can be exported while the engine runs.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;

use crate::lanes::Writer;
use crate::record::Record;
use crate::room::filled;

const CHUNK: usize = 64;

#[derive(Default)]
#[repr(align(32))]
struct Cell([AtomicU64; 4]);

pub(crate) struct Buffer {
    cells: Box<[Cell]>,
    claimed: CachePadded<AtomicUsize>,
    /// How many cells may be claimed for now.
    limit: AtomicUsize,
    /// The time at which a record first did not fit, or 0. All threads stop then, even if their chunks
    /// have free cells, so that every lane is complete up to that time.
    full_since: AtomicU64,
}

impl Buffer {
    pub fn new(mut room: usize) -> Self {
        // A `ReadId` holds a cell's index in 32 bits. If the allocation fails, the buffer is empty.
        let cells: Box<[_]> = filled(&mut room, usize::MAX, usize::MAX);
        let limit = cells.len().min(u32::MAX as usize).into();
        Self { cells, claimed: CachePadded::default(), limit, full_since: 0.into() }
    }

    /// Returns the cell that the record took. Only `writer`'s own thread may call this.
    pub fn push(&self, writer: &Writer, site: usize, record: Record) -> Option<usize> {
        if self.full_since().is_some() {
            return None;
        }
        let mut index = writer.cursor.load(Relaxed);
        if index.is_multiple_of(CHUNK) {
            let limit = self.limit.load(Relaxed);
            let claim = |claimed| Some(claimed + CHUNK).filter(|&end| end <= limit);
            let Ok(chunk) = self.claimed.fetch_update(Relaxed, Relaxed, claim) else {
                self.full_since.store(record.end.max(1), Relaxed);
                return None;
            };
            index = chunk;
        }
        writer.cursor.store(index + 1, Relaxed);
        let ([first, rest @ ..], [marker, others @ ..]) = (record.pack(site), &self.cells[index].0);
        others.iter().zip(rest).for_each(|(cell, word)| cell.store(word, Relaxed));
        marker.store(first, Release);
        Some(index)
    }

    /// The record in a cell and its site, if the cell is filled.
    pub fn get(&self, index: usize) -> Option<(Record, usize)> {
        let words = &self.cells.get(index)?.0;
        let is_filled = words[0].load(Acquire) != 0;
        is_filled.then(|| Record::unpack(words.each_ref().map(|word| word.load(Relaxed))))
    }

    pub fn claimed(&self) -> usize {
        self.claimed.load(Relaxed)
    }

    pub fn full_since(&self) -> Option<u64> {
        Some(self.full_since.load(Relaxed)).filter(|&since| since > 0)
    }

    /// Reserves a quarter of the cells until [`release`](Self::release).
    pub fn hold_back(&self) {
        self.limit.store(self.len() / 4 * 3, Relaxed);
    }

    /// Frees the reserved quarter. Returns the time at which the rest filled up, if it did.
    pub fn release(&self) -> Option<u64> {
        self.limit.store(self.len(), Relaxed);
        Some(self.full_since.swap(0, Relaxed)).filter(|&since| since > 0)
    }

    fn len(&self) -> usize {
        self.cells.len().min(u32::MAX as usize)
    }
}
