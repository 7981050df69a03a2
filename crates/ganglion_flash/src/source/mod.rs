//! The file, opened so that reading it leaves nothing in the page cache.
//!
//! Direct I/O does that by itself, but it can be refused, be quietly buffered, or even report
//! success and deliver nothing. So it is tried on known bytes before it is used, and unless the
//! system vouches for it, reads are small and their pages are evicted as soon as they are copied.

#[cfg_attr(any(target_os = "linux", target_os = "android"), path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(all(unix, not(any(target_os = "linux", target_os = "android"))), path = "apple.rs")]
mod os;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use crate::retry::retrying;
use crate::{ALIGN, Pages, page_size};

/// The most that one call reads: enough to saturate a drive, without pinning a whole model's pages.
const DIRECT_PIECE_BYTES: usize = 16 << 20;
/// The same for a read that may pass through the page cache, where it counts against the budget.
const CACHED_PIECE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// Reads are aligned, and known to bypass the page cache.
    Direct,
    /// Reads are aligned, and the system does not say whether they bypass it.
    PresumedDirect,
    Buffered,
}

pub(crate) struct Source {
    file: File,
    mode: Mode,
    /// When the file had last been written to, as of its opening.
    modified: Option<SystemTime>,
}

impl Source {
    pub fn buffered(file: &File) -> io::Result<Self> {
        Ok(Self { file: os::open_buffered(file)?, mode: Mode::Buffered, modified: modified(file) })
    }

    /// The same file for direct reads, if one of the block at `offset` gives what this source does.
    pub fn to_direct(&self, offset: u64) -> io::Result<Self> {
        let (file, vouched) = os::open_direct(&self.file)?;
        let mode = if vouched { Mode::Direct } else { Mode::PresumedDirect };
        let direct = Self { file, mode, ..*self };

        let block = offset - offset % ALIGN as u64;
        let (mut known, mut probe) = (Pages::new(ALIGN)?, Pages::new(ALIGN)?);
        let len = retrying(|| self.read_at(block, &mut known))?;
        // Every byte starts out wrong, so a read that writes nothing cannot pass.
        probe.iter_mut().zip(known.iter()).for_each(|(probe, known)| *probe = !known);
        let probed = retrying(|| direct.read_at(block, &mut probe))?;
        if probed < len || probe[..len] != known[..len] {
            return Err(io::Error::other("a direct read returned the wrong bytes"));
        }
        Ok(direct)
    }

    /// Handles for another reader. Only on Windows do reads through one handle take turns.
    pub fn for_another_reader(sources: &Arc<[Self]>) -> io::Result<Arc<[Self]>> {
        #[cfg(windows)]
        let again = |it: &Self| Ok(Self { file: os::duplicate(&it.file, it.is_direct())?, ..*it });
        cfg_select! {
            windows => sources.iter().map(again).collect(),
            _ => Ok(Arc::clone(sources)),
        }
    }

    pub fn is_direct(&self) -> bool {
        self.mode != Mode::Buffered
    }

    /// Whether the file has been written to since it was opened, or the system will not say.
    pub fn has_changed(&self) -> bool {
        self.modified.is_none() || modified(&self.file) != self.modified
    }

    /// The most that one call should read.
    pub fn piece_bytes(&self) -> usize {
        if self.mode == Mode::Direct { DIRECT_PIECE_BYTES } else { CACHED_PIECE_BYTES }
    }

    /// The most page cache that one call occupies.
    pub fn page_cache_bytes(&self) -> usize {
        if self.mode == Mode::Direct { 0 } else { CACHED_PIECE_BYTES + page_size() }
    }

    /// One blocking read, which may be short.
    pub fn read_at(&self, offset: u64, memory: &mut [u8]) -> io::Result<usize> {
        os::read_at(&self.file, offset, memory).inspect(|&count| self.evict(offset, count))
    }

    /// Drops whatever a read of `len` bytes at `offset` has left in the page cache.
    pub fn evict(&self, offset: u64, len: usize) {
        if self.mode != Mode::Direct && len > 0 {
            // The kernel spares a page that the range covers only in part.
            let page = page_size() as u64;
            let pages = offset - offset % page..(offset + len as u64).next_multiple_of(page);
            os::evict(&self.file, pages);
        }
    }
}

#[cfg(target_os = "linux")]
impl std::os::fd::AsFd for Source {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().and_then(|status| status.modified()).ok()
}
