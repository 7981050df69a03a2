//! A file that is renamed into place only once it is complete.
//!
//! Until then it is `NAME.partial`, which is also its own lock. Whoever holds the lock may write,
//! rename or remove it. One that nobody holds was left by a process that died, and the next
//! conversion takes it over. A download is [kept](Partial::keep) for that on purpose.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread,
    time::Duration,
};

use fs4::{FileExt, TryLockError};
use same_file::Handle;

use crate::{Error, Result, disk};

pub(crate) const SUFFIX: &str = ".partial";

/// How many bytes may be written between flushes.
const FLUSH_BYTES: u64 = 4 << 20;

const LOCK_POLL: Duration = Duration::from_millis(50);

/// How a file will be written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteOrder {
    Sequential,
    Scattered,
}

pub(crate) struct Partial {
    file: File,
    path: PathBuf,
    target: PathBuf,
    name: String,
    unflushed: AtomicU64,
    /// Whether to leave the file when this is dropped.
    is_kept: AtomicBool,
    /// Dropped last, when they are empty again.
    _folders: NewFolders,
}

impl Partial {
    /// Starts `target`. While another process is writing it, waits and calls `keep_waiting`.
    pub fn create(target: &Path, keep_waiting: impl Fn() -> Result<()>) -> Result<Self> {
        let name = target.display().to_string();
        check_target(target)?;
        let mut path = target.as_os_str().to_owned();
        path.push(SUFFIX);
        let path = PathBuf::from(path);
        let folder = target.parent().unwrap_or(target);
        let is_new = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        let _folders =
            NewFolders(folder.ancestors().take_while(is_new).map(Path::to_owned).collect());

        let file = loop {
            fs::create_dir_all(folder).map_err(Error::io("create", folder.display()))?;
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(&path);
            match file.and_then(|file| claim(file, &path)).map_err(Error::io("create", &name))? {
                Some(file) => break file,
                None => keep_waiting()?,
            }
            thread::sleep(LOCK_POLL);
        };
        disk::cache::take_over(&file);
        let (target, unflushed) = (target.to_owned(), AtomicU64::new(0));
        Ok(Self { file, path, target, name, unflushed, is_kept: false.into(), _folders })
    }

    /// The name that it will have.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Says whether what has been written is worth leaving for another try.
    pub fn keep(&self, is_kept: bool) {
        self.is_kept.store(is_kept, Ordering::Relaxed);
    }

    /// Makes the file `len` zeros, if its disk has room for them.
    pub fn reserve(&self, len: u64, order: WriteOrder) -> Result<()> {
        let failed = Error::io("write", &self.name);
        self.file.set_len(0).map_err(&failed)?;
        self.check_room(len)?;
        if !(order == WriteOrder::Scattered && disk::skip_zero_fill(&self.file, true)) {
            // This keeps the file from ending up in fragments. Not every file system can.
            _ = FileExt::allocate(&self.file, len);
        }
        self.file.set_len(len).map_err(&failed)
    }

    /// Fails unless its disk has `len` bytes free.
    pub fn check_room(&self, len: u64) -> Result<()> {
        // A file system that cannot tell may report no size at all.
        let stats = fs4::statvfs(&self.path).ok().filter(|stats| stats.total_space() > 0);
        if let Some(free) = stats.map(|stats| stats.available_space()).filter(|&free| free < len) {
            return Err(Error::NoSpace { file: self.name.clone(), needed: len, free });
        }
        Ok(())
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        disk::write_at(&self.file, bytes, offset).map_err(Error::io("write", &self.name))?;
        self.unflushed.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Ok(())
    }

