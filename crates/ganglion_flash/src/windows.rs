//! Calls on files that only Windows has or needs.

#![expect(unsafe_code, reason = "the standard library does not have these calls")]

use std::fs::{self, File};
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::Path;
use std::time::Duration;
use std::{io, ptr};

use windows_sys::Win32::Storage::FileSystem::{
    FILE_BASIC_INFO, FILE_FLAG_NO_BUFFERING, FileBasicInfo, GetFileInformationByHandleEx,
};
use windows_sys::Win32::System::IO::DeviceIoControl;
use windows_sys::Win32::System::Ioctl::{FILE_SET_SPARSE_BUFFER, FSCTL_SET_SPARSE};

/// The Unix epoch in Windows's file times, which count 100 ns from 1601.
const UNIX_EPOCH_TICKS: i64 = 116_444_736_000_000_000;

/// Makes `file` sparse, or an ordinary file again. This fails on FAT and exFAT.
pub fn set_sparse(file: &File, is_sparse: bool) -> io::Result<()> {
    let (request, mut returned) = (FILE_SET_SPARSE_BUFFER { SetSparse: is_sparse }, 0);
    // SAFETY: The handle is open and synchronous, `request` has the size that is given, and there is
    // no output but `returned`.
    let status = unsafe {
        DeviceIoControl(
            file.as_raw_handle(),
            FSCTL_SET_SPARSE,
            (&raw const request).cast(),
            size_of_val(&request) as u32,
            ptr::null_mut(),
            0,
            &mut returned,
            ptr::null_mut(),
        )
    };
    if status == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Evicts the file at `path` from the system's file cache, so that unbuffered reads of it can run
/// concurrently.
///
/// It works by opening the file unbuffered, which purges the cache if no other handle has the file open.
pub fn purge_cache(path: &Path) {
    _ = File::options().read(true).custom_flags(FILE_FLAG_NO_BUFFERING).open(path);
}

/// Replaces `to` where an open file can be renamed but not replaced. The old file is moved aside, and
/// disappears when its last handle is closed.
pub(crate) fn replace_open_file(from: &Path, to: &Path) -> io::Result<()> {
    // A read-only file must stay, and so must one that another program has opened without sharing.
    File::options().append(true).open(to)?;
    let folder = to.parent().unwrap_or(to);
    let move_aside = |aside: &Path| fs::rename(to, aside);
    let mut aside = tempfile::Builder::new().suffix(".old").make_in(folder, move_aside)?;
    fs::rename(from, to).inspect_err(|_| {
        aside.disable_cleanup(true);
        _ = fs::rename(aside.path(), to);
    })
}

/// When the file's bytes or metadata last changed, since the Unix epoch. FAT gives zero.
pub(crate) fn change_time(file: &File) -> io::Result<Duration> {
    let mut info = FILE_BASIC_INFO::default();
    // SAFETY: The handle is open, and `info` is the structure of this class, with its size.
    let status = unsafe {
        let size = size_of_val(&info) as u32;
        GetFileInformationByHandleEx(
            file.as_raw_handle(),
            FileBasicInfo,
            (&raw mut info).cast(),
            size,
        )
    };
    if status == 0 {
        return Err(io::Error::last_os_error());
    }
    let ticks = info.ChangeTime.saturating_sub(UNIX_EPOCH_TICKS).max(0) as u64;
    Ok(Duration::from_nanos(ticks.saturating_mul(100)))
}
