//! Telling a file that was deleted from one whose disk is not mounted: both are simply not found.

use std::{
    io,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use serde::{Deserialize, Serialize};

/// A mounted file system. It has no device number, since those change from one boot to the next.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Volume {
    mount_point: PathBuf,
    /// Tells it from another disk that is mounted in the same place.
    mark: Mark,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mark {
    /// When its root folder was made.
    CreatedS(u64),
    /// Its size, where that time is not known. On some file systems this varies with their use.
    Bytes(u64),
}

impl Volume {
    /// The volume that has `folder`, or that it would be made on. The path is canonical.
    pub fn of(folder: &Path) -> Option<Self> {
        let is_absent =
            |it: &&Path| it.metadata().is_err_and(|e| e.kind() == io::ErrorKind::NotFound);
        let nearest = folder.ancestors().find(|folder| !is_absent(folder))?;
        let mount_point = mount_point(nearest)?;
        // On Windows a volume can be mounted in a folder of the one whose root this is.
        let created = mount_point.metadata().ok()?.created().ok().filter(|_| cfg!(unix));
        let mark = match created.and_then(|time| time.duration_since(UNIX_EPOCH).ok()) {
            Some(time) if time.as_secs() > 0 => Mark::CreatedS(time.as_secs()),
            _ => Mark::Bytes(fs4::total_space(nearest).ok()?),
        };
        Some(Self { mount_point: mount_point.to_owned(), mark })
    }
}

#[cfg(unix)]
fn mount_point(folder: &Path) -> Option<&Path> {
    use std::os::unix::fs::MetadataExt;
    let device = |folder: &Path| folder.metadata().ok().map(|metadata| metadata.dev());
    let own = device(folder)?;
    folder.ancestors().take_while(|above| device(above) == Some(own)).last()
}

#[cfg(not(unix))]
fn mount_point(folder: &Path) -> Option<&Path> {
    folder.ancestors().last()
}
