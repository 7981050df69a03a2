//! Records which local file or folder a pack was made from.
//!
//! A pack's name has only a hash of its source's path, so the path is kept beside it, as JSON in
//! `NAME.pack.origin`. It is not stored in the pack, because `pack -o` copies packs for distribution.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{self, Path, PathBuf},
    time::UNIX_EPOCH,
};

use ganglion_flash::FileStamp;
use serde::{Deserialize, Serialize};

use super::volume::Volume;
use crate::source::original::{Location, Original};

pub(super) const SUFFIX: &str = ".origin";
/// A record of another version is ignored, and written again when its source is next looked for.
const VERSION: u32 = 1;

/// The current state of the source of a pack in the [`Cache`](super::Cache).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SourceState {
    /// The pack was downloaded from the Hub, so it is the only local copy.
    Hub,
    /// The source is unchanged since the conversion.
    Present,
    /// The source's files have changed, so the pack will not be used again.
    Changed,
    /// The source's disk is mounted, but the source is no longer on it.
    Gone,
    /// The source's disk is not mounted where it was, or its files cannot be opened.
    Unreachable,
    /// The pack has no record of its source. One is written the next time the pack is looked up.
    Unknown,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    version: u32,
    /// The hub id or Ollama's name by which the source was found.
    pub name: Option<String>,
    /// Its file or folder.
    pub path: PathBuf,
    files: Vec<SourceFile>,
    /// The volume of each folder that has one of its files, or a link to one.
    volumes: BTreeMap<PathBuf, Volume>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct SourceFile {
    path: PathBuf,
    /// `None` if the pack was made from an earlier state of the file.
    stamp: Option<String>,
    bytes: u64,
    /// In whole seconds, since a move to another file system may drop the rest.
    modified_s: u64,
}

impl Origin {
    /// `model` as it is now. `None` if it has no files on disk.
    pub fn of(model: &Original, name: Option<&str>) -> Option<Self> {
        let path = match &model.location {
            Location::Gguf(parts) => in_real_folder(parts.first())?,
            Location::Folder(folder, _) => fs::canonicalize(&folder.path).ok()?,
            Location::Hub(_) => return None,
        };
        let (mut files, mut volumes) = (Vec::new(), BTreeMap::new());
        for file in model.local_files().iter().filter(|file| file.is_file()) {
            let (path, metadata) = (in_real_folder(file)?, file.metadata().ok()?);
            for folder in [path.parent()?, fs::canonicalize(file).ok()?.parent()?] {
                if !volumes.contains_key(folder) {
                    volumes.insert(folder.to_owned(), Volume::of(folder)?);
                }
            }
            let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH);
            let (bytes, modified_s) = (metadata.len(), modified.unwrap_or_default().as_secs());
            files.push(SourceFile { stamp: Some(stamp(&path).ok()?), path, bytes, modified_s });
        }
        let name = name.map(str::to_owned);
        (!files.is_empty()).then_some(Self { version: VERSION, name, path, files, volumes })
    }

    /// The same source, for a pack that was made before its files last changed.
    pub fn outdated(mut self) -> Self {
        self.files.iter_mut().for_each(|file| file.stamp = None);
        self
    }

    pub fn read(pack: &Path) -> Option<Self> {
        let origin: Self = serde_json::from_slice(&fs::read(path_for(pack)).ok()?).ok()?;
        (origin.version == VERSION).then_some(origin)
    }

    /// If this fails, the pack's source is unknown until its next use.
    pub fn write(&self, pack: &Path) {
        if let Ok(json) = serde_json::to_vec(self) {
            _ = fs::write(path_for(pack), json);
        }
    }

    pub fn remove(pack: &Path) {
        _ = fs::remove_file(path_for(pack));
    }

    pub fn state(&self) -> SourceState {
        let (mut changed, mut missing) = (0, 0);
        for file in &self.files {
            match stamp(&file.path) {
                Ok(now) => changed += usize::from(Some(now) != file.stamp),
                Err(cause) if is_absence(&cause) => missing += 1,
                Err(_) => return SourceState::Unreachable,
            }
        }
        let is_mounted = |(folder, then): (&PathBuf, _)| Volume::of(folder).as_ref() == Some(then);
        if changed + missing == 0 {
            SourceState::Present
        } else if !self.volumes.iter().all(is_mounted) {
            SourceState::Unreachable
        } else if missing == self.files.len() {
            SourceState::Gone
        } else {
            SourceState::Changed
        }
    }

    /// Whether the files of both have the sizes and the modification times that a move keeps.
    pub fn resembles(&self, other: &Self) -> bool {
        let kept = |file: &SourceFile| (file.bytes, file.modified_s);
        self.files.iter().map(kept).eq(other.files.iter().map(kept))
    }

    /// Whether the timestamps are precise enough to distinguish models of the same shape. With whole seconds,
    /// as on FAT or in a read-only image, two such models can have equal times.
    pub fn has_fine_times(&self) -> bool {
        self.files.iter().filter_map(|file| file.path.metadata().ok()).any(|metadata| {
            let modified =
                metadata.modified().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
            let changed_ns = cfg_select! {
                unix => { std::os::unix::fs::MetadataExt::ctime_nsec(&metadata) }
                _ => { 0 }
            };
            changed_ns != 0 || modified.is_some_and(|time| time.subsec_nanos() != 0)
        })
    }
}

fn path_for(pack: &Path) -> PathBuf {
    pack.with_added_extension(&SUFFIX[1..])
}

/// An absolute path for `file` in which only its own name may be a link.
fn in_real_folder(file: &Path) -> Option<PathBuf> {
    Some(fs::canonicalize(path::absolute(file).ok()?.parent()?).ok()?.join(file.file_name()?))
}

fn stamp(path: &Path) -> io::Result<String> {
    // Opening a pipe would wait for its writer.
    if !path.metadata()?.is_file() {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(FileStamp::of(&File::open(path)?)?.to_string())
}

fn is_absence(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_this_version_names_a_source_whose_disk_is_not_mounted() {
        let formats = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../assets/formats");
        let origin = Origin::read(&formats.join(format!("version-{VERSION}.pack"))).unwrap();
        assert_eq!(origin.path, Path::new("/media/stick/tiny.gguf"));
        assert_eq!(origin.state(), SourceState::Unreachable);
    }
}
