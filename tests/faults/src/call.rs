//! The calls that can be struck, and what can be done to one.

use std::{fs, path::Path};

use libc::{c_long, seccomp_notif};

/// A kind of system call. Those that take a descriptor count only for files in the test's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// A read through the page cache.
    Read,
    /// A read that bypasses it.
    DirectRead,
    /// Opening a file for such reads.
    DirectOpen,
    /// Making an io_uring.
    Ring,
    /// A write.
    Write,
    /// Setting a file's length.
    Resize,
    /// Waiting for a file's writes to reach the disk.
    Sync,
    /// Renaming a file.
    Rename,
    /// Trying for a file's lock.
    Lock,
}

/// Every kind of read.
pub const READS: &[Call] = &[Call::Read, Call::DirectRead];

/// Every call that a new file cannot do without, once it has been created.
pub const WRITES: &[Call] = &[Call::Write, Call::Resize, Call::Sync, Call::Rename];

/// What becomes of a call that is struck.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It fails with this error number.
    Fail(i32),
    /// A read or a write of this process's moves half of its bytes, in whole blocks if it is direct.
    Halve,
    /// A read of this process's succeeds, with one bit in every 32 bytes flipped.
    Garble,
    /// The child process that made it is sent this signal.
    Signal(i32),
}

/// The system calls that are held. Opens and reads are told apart further by their flags.
pub(crate) const NUMBERS: &[(c_long, Call)] = &[
    (libc::SYS_read, Call::Read),
    (libc::SYS_pread64, Call::Read),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, Call::DirectOpen),
    (libc::SYS_openat, Call::DirectOpen),
    (libc::SYS_io_uring_setup, Call::Ring),
    (libc::SYS_write, Call::Write),
    (libc::SYS_pwrite64, Call::Write),
    (libc::SYS_ftruncate, Call::Resize),
    (libc::SYS_fsync, Call::Sync),
    (libc::SYS_fdatasync, Call::Sync),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, Call::Rename),
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    (libc::SYS_renameat, Call::Rename),
    (libc::SYS_renameat2, Call::Rename),
    (libc::SYS_flock, Call::Lock),
];

impl Call {
    /// What a `held` call is, unless it is none of the test's business.
    pub(crate) fn of(held: &seccomp_notif, folder: &Path) -> Option<Self> {
        let &(number, call) =
            NUMBERS.iter().find(|(number, _)| *number == held.data.nr as c_long)?;
        match call {
            Self::Ring | Self::Rename => return Some(call),
            Self::DirectOpen => {
                let flags = held.data.args[if number == libc::SYS_openat { 2 } else { 1 }];
                return (flags as i32 & libc::O_DIRECT != 0).then_some(call);
            }
            _ => {}
        }
        let file = fs::read_link(about_descriptor(held, "fd")).ok()?;
        let call = if call == Self::Read && is_direct(held) { Self::DirectRead } else { call };
        (file.starts_with(folder) && file != folder).then_some(call)
    }
}

/// Whether the descriptor of a `held` call bypasses the page cache.
pub(crate) fn is_direct(held: &seccomp_notif) -> bool {
    let about = fs::read_to_string(about_descriptor(held, "fdinfo")).unwrap_or_default();
    let flags = about.lines().find_map(|line| line.strip_prefix("flags:\t"));
    flags.is_some_and(|octal| i32::from_str_radix(octal, 8).unwrap() & libc::O_DIRECT != 0)
}

fn about_descriptor(held: &seccomp_notif, what: &str) -> String {
    format!("/proc/{}/{what}/{}", held.pid, held.data.args[0] as i32)
}
