//! Plain reads and writes of files that may be larger than a memory budget.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    mem,
    path::Path,
};

use crate::retry::retrying;

/// A file whose pages are dropped from the page cache as it is read or written. This matters because a
/// kernel memory limit counts the cached pages that a process has read or dirtied.
pub struct Uncached {
    file: File,
    window: usize,
    /// Bytes read or written since the page cache was last released.
    held: usize,
}

impl Uncached {
    /// The default number of bytes that are read or written before they are dropped from the page cache.
    pub const WINDOW_BYTES: usize = 1 << 20;

    /// Takes over `file`, and turns off the system's read-ahead for it.
    pub fn new(file: File) -> Self {
        Self::with_window(file, Self::WINDOW_BYTES)
    }

    /// Like [`new`](Self::new), but drops cached pages every `bytes` instead of every [`Self::WINDOW_BYTES`].
    pub fn with_window(file: File, bytes: usize) -> Self {
        page_cache::take_over(&file);
        Self { file, window: bytes.max(1), held: 0 }
    }

    /// Opens a file for reading.
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self::new)
    }

    /// The number of bytes from the current position to the end of the file.
    pub fn remaining(&mut self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len().saturating_sub(self.file.stream_position()?))
    }

    /// Reads exactly `N` bytes.
    pub fn read_bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Waits for what was written to reach the disk.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// An upper bound on the bytes that this file has in the page cache now.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Drops the [held](Self::held) bytes from the page cache now, without waiting for the window to fill.
    pub fn release(&mut self) -> io::Result<()> {
        if mem::take(&mut self.held) > 0 && page_cache::IS_USED {
            // Only pages that have reached the disk can be dropped.
            self.file.sync_data()?;
            page_cache::release(&self.file);
        }
        Ok(())
    }
}

impl Read for Uncached {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = buffer.len().min(self.window - self.held);
        let len = retrying(|| self.file.read(&mut buffer[..most]))?;
        self.held += len;
        if self.held == self.window {
            self.held = 0;
            page_cache::release(&self.file);
        }
        Ok(len)
    }
}

impl Write for Uncached {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let most = bytes.len().min(self.window - self.held);
        let len = retrying(|| self.file.write(&bytes[..most]))?;
        self.held += len;
        if self.held == self.window {
            self.release()?;
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Uncached {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

impl Drop for Uncached {
    fn drop(&mut self) {
        page_cache::release(&self.file);
    }
}

/// A system may ignore advice, so its failures are ignored too.
#[cfg(any(target_os = "linux", target_os = "android"))]
mod page_cache {
    use std::fs::File;

    use rustix::fs::{Advice, fadvise};

    pub const IS_USED: bool = true;

    /// Turns off read-ahead, which can be many megabytes.
    pub fn take_over(file: &File) {
        _ = fadvise(file, 0, None, Advice::Random);
    }

    pub fn release(file: &File) {
        _ = fadvise(file, 0, None, Advice::DontNeed);
    }
}

/// Apple's systems can bypass the page cache, and Windows does not charge it to the process.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod page_cache {
    use std::fs::File;

    pub const IS_USED: bool = false;

    pub fn take_over(_file: &File) {
        #[cfg(target_vendor = "apple")]
        let _ = rustix::fs::fcntl_nocache(_file, true);
    }

    pub fn release(_: &File) {}
}
