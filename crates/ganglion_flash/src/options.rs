//! What a caller asks of a [`Flash`](crate::Flash), and how it learns that it got less.

use std::{fmt, io};

use crate::FlashModel;

/// How to [open](crate::Flash::open) a file. Name the fields that matter, and take the rest from
/// `..Default::default()`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// Who carries out the reads.
    pub backend: Backend,
    /// How many reads may be in flight at once, from 1 to 4,096. The default is 64.
    pub depth: usize,
    /// How many threads [`Backend::Threads`] starts, if the depth has work for them. The default
    /// is 4.
    pub readers: usize,
    /// The core that those threads keep to, where the system allows it. By default they roam.
    pub reader_core: Option<usize>,
    /// Whether to bypass the page cache where the file allows it. The default is to.
    pub direct: bool,
    /// A seed for holding landed reads back and releasing them in random order, for testing that
    /// nothing depends on the order. Polls then wait for the disk, so that a seed repeats itself.
    pub shuffle: Option<u64>,
    /// Slower storage to imitate. The real bytes are read, and land in order, no sooner than the
    /// model says. See [`Flash::late_reads`](crate::Flash::late_reads).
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

/// Who carries out the reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// io_uring where it works and reads are direct, and otherwise threads.
    #[default]
    Auto,
    /// The kernel, through io_uring. Opening fails where that is not to be had.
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

/// A slower way of reading that had to be taken, and the cause. It displays as a line for the user.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fallback {
    /// Reader threads stand in for io_uring.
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
