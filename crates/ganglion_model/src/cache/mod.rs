//! The folder where converted models are kept.

mod aliases;
mod entries;
mod names;
mod origin;
mod refresh;
mod sources;
mod volume;

use std::{
    env,
    fs::{self, File, FileTimes},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

pub use entries::{CacheEntry, CacheEntryKind};
use names::{Key, PackName};
pub use origin::SourceState;

use crate::{
    Conversion, Error, FoundModel, Pack, Quant, Result, Source, checksum,
    convert::{self, journal::Bookmark, partial},
    hub::{HubName, Repository},
    pack::header::FIRST_VERSION,
    quant,
    source::{
        Kind,
        original::{Location, Original},
    },
};

/// How long an interrupted download is kept so that it can be resumed.
const PARTIAL_LIFE: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The folder where converted models are kept. The first conversion creates it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// The cache in `folder`.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// The cache that `GANGLION_CACHE` names, or else `ganglion` in the user's cache folder.
    pub fn from_env() -> Result<Self> {
        let user_cache = if cfg!(windows) {
            env_path("LOCALAPPDATA")
        } else if cfg!(target_vendor = "apple") {
            env::home_dir().map(|home| home.join("Library/Caches"))
        } else {
            xdg_cache()
        };
        let folder = env_path("GANGLION_CACHE").or(user_cache.map(|cache| cache.join("ganglion")));
        let advice = "Set GANGLION_CACHE to a folder for converted models";
        folder.map(Self::new).ok_or_else(|| Error::missing("the user's cache folder", advice))
    }

    /// Where the packs are kept.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The folder where the planner keeps its measurements.
    pub fn profiles_folder(&self) -> PathBuf {
        self.folder.join("profiles")
    }

    /// The pack for `source`, or `None` if it has to be converted first.
    ///
    /// A source that is already a pack is returned directly. A cached pack that fails to open counts as
    /// absent. The network is used only to add a small file that an older release left out of a download.
    ///
    /// A cached download takes precedence over another tool's file with the same id. If the source has moved,
    /// this call reassigns its old packs to it, or removes them if they cannot be reused.
    pub fn find(&self, source: &Source, quant: Option<Quant>) -> Result<Option<Pack>> {
        let model = match &source.kind {
            Kind::Pack(path) => return source.open_pack(path, quant).map(Some),
            Kind::Original(model) => model,
        };
        let download = self
            .download_names(source, quant)
            .into_iter()
            .find_map(|(name, hub)| Some(self.refresh(self.open(&name)?, &hub)));
        if download.is_some() || matches!(model.location, Location::Hub(_)) {
            return Ok(download);
        }
        let name = pack_name(model, quant);
        if !self.path_of(&name).exists() {
            self.follow_move(model, &name);
        }
        self.note_origin(model, found_name(source), &name);
        Ok(self.open(&name))
    }

    /// Notices to show the user about a model downloaded by another tool: which file is used, and which of
    /// that tool's settings are ignored. Empty if a cached download takes precedence.
    pub fn notices(&self, source: &Source, quant: Option<Quant>) -> Vec<String> {
        let downloads = self.download_names(source, quant);
        let is_downloaded = downloads.iter().any(|(name, _)| self.path_of(name).exists());
        source.found().filter(|_| !is_downloaded).map(FoundModel::notices).unwrap_or_default()
    }

    /// The names that a download of `source` may have, each with the repository to refresh it from.
    fn download_names(&self, source: &Source, quant: Option<Quant>) -> Vec<(PackName, Repository)> {
        let Some(repository) = source.repository() else { return Vec::new() };
        let named = |id: &HubName, quant, asked: &HubName| {
            let name = PackName { key: Key::on_hub(id), quant, state: state_of("") };
            (name, repository.sibling(asked.clone()))
        };
        let asked = &repository.asked;
        let own = named(repository.name(), repository.quant(quant), asked);
        let aliased = self.alias(asked).map(|id| named(&id, quant, asked));
        let on_disk = found_name(source).and_then(HubName::parse).map(|id| named(&id, quant, &id));
        [own].into_iter().chain(aliased).chain(on_disk).collect()
    }

    /// The pack of `source`, which is converted unless [`find`](Self::find) has it.
    ///
    /// If another process is converting the same model, this waits for it to finish. An interrupted download
    /// is resumed.
    pub fn convert(&self, source: &Source, conversion: Conversion<'_>) -> Result<Pack> {
        let model = match &source.kind {
            Kind::Pack(path) => return source.open_pack(path, conversion.quant),
            Kind::Original(model) => model,
        };
        let quant = conversion.quant;
        if let Some(pack) = self.find(source, quant)? {
            return Ok(pack);
        }
        // This resolves a Hub name to a file, which may already be cached under another name.
        model.checkpoint()?;
        let name = pack_name(model, quant);
        if let Some(pack) = self.open(&name) {
            self.note_alias(&model.location);
            return Ok(pack);
        }
        let pack = self.make(model, &name, conversion);
        let pack = pack.inspect_err(|_| self.forget_aliases(&name.key))?;
        self.note_origin(model, found_name(source), &name);
        Ok(pack)
    }

    fn path_of(&self, name: &PackName) -> PathBuf {
        self.folder.join(name.to_string())
    }

    /// Opens a pack, and notes that it has been used.
    fn open(&self, name: &PackName) -> Option<Pack> {
        let path = self.path_of(name);
        let pack = Pack::open(&path).ok()?.with_panel_checksums();
        // Reads alone need not change this time. Windows sets it only for a writer.
        let file = File::options().read(true).write(cfg!(windows)).open(path);
        _ = file.and_then(|file| file.set_times(FileTimes::new().set_accessed(SystemTime::now())));
        Some(pack)
    }

    fn make(&self, model: &Original, name: &PackName, conversion: Conversion) -> Result<Pack> {
        let own = name.to_string();
        for (file, path) in self.files() {
            let target = file.strip_suffix(partial::SUFFIX).filter(|&target| target != own);
            if let Some(other) = target.and_then(PackName::parse).filter(|_| !may_resume(&path)) {
                _ = partial::remove_abandoned(&path);
                self.forget_aliases(&other.key);
            }
        }
        let pack = convert::convert(model, &self.folder.join(own), conversion, || {
            // The partial pack exists by now, and should go by the same names if it is left.
            self.note_alias(&model.location);
            self.open(name)
        })?;
        let is_outdated = |other: PackName| {
            other.key == name.key && other.quant == name.quant && other.state != name.state
        };
        for (file, path) in self.files() {
            if PackName::parse(&file).is_some_and(is_outdated) {
                _ = fs::remove_file(path);
            }
        }
        self.forget_origins();
        Ok(pack)
    }

    fn files(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
    }
}

fn pack_name(model: &Original, quant: Option<Quant>) -> PackName {
    let (key, state) = (Key::of(&model.location), state_of(&model.stamp()));
    PackName { key, quant: model.quant(quant), state }
}

/// The `STATE` in a pack's name. A model on the hub has an empty stamp.
fn state_of(stamp: &str) -> u32 {
    // The oldest version that opens, so that a new one does not have every model converted again.
    checksum(format!("{FIRST_VERSION} {}\n{stamp}", quant::REVISION).as_bytes())
}

fn found_name(source: &Source) -> Option<&str> {
    Some(&source.found()?.model)
}

/// Whether the partial pack at `path` is a download that is still worth keeping.
fn may_resume(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| {
        let age =
            file.metadata().and_then(|it| it.modified()).ok().and_then(|at| at.elapsed().ok());
        age.unwrap_or_default() < PARTIAL_LIFE && Bookmark::read(&file).is_some()
    })
}

/// The value of an environment variable, unless it is unset or empty.
pub(crate) fn env_path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub(crate) fn xdg_cache() -> Option<PathBuf> {
    env_path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
}
