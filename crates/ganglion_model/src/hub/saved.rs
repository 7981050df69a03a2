//! What `huggingface_hub` has of a repository on disk. It is read and never changed.

use std::{
    cmp::Reverse,
    fs,
    path::{Path, PathBuf},
};

use super::{HubName, HubSettings, MAIN, tags};
use crate::source::{
    blob::{Folder, LocalFolder},
    safetensors::{CONFIG, SENTENCEPIECE, Shards, TEKKEN, TOKENIZER},
};

/// Begins the name of a repository's folder.
pub(super) const PREFIX: &str = "models--";

/// How many folders deep a snapshot is searched.
const MAX_DEPTH: usize = 4;

/// A repository's folder in the cache, which need not exist.
#[derive(Clone)]
pub(super) struct Saved(PathBuf);

/// Those files of a commit that have been downloaded.
pub(super) struct Snapshot {
    #[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "it is for asking the hub"))]
    pub commit: String,
    pub folder: LocalFolder,
}

/// A commit that has a snapshot.
pub(super) struct Commit {
    pub hash: String,
    /// The branches and Git tags that were at it when `huggingface_hub` last looked.
    pub refs: Vec<String>,
}

impl Commit {
    /// Whether its files serve for `revision`. With none named, those of an earlier commit of `main`
    /// do, which is one that no ref is at. Another branch's do not.
    pub fn is_at(&self, revision: Option<&str>) -> bool {
        let has_ref = |name: &str| self.refs.iter().any(|own| own == name);
        match revision {
            Some(revision) => self.hash == revision || has_ref(revision),
            None => self.refs.is_empty() || has_ref(MAIN),
        }
    }
}

impl Saved {
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub fn of(name: &HubName, settings: &HubSettings) -> Option<Self> {
        let repository = format!("{PREFIX}{}", name.id().replace('/', "--"));
        Some(Self(settings.cache.as_ref()?.join(repository)))
    }

    /// The snapshot of the commit that the revision of `name` was at when `huggingface_hub` last
    /// looked.
    pub fn current(&self, name: &HubName) -> Option<Snapshot> {
        let revision = name.revision().unwrap_or(MAIN);
        let commit = fs::read_to_string(self.0.join("refs").join(revision));
        self.snapshot(commit.as_deref().map_or(revision, str::trim))
    }

    /// A snapshot that has all of the model. GGUF files are fetched one by one, so unless a revision
    /// is named, that which is wanted may be from an earlier commit than the last.
    pub fn whole(&self, name: &HubName) -> Option<Snapshot> {
        let others = self.snapshots().into_iter().filter_map(|(commit, snapshot)| {
            (name.tag().is_some() && commit.is_at(name.revision())).then_some(snapshot)
        });
        self.current(name).into_iter().chain(others).find(|snapshot| snapshot.has_all_of(name))
    }

    /// All its snapshots: that of `main`, then the others from the last that was added to.
    pub fn snapshots(&self) -> Vec<(Commit, Snapshot)> {
        let folder = self.0.join("refs");
        let target = |name: &str| {
            fs::read_to_string(Some(folder.join(name)).filter(|file| file.is_file())?).ok()
        };
        let refs: Vec<_> =
            files_in(&folder).into_iter().filter_map(|name| Some((target(&name)?, name))).collect();
        let with_snapshot = |hash: String| {
            let own = refs.iter().filter(|(target, _)| target.trim() == hash);
            let (refs, snapshot) = (own.map(|it| it.1.clone()).collect(), self.snapshot(&hash)?);
            Some((Commit { hash, refs }, snapshot))
        };
        let hashes = LocalFolder::new(&self.0.join("snapshots")).list();
        let mut all: Vec<_> = hashes.into_iter().filter_map(with_snapshot).collect();
        all.sort_by_cached_key(|(commit, snapshot)| {
            let modified = snapshot.folder.path.metadata().and_then(|it| it.modified()).ok();
            Reverse((commit.is_at(Some(MAIN)), modified))
        });
        all
    }

    pub fn snapshot(&self, commit: &str) -> Option<Snapshot> {
        let path = self.0.join("snapshots").join(commit);
        (super::is_hex(commit) && path.is_dir())
            .then(|| Snapshot { commit: commit.to_owned(), folder: LocalFolder::new(&path) })
    }

    /// Where the file with this hash is kept, whichever commit it came with.
    #[cfg(feature = "hub")]
    pub fn blob(&self, hash: &str) -> PathBuf {
        self.0.join("blobs").join(hash)
    }
}

impl Snapshot {
    /// Its files' paths, as the hub writes them.
    pub fn files(&self) -> Vec<String> {
        files_in(&self.folder.path)
    }

    fn has_all_of(&self, name: &HubName) -> bool {
        let has = |file: &str| self.folder.path.join(file).is_file();
        let gguf = tags::choose(name.id(), tags::uploads(&self.files()), name.tag());
        let weights = name.tag().is_none().then(|| Shards::list(&self.folder, None));
        match weights.filter(|files| !files.is_empty()) {
            Some(files) => {
                has(CONFIG)
                    && [TOKENIZER, SENTENCEPIECE, TEKKEN].into_iter().any(has)
                    && files.iter().all(|f| has(f))
            }
            None => gguf.is_ok_and(|upload| upload.parts.iter().all(|file| has(file))),
        }
    }
}

/// The paths of the files in a folder and in those below it, as the hub writes them.
pub(super) fn files_in(folder: &Path) -> Vec<String> {
    files_under(folder, MAX_DEPTH)
}

fn files_under(folder: &Path, depth: usize) -> Vec<String> {
    let within = |name: String| match folder.join(&name) {
        path if depth > 0 && path.is_dir() => {
            files_under(&path, depth - 1).iter().map(|file| format!("{name}/{file}")).collect()
        }
        _ => vec![name],
    };
    LocalFolder::new(folder).list().into_iter().flat_map(within).collect()
}
