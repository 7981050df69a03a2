//! The folder of entries: finding them, and keeping them within their cap.
//!
//! Another process may add or delete one at any time, so whatever is missing is passed over.

use std::{
    fs::{self, DirBuilder, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use ganglion_model::checksum;

use super::{
    PromptCacheOptions,
    entry::{Entry, Scope},
};

const EXTENSION: &str = ".prompt";
/// This bounds the time that a search takes.
const MAX_ENTRIES: usize = 1024;
/// A partial file that has not been written to for this long was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Folder(PromptCacheOptions);

pub struct Found {
    pub path: PathBuf,
    pub entry: Entry,
}

impl Folder {
    pub fn open(mut options: PromptCacheOptions) -> io::Result<Self> {
        options.folder = std::path::absolute(&options.folder)?;
        let this = Self(options);
        if !this.is_read_only() {
            this.create()?;
        }
        fs::read_dir(this.path()).map(|_| this)
    }

    pub fn path(&self) -> &Path {
        &self.0.folder
    }

    pub fn is_read_only(&self) -> bool {
        self.0.most_bytes == 0
    }

    /// Creates the folder if it does not exist, accessible only to its owner.
    pub fn create(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(self.path())
    }

    pub fn path_for(&self, scope: &Scope, tokens: &[u32]) -> PathBuf {
        let own = checksum(bytemuck::cast_slice(tokens));
        self.path().join(format!("{}-{own:08x}{EXTENSION}", scope.key(tokens)))
    }

    /// The entries that begin as these `tokens` do.
    pub fn find(&self, scope: &Scope, tokens: &[u32]) -> impl Iterator<Item = Found> {
        let key = scope.key(tokens);
        let named = self.files().filter(move |(name, _)| name.starts_with(&key) && is_entry(name));
        named.filter_map(|(name, _)| {
            let path = self.path().join(name);
            Some(Found { entry: Entry::open(&path, scope, tokens).ok()?, path })
        })
    }

    /// Notes that an entry has been used.
    pub fn touch(&self, path: &Path) {
        if !self.is_read_only() {
            _ = File::options()
                .write(true)
                .open(path)
                .and_then(|it| it.set_modified(SystemTime::now()));
        }
    }

    pub fn remove(&self, path: &Path) {
        if !self.is_read_only() {
            _ = fs::remove_file(path);
        }
    }

    /// Deletes the `outdated` entries and then those that were used longest ago, until one of this many
    /// `bytes` fits. Returns false, having deleted none, if it never would.
    pub fn make_room(&self, bytes: u64, outdated: &[PathBuf]) -> bool {
        let Some(mut room) = self.0.most_bytes.checked_sub(bytes) else { return false };
        let mut entries = Vec::new();
        for (name, file) in self.files() {
            let Ok(metadata) = file.metadata() else { continue };
            let used = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            if is_entry(&name) {
                entries.push((
                    (!outdated.contains(&file.path()), used),
                    metadata.len(),
                    file.path(),
                ));
            } else if is_partial(&name) && used.elapsed().is_ok_and(|age| age > ABANDONED) {
                self.remove(&file.path());
            }
        }
        entries.sort_unstable();
        let fitting =
            entries.iter().rev().take(MAX_ENTRIES).take_while(|(_, bytes, _)| {
                room.checked_sub(*bytes).map(|rest| room = rest).is_some()
            });
        entries.truncate(entries.len() - fitting.count());
        entries.iter().for_each(|(.., path)| self.remove(path));
        true
    }

    fn files(&self) -> impl Iterator<Item = (String, fs::DirEntry)> + use<> {
        let all = fs::read_dir(self.path()).into_iter().flatten().flatten();
        let files = all.filter(|it| it.file_type().is_ok_and(|it| it.is_file()));
        files.filter_map(|it| Some((it.file_name().into_string().ok()?, it)))
    }
}

/// The folder may have other files, which are left alone.
fn is_entry(name: &str) -> bool {
    let is_checksum = |part: &str| part.len() == 8 && part.bytes().all(|it| it.is_ascii_hexdigit());
    let parts = name.strip_suffix(EXTENSION).and_then(|stem| stem.split_once('-'));
    parts.is_some_and(|(key, own)| is_checksum(key) && is_checksum(own))
}

/// Partial files are named `.ENTRY.RANDOM.partial`.
fn is_partial(name: &str) -> bool {
    let inside = name.strip_prefix('.').and_then(|name| name.strip_suffix(".partial"));
    inside.and_then(|it| it.rsplit_once('.')).is_some_and(|(entry, _)| is_entry(entry))
}
