//! Lanes: the rows of a timeline, which Perfetto calls tracks. Viewers require the spans of a lane to
//! nest. A thread's spans do, but reads and queue spans may overlap, so each goes to the first idle
//! lane.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, Thread, ThreadId};

use crossbeam_utils::CachePadded;

use crate::room::filled;

/// State that only one thread writes, on a cache line of its own.
#[derive(Default)]
pub(crate) struct Writer {
    /// The next cell of the chunk that it is filling.
    pub cursor: AtomicUsize,
    pub dropped: AtomicU64,
    /// When its last span ended.
    pub latest: AtomicU64,
}

pub(crate) struct Threads {
    owners: Box<[OnceLock<Thread>]>,
    writers: Box<[CachePadded<Writer>]>,
}

impl Threads {
    pub fn new(room: &mut usize, bytes: usize) -> Self {
        let writers: Box<[_]> = filled(room, bytes, 256);
        Self { owners: filled(room, bytes, writers.len()), writers }
    }

    /// The calling thread's lane, which is the first free one if it has none yet.
    pub fn current(&self) -> Option<(u16, &Writer)> {
        thread_local!(static ID: ThreadId = thread::current().id());
        let id = ID.with(|id| *id);
        let lane = self.owners.iter().position(|it| it.get_or_init(thread::current).id() == id)?;
        Some((lane as u16, &self.writers[lane]))
    }

    pub fn writers(&self) -> impl Iterator<Item = &Writer> {
        self.owners.iter().zip(&self.writers).map_while(|(owner, it)| owner.get().map(|_| &**it))
    }

    /// In the order of their lanes.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let name = |(lane, thread): (_, &Thread)| {
            thread.name().map_or_else(|| format!("thread {lane}"), String::from)
        };
        self.owners.iter().map_while(OnceLock::get).enumerate().map(name)
    }
}

#[derive(Default)]
struct OverlapLane {
    owner: OnceLock<&'static str>,
    busy_until: AtomicU64,
}

pub(crate) struct OverlapLanes(Box<[OverlapLane]>);

impl OverlapLanes {
    pub fn new(room: &mut usize, bytes: usize, most: usize) -> Self {
        Self(filled(room, bytes, most))
    }

    /// The first of `owner`'s lanes that is idle from `start` on.
    pub fn place(&self, owner: &'static str, start: u64, end: u64) -> Option<u16> {
        let take = |until| (until <= start).then_some(end);
        let lane = self.0.iter().position(|lane| {
            *lane.owner.get_or_init(|| owner) == owner
                && lane.busy_until.fetch_update(Relaxed, Relaxed, take).is_ok()
        });
        lane.map(|lane| lane as u16)
    }

    /// In the order of their lanes.
    pub fn owners(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map_while(|lane| lane.owner.get().copied())
    }
}
