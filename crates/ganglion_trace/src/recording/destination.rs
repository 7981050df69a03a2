//! The place of a recording that is not yet whole.

use std::fs::{self, File};
use std::io;
use std::path::{self, Path, PathBuf};

use tempfile::NamedTempFile;

/// Where a finished file will be renamed to.
pub(super) struct Destination(PathBuf);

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
            Err(_) => path::absolute(path).map(Self),
        }
    }

    /// A file without a name, which no crash can leave behind. It is on the destination's disk,
    /// since the system's temporary folder is often memory.
    pub fn spill(&self) -> io::Result<File> {
        fs::metadata(self.folder())?;
        tempfile::tempfile_in(self.folder())
    }

    /// A file to fill and [`commit`](Self::commit). It is removed if it is dropped.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        // A file that is made in the usual way gets the user's usual permissions.
        tempfile::Builder::new()
            .prefix(".recording-")
            .make_in(self.folder(), |path| File::create_new(path))
    }

    pub fn commit(&self, draft: NamedTempFile) -> io::Result<()> {
        draft.as_file().sync_all()?;
        draft.persist(&self.0).map(drop).map_err(|failure| failure.error)
    }

    fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }
}
