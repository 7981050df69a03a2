//! Linux and Android: `O_DIRECT`, or else `posix_fadvise`.
//!
//! Both belong to an open file description, which a duplicated descriptor shares with its original.
//! Opening the descriptor's entry in `/proc` makes a new one, even for a file that has no name.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, Mode, OFlags, fadvise, fstatfs};

const TMPFS_MAGIC: u32 = 0x0102_1994;

pub fn open_buffered(file: &File) -> io::Result<File> {
    // An app may be handed a descriptor for a file that it may not open. Sharing the description
    // then costs the caller its read-ahead, and nothing else.
    let file = reopen(file, OFlags::empty()).or_else(|_| file.try_clone())?;
    Ok(without_read_ahead(file))
}

/// Also returns whether the system guarantees that reads will bypass the page cache.
pub fn open_direct(file: &File) -> io::Result<(File, bool)> {
    let unsupported = |message| Err(io::Error::new(io::ErrorKind::Unsupported, message));
    if fstatfs(file).is_ok_and(|system| system.f_type as u32 == TMPFS_MAGIC) {
        return unsupported("the file is on tmpfs, which is already in memory");
    }
    let supported = supports_direct(file);
    if supported == Some(false) {
        return unsupported("the file system does not support it for this file");
    }
    Ok((without_read_ahead(reopen(file, OFlags::DIRECT)?), supported == Some(true)))
}

pub fn read_at(file: &File, offset: u64, memory: &mut [u8]) -> io::Result<usize> {
    file.read_at(memory, offset)
}

pub fn evict(file: &File, pages: Range<u64>) {
    _ = fadvise(file, pages.start, NonZeroU64::new(pages.end - pages.start), Advice::DontNeed);
}

fn reopen(file: &File, flags: OFlags) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(rustix::fs::open(path, flags | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn without_read_ahead(file: File) -> File {
    _ = fadvise(&file, 0, None, Advice::Random);
    file
}

/// Whether the file system supports direct I/O on this file. Always `None` before Linux 6.1.
#[cfg(target_os = "linux")]
fn supports_direct(file: &File) -> Option<bool> {
    use rustix::fs::{AtFlags, StatxFlags, statx};

    let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let answered = status.stx_mask & StatxFlags::DIOALIGN.bits() != 0;
    answered.then_some(status.stx_dio_offset_align != 0)
}

/// Always unknown, because calling `statx` kills the process before Android 11.
#[cfg(target_os = "android")]
fn supports_direct(_file: &File) -> Option<bool> {
    None
}
