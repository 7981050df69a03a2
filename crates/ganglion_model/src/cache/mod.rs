//! The folder where converted models are kept.

mod aliases;
mod entries;
mod names;
mod refresh;

use std::{
    env,
    fs::{self, File, FileTimes},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

pub use entries::{CacheEntry, CacheEntryKind};
use names::{Key, PackName};

use crate::{
    Conversion, Error, Pack, Quant, Result, Source, checksum,
    convert::{self, journal::Bookmark, partial},
    pack::header::FIRST_VERSION,
    quant,
    source::{
        Kind,
        original::{Location, Original},
    },
};

/// How long a download that stopped is kept for its next try.
const PARTIAL_LIFE: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The folder where converted models are kept. It is made when the first one is.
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

    /// Where the planner keeps what it has measured.
    pub fn profiles_folder(&self) -> PathBuf {
        self.folder.join("profiles")
    }

    /// The pack of `source`, if it needs no conversion.
    ///
    /// A source that is a pack is its own. A cached pack that does not open is taken as absent.
    /// The network is used only to add a small file that an older release left out of a download.
    pub fn find(&self, source: &Source, quant: Option<Quant>) -> Result<Option<Pack>> {
        match &source.kind {
            Kind::Pack(path) => source.open_pack(path, quant).map(Some),
            Kind::Original(model) => {
                let found = self.open(&pack_name(model, quant));
                let Location::Hub(repository) = &model.location else { return Ok(found) };
                let aliased = || {
                    let key = Key::on_hub(&self.alias(&repository.asked)?);
                    self.open(&PackName { key, quant, ..pack_name(model, quant) })
                };
                Ok(found.or_else(aliased).map(|pack| self.refresh(pack, repository)))
            }
        }
    }

    /// The pack of `source`, which is converted unless [`find`](Self::find) has it.
    ///
    /// If another process is converting the same model, this waits for its pack. A download that
    /// stopped goes on from where it was.
    pub fn convert(&self, source: &Source, conversion: Conversion<'_>) -> Result<Pack> {
        let model = match &source.kind {
            Kind::Pack(path) => return source.open_pack(path, conversion.quant),
            Kind::Original(model) => model,
        };
        let quant = conversion.quant;
        if let Some(pack) = self.find(source, quant)? {
            return Ok(pack);
        }
        // This settles which file a name on the hub means, and another name may have fetched it.
        model.checkpoint()?;
        let name = pack_name(model, quant);
        if let Some(pack) = self.open(&name) {
            self.note_alias(&model.location);
            return Ok(pack);
        }
        self.make(model, &name, conversion).inspect_err(|_| self.forget_aliases(&name.key))
    }

    /// Opens a pack, and notes that it has been used.
    fn open(&self, name: &PackName) -> Option<Pack> {
        let path = self.folder.join(name.to_string());
        let pack = Pack::open(&path).ok()?;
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
        Ok(pack)
    }

    fn files(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
    }
}

fn pack_name(model: &Original, quant: Option<Quant>) -> PackName {
    // The oldest version that opens, so that a new one does not have every model converted again.
    let state = format!("{FIRST_VERSION} {}\n{}", quant::REVISION, model.stamp());
    let (key, state) = (Key::of(&model.location), checksum(state.as_bytes()));
    PackName { key, quant: model.quant(quant), state }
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
