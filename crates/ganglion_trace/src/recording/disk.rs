//! Files that keep little in the page cache, which a memory limit counts against the process.

use std::borrow::Borrow;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{self, Path, PathBuf};

use tempfile::NamedTempFile;

/// How much is read or written before it is dropped from the page cache.
pub(super) const WINDOW: usize = 512 << 10;

/// A file that counts what it may have in the page cache, and drops it at every [`WINDOW`].
pub(super) struct Uncached<F> {
    file: F,
    cached: usize,
}

impl<F: Borrow<File>> Uncached<F> {
    pub fn new(file: F) -> Self {
        // The system's own read-ahead can be many megabytes.
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let _ = rustix::fs::fadvise(file.borrow(), 0, None, rustix::fs::Advice::Random);
        Self { file, cached: 0 }
    }

    pub fn cached(&self) -> usize {
        self.cached
    }

    /// Waits for what was written to reach the disk, since only clean pages can be dropped. Other
    /// systems do not charge their page cache to the process.
    pub fn release(&mut self) -> io::Result<()> {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        if self.cached > 0 {
            self.file.borrow().sync_data()?;
            _ = rustix::fs::fadvise(self.file.borrow(), 0, None, rustix::fs::Advice::DontNeed);
        }
        self.cached = 0;
        Ok(())
    }

    /// Writes all of the file to `out`.
    pub fn copy_to(&mut self, out: &mut impl Write, buffer: &mut [u8]) -> io::Result<()> {
        self.file.borrow().rewind()?;
        loop {
            match self.file.borrow().read(buffer) {
                Ok(0) => return Ok(()),
                Ok(len) => out.write_all(&buffer[..len]).and_then(|()| self.touch(len))?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn touch(&mut self, bytes: usize) -> io::Result<()> {
        self.cached += bytes;
        if self.cached < WINDOW { Ok(()) } else { self.release() }
    }
}

impl<F: Borrow<File>> Write for Uncached<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.file.borrow().write(bytes)?;
        self.touch(len).map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where a finished file will be renamed to.
pub(super) struct Destination(PathBuf);

impl Destination {
    /// Refuses now what would fail at the end, or would replace anything but a writable file.
    pub fn new(path: &Path) -> io::Result<Self> {
        let refuse = |why| Err(io::Error::other(why));
        match fs::metadata(path) {
            Ok(found) if !found.is_file() => refuse("it is not a regular file"),
            Ok(_) => {
                File::options().append(true).open(path)?;
                fs::canonicalize(path).map(Self)
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            Err(_) if path.to_string_lossy().ends_with(path::is_separator) => {
                refuse("it names a folder")
            }
            Err(_) => path::absolute(path).map(Self),
        }
    }

    /// A file without a name, which no crash can leave behind. It is on the destination's disk,
    /// since the system's temporary folder is often memory.
    pub fn spill(&self) -> io::Result<File> {
        fs::metadata(self.folder())?;
        tempfile::tempfile_in(self.folder())
    }

    /// A file to fill and [`commit`](Self::commit). It is removed if it is dropped.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        // A file that is made in the usual way gets the user's usual permissions.
        tempfile::Builder::new()
            .prefix(".recording-")
            .make_in(self.folder(), |path| File::create_new(path))
    }

    pub fn commit(&self, draft: NamedTempFile) -> io::Result<()> {
        draft.as_file().sync_all()?;
        draft.persist(&self.0).map(drop).map_err(|failure| failure.error)
    }

    fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }
}
