//! Windows: `FILE_FLAG_NO_BUFFERING`, and a handle for each reader, since reads through one handle are
//! serialized.

#![expect(unsafe_code, reason = "the standard library cannot reopen a handle")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::fs::FileExt;
use std::os::windows::io::{AsRawHandle, FromRawHandle};

use same_file::Handle;
use windows_sys::Win32::Foundation::{GENERIC_READ, INVALID_HANDLE_VALUE};
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_NO_BUFFERING, FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE, ReOpenFile,
};

/// A file that was opened without sharing cannot be reopened, so its readers share one handle.
pub fn open_buffered(file: &File) -> io::Result<File> {
    duplicate(file, false).or_else(|_| file.try_clone())
}

/// Also returns whether the system guarantees that reads will bypass the page cache.
pub fn open_direct(file: &File) -> io::Result<(File, bool)> {
    Ok((duplicate(file, true)?, true))
}

fn duplicate(file: &File, direct: bool) -> io::Result<File> {
    let sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    let flags = if direct { FILE_FLAG_NO_BUFFERING } else { 0 };
    // SAFETY: The handle is open for as long as `file` is borrowed.
    let handle = unsafe { ReOpenFile(file.as_raw_handle(), GENERIC_READ, sharing, flags) };
    if handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: The handle is open, and nothing else owns it.
    let reopened = unsafe { File::from_raw_handle(handle) };
    // Wine reopens by name, which finds another file if this one has been replaced.
    let identity = |file: &File| Handle::from_file(file.try_clone()?);
    if identity(&reopened)? != identity(file)? {
        return Err(io::Error::other("the file has been replaced since it was opened"));
    }
    Ok(reopened)
}

pub fn read_at(file: &File, offset: u64, memory: &mut [u8]) -> io::Result<usize> {
    file.seek_read(memory, offset)
}

/// There is no call for this, and the system's file cache is not charged to a process.
pub fn evict(_file: &File, _pages: Range<u64>) {}
