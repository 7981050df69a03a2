//! A memory-mapped file: the `mmap` baseline that the engine's own reads are compared with.

#![expect(unsafe_code, reason = "a mapped file can change under its reader")]

use std::{fs::File, io, ops::Deref};

use memmap2::{Mmap, MmapOptions};

/// A window of a file, mapped for reading.
///
/// The kernel decides which pages stay resident, so only a kernel memory limit bounds them, not the
/// engine's budget. If the file is truncated or cannot be read, touching a page kills the process with
/// `SIGBUS`.
#[derive(Debug)]
pub struct Mapped {
    map: Mmap,
    scattered: bool,
}

impl Mapped {
    /// Maps the `len` bytes of `file` that start at `offset`.
    pub fn new(file: &File, offset: u64, len: u64) -> io::Result<Self> {
        let len = usize::try_from(len).map_err(io::Error::other)?;
        // SAFETY: Packs are replaced by renaming, and never written in place. That nothing else
        // writes to this one is the risk that its user takes, as the type's documentation says.
        let map = unsafe { MmapOptions::new().offset(offset).len(len).map(file) }?;
        Ok(Self { map, scattered: false })
    }

    /// Tells the kernel to read only the page that is touched (if `scattered`), or to use its normal
    /// read-ahead.
    pub fn expect_scattered(&mut self, scattered: bool) {
        if std::mem::replace(&mut self.scattered, scattered) != scattered {
            #[cfg(unix)]
            {
                use memmap2::Advice;
                _ = self.map.advise(if scattered { Advice::Random } else { Advice::Normal });
            }
        }
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

/// This process's paging counters. Both are zero on systems that do not report them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paging {
    /// The number of major page faults, which are those that waited for storage.
    pub faults: u64,
    /// The total bytes read from storage.
    pub bytes: u64,
}

impl Paging {
    /// The counts so far.
    pub fn of_process() -> Self {
        cfg_select! {
            unix => {
                // SAFETY: `rusage` is plain integers, and the call writes only to the one it is given.
                let usage = unsafe {
                    let mut usage = std::mem::zeroed::<libc::rusage>();
                    libc::getrusage(libc::RUSAGE_SELF, &mut usage);
                    usage
                };
                Self { faults: usage.ru_majflt as u64, bytes: 512 * usage.ru_inblock as u64 }
            }
            _ => Self::default(),
        }
    }

    /// The change since `earlier`.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self { faults: self.faults - earlier.faults, bytes: self.bytes - earlier.bytes }
    }
}
