//! A file of known bytes, and every way to read it.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use ganglion_flash::{Arena, Backend, Flash, FlashModel, Options, Read, Slot};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub struct Fixture {
    pub file: File,
    pub bytes: Vec<u8>,
    pub arena: Arena,
    _path: tempfile::TempPath,
}

impl Fixture {
    /// A file beside the build, since the system's temporary folder may be no disk at all.
    pub fn new(len: usize) -> Self {
        Self::in_folder(env!("CARGO_TARGET_TMPDIR"), len).unwrap()
    }

    pub fn in_folder(folder: &str, len: usize) -> io::Result<Self> {
        // No two words are alike, so bytes from the wrong place never pass.
        let mut bytes = Vec::with_capacity(len + 8);
        for word in 1..=len.div_ceil(8) as u64 {
            bytes.extend_from_slice(&word.wrapping_mul(0x2545_f491_4f6c_dd1d).to_le_bytes());
        }
        bytes.truncate(len);
        // On Windows an unnamed file is not shared, and so could not be reopened for direct I/O.
        let (mut file, _path) = tempfile::NamedTempFile::new_in(folder)?.into_parts();
        file.write_all(&bytes)?;
        file.sync_all()?;
        Ok(Self { file, bytes, arena: Arena::default(), _path })
    }

    pub fn try_open(&self, options: Options) -> io::Result<Flash> {
        Flash::open(&self.file, 0, self.bytes.len() as u64, options)
    }

    pub fn open(&self, options: Options) -> Flash {
        self.try_open(options).unwrap()
    }

    /// Each back end, direct and buffered. It says which of those this system lacks.
    pub fn every_way(&self) -> Vec<Options> {
        let mut backends = vec![Backend::Threads];
        if self.has_io_uring() {
            backends.push(Backend::IoUring);
        } else if cfg!(target_os = "linux") {
            skip("io_uring");
        }
        if !self.has_direct_io() {
            skip("direct I/O");
        }
        let options = |backend, direct| Options { backend, direct, ..Default::default() };
        backends.into_iter().flat_map(|it| [options(it, true), options(it, false)]).collect()
    }

    pub fn has_io_uring(&self) -> bool {
        self.try_open(Options { backend: Backend::IoUring, ..Default::default() }).is_ok()
    }

    pub fn has_direct_io(&self) -> bool {
        self.open(Options::default()).is_direct()
    }

    /// A read with a fresh slot, whose id is its offset.
    pub fn read(&self, flash: &Flash, offset: usize, len: usize) -> Read {
        let slot = self.arena.slot(flash.slot_bytes_at(offset as u64, len)).unwrap();
        Read { id: offset as u64, offset: offset as u64, len, slot }
    }

    pub fn fetch(&self, flash: &mut Flash, offset: usize, len: usize) -> Slot {
        flash.submit(self.read(flash, offset, len)).unwrap();
        let landed = flash.wait().unwrap();
        landed.result.unwrap();
        landed.slot
    }
}

/// `options`, for a simulated device that no disk keeps up with.
pub fn simulated(options: Options) -> Options {
    Options { simulate: Some(FlashModel::new(Duration::ZERO, [(1, u64::MAX)]).unwrap()), ..options }
}

/// Says that a check could not be made here. CI must make them all.
pub fn skip(missing: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI may not skip tests that need {missing}");
    // Written past the test harness, which hides what a passing test prints.
    _ = writeln!(io::stderr(), "skipped, for want of {missing}");
}
