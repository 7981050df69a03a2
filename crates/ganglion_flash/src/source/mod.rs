//! The file, opened so that reading it leaves nothing in the page cache.
//!
//! Direct I/O does that by itself, but it can be rejected, be silently buffered, or even report success
//! and deliver nothing. So it is tested on one block before it is used. Unless the system confirms that
//! reads are direct, they are kept small and their pages are evicted as soon as they are copied.

#[cfg_attr(any(target_os = "linux", target_os = "android"), path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(all(unix, not(any(target_os = "linux", target_os = "android"))), path = "apple.rs")]
mod os;

use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::retry::retrying;
use crate::{ALIGN, FileStamp, Pages, page_size};

/// Whether this system serializes direct reads of a file once it has been read through the cache.
///
/// Windows caches a file by mapping it, serializes unbuffered reads of a mapped file, and goes on doing
/// so for handles that were opened in that time: see
/// <https://github.com/Helldez/BigMoeOnEdge/pull/185>.
pub const CACHE_SERIALIZES_DIRECT_READS: bool = cfg!(windows);

/// The maximum size of one read call: enough to saturate a drive, without pinning a whole model's pages.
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
}

impl Source {
    pub fn buffered(file: &File) -> io::Result<Self> {
        Ok(Self { file: os::open_buffered(file)?, mode: Mode::Buffered })
    }

    /// Reopens the file for direct I/O. Fails unless a trial read of the block at `offset` returns the
    /// right bytes.
    pub fn to_direct(&self, offset: u64) -> io::Result<Self> {
        self.probe_direct(offset, !CACHE_SERIALIZES_DIRECT_READS)
    }

    /// The trial read is compared with a buffered one if `may_use_cache`, and else with another
    /// direct one.
    fn probe_direct(&self, offset: u64, may_use_cache: bool) -> io::Result<Self> {
        let (file, vouched) = os::open_direct(&self.file)?;
        let mode = if vouched { Mode::Direct } else { Mode::PresumedDirect };
        let direct = Self { file, mode };

        let block = offset - offset % ALIGN as u64;
        let (mut known, mut probe) = (Pages::new(ALIGN)?, Pages::new(ALIGN)?);
        let reference = if may_use_cache { self } else { &direct };
        let len = retrying(|| reference.read_at(block, &mut known))?;
        // Every byte starts out wrong, so a read that writes nothing cannot pass.
        probe.iter_mut().zip(known.iter()).for_each(|(probe, known)| *probe = !known);
        let probed = retrying(|| direct.read_at(block, &mut probe))?;
        if probed < len || probe[..len] != known[..len] {
            return Err(io::Error::other("a direct read returned the wrong bytes"));
        }
        Ok(direct)
    }

    /// The handles for another reader thread. They are duplicated on Windows, which serializes reads
    /// per handle.
    pub fn for_another_reader(sources: &Arc<[Self]>) -> io::Result<Arc<[Self]>> {
        #[cfg(windows)]
        let again = |it: &Self| match it.is_direct() {
            true => Ok(Self { file: os::open_direct(&it.file)?.0, ..*it }),
            false => Self::buffered(&it.file),
        };
        cfg_select! {
            windows => sources.iter().map(again).collect(),
            _ => Ok(Arc::clone(sources)),
        }
    }

    pub fn is_direct(&self) -> bool {
        self.mode != Mode::Buffered
    }

    pub fn stamp(&self) -> Option<FileStamp> {
        FileStamp::of(&self.file).ok()
    }

    /// The maximum bytes that one call should read.
    pub fn piece_bytes(&self) -> usize {
        if self.mode == Mode::Direct { DIRECT_PIECE_BYTES } else { CACHED_PIECE_BYTES }
    }

    /// The maximum bytes of page cache that one call occupies.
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn direct_reads_can_be_tried_without_a_buffered_one() {
        // Beside the test's program, since the temporary folder may be no disk at all.
        let folder = std::env::current_exe().unwrap().with_file_name("");
        let named = tempfile::NamedTempFile::new_in(folder).unwrap();
        // Every buffered read fails, since this handle is only for writing.
        let mut file = File::options().write(true).open(&named).unwrap();
        file.write_all(&[7; ALIGN]).unwrap();
        let source = Source { file, mode: Mode::Buffered };
        if let Err(cause) = os::open_direct(&source.file) {
            return ganglion_faults::skip(&format!("direct I/O: {cause}"));
        }
        assert!(source.probe_direct(0, true).is_err());
        assert!(source.probe_direct(0, false).unwrap().is_direct());
    }
}
