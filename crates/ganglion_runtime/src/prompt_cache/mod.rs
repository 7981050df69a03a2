//! The prompt cache: KV caches on flash, for later requests and later processes to start from.
//!
//! An [`entry`] is a file in a [`folder`], which is its own index, so that processes can share it. A
//! [`writer`] fills it on a thread of its own, from pages that it shares with the sequence.

mod blocks;
mod entry;
mod folder;
mod writer;

use std::path::PathBuf;

pub(crate) use entry::{Entry, Scope};
pub(crate) use folder::{Folder, Found};
use ganglion_flash::Uncached;
pub(crate) use writer::{Job, Writer};

/// Fewer tokens than this are not worth a file, or a read.
pub(crate) const LEAST_TOKENS: usize = 64;

/// Where computed prompts are kept, and how much they may take.
#[derive(Clone, Debug)]
pub struct PromptCacheOptions {
    /// It is made if need be.
    pub folder: PathBuf,
    /// With none, the folder is only read.
    pub most_bytes: u64,
}

impl PromptCacheOptions {
    /// The buffers and the page cache of one file that is being read and one that is being written.
    pub const MEMORY: usize = 2 * (Uncached::WINDOW_BYTES + (512 << 10));
}

/// Why a sequence is offered to the cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    /// Its reply has ended. It is written only if a quarter of it is new, so that all the turns of a
    /// conversation write a few times its size.
    Finished,
    /// It is about to leave memory.
    Leaving,
}
