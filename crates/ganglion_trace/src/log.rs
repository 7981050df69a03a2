//! An append-only buffer that threads share without a lock.
//!
//! A writer claims a cell with one atomic addition and fills it once. A reader takes whichever
//! cells are filled, so a trace can be exported while the engine runs.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, Thread, ThreadId};
use std::time::Instant;

use crate::record::{Record, Timestamp};

/// How many threads get a lane. The spans of any more are dropped, and counted.
pub(crate) const THREAD_LANES: usize = 256;

pub(crate) struct Log {
    epoch: Instant,
    cells: Box<[OnceLock<Record>]>,
    /// Cells claimed so far. It runs on past the last cell, and so counts the overflow.
    claimed: AtomicU64,
    threads: [OnceLock<Thread>; THREAD_LANES],
    without_lane: AtomicU64,
}

impl Log {
    pub fn new(capacity_bytes: usize) -> Self {
        let len = capacity_bytes.saturating_sub(size_of::<Self>()) / size_of::<OnceLock<Record>>();
        let mut cells = Vec::new();
        if cells.try_reserve_exact(len).is_ok() {
            cells.resize_with(len, OnceLock::new);
        }
        Self {
            epoch: Instant::now(),
            cells: cells.into(),
            claimed: AtomicU64::new(0),
            threads: [const { OnceLock::new() }; THREAD_LANES],
            without_lane: AtomicU64::new(0),
        }
    }

    pub fn now(&self) -> Timestamp {
        Timestamp { nanos: self.epoch.elapsed().as_nanos() as u64 }
    }

    pub fn push(&self, record: Record) {
        let index = usize::try_from(self.claimed.fetch_add(1, Relaxed));
        if let Some(cell) = index.ok().and_then(|index| self.cells.get(index)) {
            cell.get_or_init(|| record);
        }
    }

    /// The calling thread's lane, which is the first free one if it has none yet.
    pub fn lane(&self) -> Option<u16> {
        thread_local!(static ID: ThreadId = thread::current().id());
        let id = ID.with(|id| *id);
        let lane =
            self.threads.iter().position(|lane| lane.get_or_init(thread::current).id() == id);
        if lane.is_none() {
            self.without_lane.fetch_add(1, Relaxed);
        }
        lane.map(|lane| lane as u16)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.cells.iter().filter_map(OnceLock::get)
    }

    /// The threads that have a lane, in the order of their lanes.
    pub fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter().map_while(OnceLock::get)
    }

    pub fn dropped(&self) -> u64 {
        let overflow = self.claimed.load(Relaxed).saturating_sub(self.cells.len() as u64);
        overflow + self.without_lane.load(Relaxed)
    }
}
