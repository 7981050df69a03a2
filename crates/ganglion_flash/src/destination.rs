//! Atomic file replacement: if the write fails or the process is killed, the old file remains.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{self, Path, PathBuf},
    time::Duration,
};

use tempfile::{Builder, NamedTempFile, TempPath};

use crate::Uncached;

const SUFFIX: &str = ".partial";
/// How much of the target's name goes into a partial file's name, which must stay within 255 bytes.
const NAME_BYTES: usize = 200;
/// A partial file that has not been written to for this long was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(60);

/// The path that a finished file will be renamed to. A symbolic link is followed, not replaced.
#[derive(Debug)]
pub struct Destination(PathBuf);

/// A temporary file that is being written for a [`Destination`]. Dropping this deletes the file.
#[derive(Debug)]
pub struct Partial {
    path: TempPath,
    destination: Destination,
}

impl Destination {
    /// Checks `path` before any work is done. Returns an error if its folder is missing, or if it
    /// exists and is not a writable regular file.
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
                refuse("the path names a folder, not a file")
            }
            Err(_) => {
                let destination = Self(path::absolute(path)?);
                fs::metadata(destination.folder()).map(|_| destination)
            }
        }
    }

    /// Creates an unnamed scratch file, which a crash cannot leave behind. It is on the destination's
    /// disk, since the system's temporary folder is often in RAM.
    pub fn spill(&self) -> io::Result<File> {
        tempfile::tempfile_in(self.folder())
    }

    /// Creates the partial file, with the user's default permissions.
    pub fn begin(self) -> io::Result<(File, Partial)> {
        self.begin_with(|builder, folder| builder.make_in(folder, |path| File::create_new(path)))
    }

    /// Creates the partial file so that, on Unix, only its owner can read it.
    pub fn begin_private(self) -> io::Result<(File, Partial)> {
        self.begin_with(|builder, folder| {
            cfg_select! {
                unix => builder.tempfile_in(folder),
                // On Windows, `tempfile_in` would mark the file as temporary for good.
                _ => builder.make_in(folder, |path| File::create_new(path)),
            }
        })
    }

    /// Atomically replaces the destination's contents with `bytes`.
    pub fn write(self, bytes: &[u8]) -> io::Result<()> {
        let (file, partial) = self.begin()?;
        let mut file = Uncached::new(file);
        file.write_all(bytes)?;
        partial.commit(file)
    }

    fn begin_with(
        self,
        create: fn(&Builder, &Path) -> io::Result<NamedTempFile>,
    ) -> io::Result<(File, Partial)> {
        let name = self.0.file_name().unwrap_or_default().to_string_lossy();
        let prefix = format!(".{}.", &name[..name.floor_char_boundary(NAME_BYTES)]);
        remove_abandoned(self.folder(), &prefix);
        let (file, path) =
            create(Builder::new().prefix(&prefix).suffix(SUFFIX), self.folder())?.into_parts();
        Ok((file, Partial { path, destination: self }))
    }

    fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }
}

impl Partial {
    /// Syncs and closes `file`, which was created together with this `Partial`, and renames it into place.
    pub fn commit(mut self, file: Uncached) -> io::Result<()> {
        file.sync()?;
        drop(file);
        replace(&self.path, &self.destination.0)?;
        self.path.disable_cleanup(true);
        // Syncing the folder makes the rename survive a power cut. Not every system allows it.
        _ = File::open(self.destination.folder()).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Renames `from` to `to`, even if a file at `to` is open. Whoever has it open keeps its old contents.
///
/// That is atomic, except on a Windows volume without POSIX semantics, such as an exFAT one.
pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        #[cfg(windows)]
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && to.is_file() => {
            crate::windows::replace_open_file(from, to).map_err(|_| error)
        }
        outcome => outcome,
    }
}

fn remove_abandoned(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let rest = name.to_str().and_then(|name| name.strip_prefix(prefix));
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if rest.is_some_and(|rest| rest.ends_with(SUFFIX)) && age() > Some(ABANDONED) {
            _ = fs::remove_file(entry.path());
        }
    }
}