    /// Reads back what was written. The next flush drops it from the page cache.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        disk::read_exact_at(&self.file, buffer, offset).map_err(Error::io("read", &self.name))
    }

    /// Keeps what has been written from piling up in the page cache.
    pub fn flush_if_due(&self) -> Result<()> {
        if self.unflushed.load(Ordering::Relaxed) < FLUSH_BYTES {
            return Ok(());
        }
        self.flush()
    }

    pub fn flush(&self) -> Result<()> {
        self.unflushed.store(0, Ordering::Relaxed);
        disk::flush(&self.file).map_err(Error::io("write", &self.name))
    }

    /// Flushes, and waits until what was written would outlast a power cut.
    pub fn sync(&self) -> Result<()> {
        self.flush()?;
        // Elsewhere a flush has done so.
        if cfg!(target_vendor = "apple") {
            self.file.sync_data().map_err(Error::io("write", &self.name))?;
        }
        Ok(())
    }

    /// Waits until the file, and its length, would outlast a power cut.
    pub fn seal(&self) -> Result<()> {
        self.flush()?;
        disk::skip_zero_fill(&self.file, false);
        self.file.sync_all().map_err(Error::io("write", &self.name))
    }

    pub fn commit(self) -> Result<()> {
        self.seal()?;
        self.rename()
    }

    /// Gives a file that has been [sealed](Self::seal) its name.
    pub fn rename(self) -> Result<()> {
        ganglion_flash::replace(&self.path, &self.target)
            .map_err(Error::io("write", &self.name))?;
        // Its old name may be another process's by now.
        self.keep(true);
        Ok(())
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !*self.is_kept.get_mut() {
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Fails unless `target` is a file, or a name for one.
pub(crate) fn check_target(target: &Path) -> Result<()> {
    if target.file_name().is_none() || target.metadata().is_ok_and(|found| !found.is_file()) {
        let advice = "Give the pack another path";
        return Err(Error::unsupported(target.display(), "this is not a file", advice));
    }
    Ok(())
}

/// Removes the partial file at `path`, unless a living process is writing it. Says whether it did.
pub(crate) fn remove_abandoned(path: &Path) -> io::Result<bool> {
    let file = File::options().read(true).write(true).open(path)?;
    let is_abandoned = FileExt::try_lock(&file).is_ok() && is_at(&file, path)?;
    if is_abandoned {
        fs::remove_file(path)?;
    }
    Ok(is_abandoned)
}

/// Takes the lock of `file`, which was opened from `path`.
fn claim(file: File, path: &Path) -> io::Result<Option<File>> {
    match FileExt::try_lock(&file) {
        Err(TryLockError::WouldBlock) => Ok(None),
        // A file system without locks is no reason to refuse a conversion.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(is_at(&file, path)?.then_some(file)),
    }
}

/// The lock's last holder may have renamed or removed the file since it was opened.
fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let held = Handle::from_file(file.try_clone()?)?;
    Ok(Handle::from_path(path).is_ok_and(|named| named == held))
}

/// Folders that were made for the file, innermost first. Those that stay empty are removed.
struct NewFolders(Vec<PathBuf>);

impl Drop for NewFolders {
    fn drop(&mut self) {
        _ = self.0.iter().try_for_each(fs::remove_dir);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_the_disk_has_no_room_for_is_refused_and_removed() {
        let folder = tempfile::tempdir().unwrap();
        let file = Partial::create(&folder.path().join("new/model.pack"), || Ok(())).unwrap();
        assert!(matches!(file.reserve(1 << 60, WriteOrder::Scattered), Err(Error::NoSpace { .. })));
        drop(file);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[cfg(windows)]
    #[test]
    fn a_write_at_the_end_of_a_new_file_does_not_fill_it_with_zeros() {
        let (folder, len) = (tempfile::tempdir().unwrap(), 64 << 20);
        let file = Partial::create(&folder.path().join("model.pack"), || Ok(())).unwrap();
        file.reserve(len, WriteOrder::Scattered).unwrap();
        file.write_at(b"a tokenizer", len).and_then(|()| file.flush()).unwrap();
        assert!(file.file().allocated_size().unwrap() < len / 8);
    }
}
