//! What `huggingface_hub` has of a repository on disk. It is read and never changed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{HubName, HubSettings, MAIN, tags};
use crate::source::{
    blob::{Folder, LocalFolder},
    safetensors::{CONFIG, SENTENCEPIECE, Shards, TOKENIZER},
};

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

impl Saved {
    pub fn of(name: &HubName, settings: &HubSettings) -> Option<Self> {
        let repository = format!("models--{}", name.id().replace('/', "--"));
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
        let commits = LocalFolder::new(&self.0.join("snapshots")).list();
        let others = commits.iter().filter(|_| name.tag().is_some() && name.revision().is_none());
        let mut snapshots =
            self.current(name).into_iter().chain(others.filter_map(|it| self.snapshot(it)));
        snapshots.find(|snapshot| snapshot.has_all_of(name))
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
        files_under(&self.folder.path, MAX_DEPTH)
    }

    fn has_all_of(&self, name: &HubName) -> bool {
        let has = |file: &str| self.folder.path.join(file).is_file();
        let gguf = tags::choose(name.id(), tags::uploads(&self.files()), name.tag());
        let weights = name.tag().is_none().then(|| Shards::list(&self.folder, None));
        match weights.filter(|files| !files.is_empty()) {
            Some(files) => {
                has(CONFIG)
                    && (has(TOKENIZER) || has(SENTENCEPIECE))
                    && files.iter().all(|f| has(f))
            }
            None => gguf.is_ok_and(|upload| upload.parts.iter().all(|file| has(file))),
        }
    }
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
