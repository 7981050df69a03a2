//! Listing and removing cache entries. Files whose names do not follow the cache's scheme are ignored.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{
    Cache,
    names::{Key, PackName},
    origin::Origin,
};
use crate::{
    Error, HubSettings, Progress, Quant, Result, Source,
    convert::{journal::Bookmark, partial},
    source::Kind,
};

/// One file in the [`Cache`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheEntry {
    /// The kind of file.
    pub kind: CacheEntryKind,
    /// The model's name on the Hub or in Ollama, or the name of its source file or folder. For a profile, the
    /// profile's name.
    pub model: String,
    /// The file or folder that a pack was made from, if it was on disk and is known.
    pub source: Option<PathBuf>,
    /// How the model's floats were stored. `None` if every tensor kept its type.
    pub quant: Option<Quant>,
    /// The file's size. A partial pack has nearly its final size from the start.
    pub bytes: u64,
    /// For a pack, when it was last used. For any other file, when it was last written.
    pub last_used: SystemTime,
    /// The file's path.
    pub path: PathBuf,
}

/// The kind of a [`CacheEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheEntryKind {
    /// A converted model.
    Pack,
    /// An interrupted conversion, with its progress if it is a resumable download.
    Partial(Option<Progress>),
    /// A pack that a running process is writing.
    Converting,
    /// The planner's measurements of a device or a model.
    Profile,
}

impl Cache {
    /// Lists the cache's entries, sorted by kind and then by name.
    pub fn entries(&self) -> Result<Vec<CacheEntry>> {
        let mut entries = Vec::new();
        for folder in [self.folder.clone(), self.profiles_folder()] {
            match fs::read_dir(&folder) {
                Ok(files) => entries.extend(files.filter_map(|it| self.entry(it.ok()?.path()))),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => return Err(Error::io("list", folder.display())(cause)),
            }
        }
        entries.sort_by_key(|it| (it.kind == CacheEntryKind::Profile, it.path.clone()));
        Ok(entries)
    }

    /// The entries of a model, in every quantization. This never uses the network.
    ///
    /// `model` is what [`Source::open`] takes, or else an entry's [`model`](CacheEntry::model),
    /// path or file name.
    pub fn entries_of(&self, model: impl AsRef<Path>) -> Result<Vec<CacheEntry>> {
        self.entries_of_with(model, HubSettings::from_env())
    }

    /// Like [`entries_of`](Self::entries_of), but with explicit settings for finding other tools' models,
    /// instead of the environment's.
    pub fn entries_of_with(
        &self,
        model: impl AsRef<Path>,
        hub: HubSettings,
    ) -> Result<Vec<CacheEntry>> {
        let (model, mut entries) = (model.as_ref(), self.entries()?);
        let keys = Source::open_with(model, hub).map(|it| self.keys_of(&it)).unwrap_or_default();
        let is_made_of_it =
            |it: &CacheEntry| key_of(&it.path).is_some_and(|key| keys.contains(&key));
        if entries.iter().any(is_made_of_it) {
            entries.retain(is_made_of_it);
        } else {
            entries.retain(|it| {
                model == Path::new(&it.model)
                    || it.source.as_deref() == Some(model)
                    || it.path.file_name() == Some(model.as_os_str())
                    || same_file::is_same_file(&it.path, model).unwrap_or(false)
            });
        }
        Ok(entries)
    }

    /// Deletes an entry's file. Returns an error for a conversion that is in progress.
    pub fn remove(&self, entry: &CacheEntry) -> Result<()> {
        let path = &entry.path;
        let refuse = |problem, advice| Err(Error::unsupported(path.display(), problem, advice));
        let failed = Error::io("remove", path.display());
        match self.entry(path.clone()).map(|now| now.kind) {
            None if !path.exists() => {}
            None => return refuse("this is not one of the cache's files", "Delete it yourself"),
            Some(CacheEntryKind::Pack | CacheEntryKind::Profile) => {
                fs::remove_file(path).map_err(failed)?;
            }
            Some(_) if partial::remove_abandoned(path).map_err(failed)? => {}
            Some(_) => return refuse("it is being converted", "Wait for that process, or stop it"),
        }
        key_of(path).iter().for_each(|key| self.forget_aliases(key));
        self.forget_origins();
        Ok(())
    }

    fn keys_of(&self, source: &Source) -> Vec<Key> {
        let Kind::Original(model) = &source.kind else { return Vec::new() };
        let downloads = self.download_names(source, None).into_iter().map(|(name, _)| name.key);
        downloads.chain([Key::of(&model.location)]).collect()
    }

    /// No pack is opened, since reading it could count as a use.
    fn entry(&self, path: PathBuf) -> Option<CacheEntry> {
        let metadata = path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
        let (folder, name) = (path.parent()?, path.file_name()?.to_str()?);
        let (kind, model, quant) = if folder == self.profiles_folder() {
            (CacheEntryKind::Profile, profile_name(name)?.to_owned(), None)
        } else {
            let PackName { key, quant, .. } = pack_name(name).filter(|_| folder == self.folder)?;
            let is_whole = !name.ends_with(partial::SUFFIX);
            (if is_whole { CacheEntryKind::Pack } else { partial_kind(&path) }, key.model(), quant)
        };
        let accessed = metadata.accessed().ok().filter(|_| kind == CacheEntryKind::Pack);
        let last_used = accessed.max(metadata.modified().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
        let (name, source) = Origin::read(&path).map(|it| (it.name, it.path)).unzip();
        let model = name.flatten().unwrap_or(model);
        Some(CacheEntry { kind, model, source, quant, bytes: metadata.len(), last_used, path })
    }
}

/// The name of a pack, or the name that a partial one will have.
fn pack_name(name: &str) -> Option<PackName> {
    PackName::parse(name.strip_suffix(partial::SUFFIX).unwrap_or(name))
}

pub(super) fn key_of(path: &Path) -> Option<Key> {
    Some(pack_name(path.file_name()?.to_str()?)?.key)
}

/// The stem of `device-HASH.ron` or of `activation-LAYERS-CLUSTERS-HASH.ron`.
fn profile_name(name: &str) -> Option<&str> {
    let stem = name.strip_suffix(".ron")?;
    let key = stem.strip_prefix("device-").or_else(|| stem.strip_prefix("activation-"))?;
    let is_key = key.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
    (is_key && key.rsplit('-').next()?.len() == 8).then_some(stem)
}

fn partial_kind(path: &Path) -> CacheEntryKind {
    let Ok(file) = File::open(path) else { return CacheEntryKind::Partial(None) };
    match fs4::FileExt::try_lock_shared(&file) {
        Err(fs4::TryLockError::WouldBlock) => CacheEntryKind::Converting,
        _ => CacheEntryKind::Partial(Bookmark::read(&file).map(|bookmark| bookmark.progress)),
    }
}
