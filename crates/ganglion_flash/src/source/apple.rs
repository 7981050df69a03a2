//! macOS and iOS: `F_NOCACHE`. Any other Unix gets plain buffered reads.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub fn open_buffered(file: &File) -> io::Result<File> {
    file.try_clone()
}

/// Also returns whether the system guarantees that reads will bypass the page cache.
#[cfg(target_vendor = "apple")]
pub fn open_direct(file: &File) -> io::Result<(File, bool)> {
    // If the file cannot be reopened, the caller's open file description is shared. `F_NOCACHE` then
    // changes the speed of the caller's reads, but imposes no alignment on them.
    let file = reopen(file).or_else(|_| file.try_clone())?;
    rustix::fs::fcntl_nocache(&file, true)?;
    Ok((file, true))
}

#[cfg(not(target_vendor = "apple"))]
pub fn open_direct(_file: &File) -> io::Result<(File, bool)> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn read_at(file: &File, offset: u64, memory: &mut [u8]) -> io::Result<usize> {
    file.read_at(memory, offset)
}

/// There is no call for this, and clean file pages do not count towards an app's memory limit.
pub fn evict(_file: &File, _pages: Range<u64>) {}

/// Opens the file's path, if that still leads to it.
#[cfg(target_vendor = "apple")]
fn reopen(file: &File) -> io::Result<File> {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::MetadataExt;

    let again = File::open(OsStr::from_bytes(rustix::fs::getpath(file)?.as_bytes()))?;
    let identity = |file: &File| file.metadata().map(|status| (status.dev(), status.ino()));
    if identity(&again)? == identity(file)? {
        Ok(again)
    } else {
        Err(io::ErrorKind::NotFound.into())
    }
}
