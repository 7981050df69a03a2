//! Options for opening a [`Flash`](crate::Flash), and the fallbacks that it reports.

use std::{fmt, io};

use crate::FlashModel;

/// How to [open](crate::Flash::open) a file. Name the fields that matter, and take the rest from
/// `..Default::default()`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// The I/O back end.
    pub backend: Backend,
    /// How many reads may be in flight at once, from 1 to 4,096. The default is 64.
    pub depth: usize,
    /// How many threads [`Backend::Threads`] starts, capped at `depth`. The default is 4.
    pub readers: usize,
    /// The core to pin the reader threads to, where the system allows it. By default they are not pinned.
    pub reader_core: Option<usize>,
    /// Whether to use direct I/O, bypassing the page cache, where the file allows it. The default is `true`.
    pub direct: bool,
    /// A seed for returning completed reads in random order, to test that nothing depends on the order.
    /// Polls then wait for the disk, so that the same seed gives the same order.
    pub shuffle: Option<u64>,
    /// Slower storage to simulate. The real bytes are read, and reads complete in order, no sooner than
    /// the model says. See [`Flash::late_reads`](crate::Flash::late_reads).
    pub simulate: Option<FlashModel>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            depth: 64,
            readers: 4,
            reader_core: None,
            direct: true,
            shuffle: None,
            simulate: None,
        }
    }
}

/// The I/O back end that carries out the reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// io_uring where it works and reads are direct, and otherwise threads.
    #[default]
    Auto,
    /// io_uring. Opening fails if it is unavailable.
    IoUring,
    /// Threads that make blocking reads.
    Threads,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "automatic",
            Self::IoUring => "io_uring",
            Self::Threads => "reader threads",
        })
    }
}

/// A slower read method that had to be used, with the cause. `Display` gives a one-line notice for the user.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fallback {
    /// Reader threads are used instead of io_uring.
    Threads(io::Error),
    /// Reads pass through the page cache, and are dropped from it at once.
    Buffered(io::Error),
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Threads(cause) => write!(f, "io_uring is unavailable, so threads read: {cause}"),
            Self::Buffered(cause) => {
                write!(f, "direct I/O is unavailable, so reads are buffered: {cause}")
            }
        }
    }
}
