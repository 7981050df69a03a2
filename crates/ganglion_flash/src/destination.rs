//! Replacing a file in one step, so that a failure or a kill leaves the old one.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{self, Path, PathBuf},
    time::Duration,
};

use tempfile::{Builder, NamedTempFile, TempPath};

use crate::Uncached;

const SUFFIX: &str = ".partial";
/// Of the target's name, so that a partial file's is within the usual limit of 255.
const NAME_BYTES: usize = 200;
/// A partial file that has not been written to for this long was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(60);

/// Where a finished file will be renamed to. A link is followed, not replaced.
#[derive(Debug)]
pub struct Destination(PathBuf);

/// A file on its way to a [`Destination`]. Dropping this removes it.
#[derive(Debug)]
pub struct Partial {
    path: TempPath,
    destination: Destination,
}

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
            Err(_) => {
                let destination = Self(path::absolute(path)?);
                fs::metadata(destination.folder()).map(|_| destination)
            }
        }
    }

    /// A file without a name, which no crash can leave behind. It is on the destination's disk,
    /// since the system's temporary folder is often memory.
    pub fn spill(&self) -> io::Result<File> {
        tempfile::tempfile_in(self.folder())
    }

    /// Starts a file with the user's usual permissions.
    pub fn begin(self) -> io::Result<(File, Partial)> {
        self.begin_with(|builder, folder| builder.make_in(folder, |path| File::create_new(path)))
    }

    /// Starts a file that on Unix only its owner can read.
    pub fn begin_private(self) -> io::Result<(File, Partial)> {
        self.begin_with(|builder, folder| builder.tempfile_in(folder))
    }

    /// Begins a file, fills it with `bytes` and commits it.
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
    /// Syncs and closes the `file` that this came with, and renames it into place.
    pub fn commit(self, file: Uncached) -> io::Result<()> {
        file.sync()?;
        drop(file);
        self.path.persist(&self.destination.0)?;
        // The rename is safe from a power cut once its folder is synced, where a system allows that.
        _ = File::open(self.destination.folder()).and_then(|folder| folder.sync_all());
        Ok(())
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
