//! The prompt cache: KV caches on flash, for later requests and later processes to start from.
//!
//! Each [`entry`] is a file in a [`folder`]. There is no separate index, so processes can share the folder. A
//! [`writer`] thread writes entries from KV pages that it shares with the sequence.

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
pub(crate) const MIN_TOKENS: usize = 64;

/// The location and size limit of the prompt cache.
#[derive(Clone, Debug)]
pub struct PromptCacheOptions {
    /// The cache's folder, which is created if it does not exist.
    pub folder: PathBuf,
    /// The maximum total size of the entries. With 0, the folder is read-only.
    pub most_bytes: u64,
}

impl PromptCacheOptions {
    /// The memory needed for buffers and page cache, to read one file while writing another.
    pub const MEMORY: usize = 2 * (Uncached::WINDOW_BYTES + (512 << 10));
}

/// Why a sequence is offered to the cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WriteReason {
    /// Its reply has ended. It is written only if at least a quarter of it is new, so that a whole
    /// conversation writes only a few times its final size.
    Finished,
    /// It is about to leave memory.
    Leaving,
}
