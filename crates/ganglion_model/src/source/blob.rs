//! Abstracts over files and folders on disk and on the Hub, so that checkpoint readers handle both alike.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
};

use serde_json::Value;

use super::sniff::HEAD_BYTES;
use crate::{Error, Result, disk::RangeReader};

/// The bytes of a range, in order. Ending early is an error.
pub(crate) type Stream<'a> = Box<dyn Read + Send + 'a>;

/// A file that is read by ranges.
pub(crate) trait Blob: Send + Sync {
    /// Its path or URL.
    fn name(&self) -> &str;

    fn len(&self) -> u64;

    /// A stream that has to wait gives up once `cancel` is set.
    fn stream<'a>(
        &'a self,
        range: Range<u64>,
        cancel: Option<&'a AtomicBool>,
    ) -> Result<Stream<'a>>;

    /// As [`stream`](Self::stream), for a stretch of the one pass that reads the weights in order.
    fn pass<'a>(&'a self, range: Range<u64>, cancel: Option<&'a AtomicBool>) -> Result<Stream<'a>> {
        self.stream(range, cancel)
    }

    /// The state of that pass, if it is a download.
    fn transfer(&self) -> Option<&dyn Transfer> {
        None
    }

    /// Reads a range whose length the caller has bounded.
    fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        Error::check_len(self.name(), range.end, self.len())?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.stream(range, None)?.read_exact(&mut bytes).map_err(Error::io("read", self.name()))?;
        Ok(bytes)
    }

    fn head(&self) -> Result<Vec<u8>> {
        self.read(0..self.len().min(HEAD_BYTES))
    }

    /// Fails if the file is larger than any of its kind should be.
    fn check_at_most(&self, max_bytes: u64) -> Result<()> {
        if self.len() > max_bytes {
            let problem = format!("it is over {} MiB long", max_bytes >> 20);
            return Err(Error::damaged(self.name(), problem));
        }
        Ok(())
    }
}

/// The download of a file's weights, which one process may begin and another finish.
pub(crate) trait Transfer {
    /// Differs between files of different contents.
    fn identity(&self) -> &str;

    /// Prepares for a pass from the start.
    fn rewind(&self);

    fn save(&self) -> Value;

    /// Prepares for a pass from where [`save`](Self::save) was called, if `saved` makes sense.
    fn restore(&self, saved: &Value) -> Option<()>;

    /// Fails with [`Error::Damaged`] if the pass was given other bytes than the file has.
    fn finish(&self, cancel: Option<&AtomicBool>) -> Result<()>;
}

/// Files by name.
pub(crate) trait Folder: Send + Sync {
    /// Its path or hub id.
    fn name(&self) -> &str;

    fn contains(&self, file: &str) -> bool;

    /// The names of its files, for advice on a folder that holds no model.
    fn list(&self) -> Vec<String>;

    fn open(&self, file: &str) -> Result<Arc<dyn Blob>>;
}

/// Takes text files, a part at a time. Writing to it appends to the last that was begun.
pub(crate) trait TextSink: Write {
    fn begin(&mut self, name: &str);
}

/// A file on disk. It is opened for each stream, since a checkpoint can have hundreds of shards.
pub(crate) struct LocalFile {
    path: PathBuf,
    name: String,
    len: u64,
}

impl LocalFile {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let metadata = fs::metadata(path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::missing(&name, "The model needs it: download it too"),
            _ => Error::io("open", &name)(cause),
        })?;
        if !metadata.is_file() {
            return Err(Error::unsupported(name, "this is not a file", super::sniff::SUPPORTED));
        }
        Ok(Self { path: path.to_owned(), name, len: metadata.len() })
    }
}

impl Blob for LocalFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn stream(&self, range: Range<u64>, _: Option<&AtomicBool>) -> Result<Stream<'_>> {
        let file = File::open(&self.path).map_err(Error::io("open", &self.name))?;
        Ok(Box::new(RangeReader::new(file, range)))
    }
}

pub(crate) struct LocalFolder {
    pub path: PathBuf,
    name: String,
}

impl LocalFolder {
    pub fn new(path: &Path) -> Self {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        Self { path: path.to_owned(), name: path.display().to_string() }
    }
}

impl Folder for LocalFolder {
    fn name(&self) -> &str {
        &self.name
    }

    fn contains(&self, file: &str) -> bool {
        // A link that leads nowhere is a file that is missing, not one that the model lacks.
        self.path.join(file).symlink_metadata().is_ok()
    }

    fn list(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }

    fn open(&self, file: &str) -> Result<Arc<dyn Blob>> {
        Ok(Arc::new(LocalFile::open(&self.path.join(file))?))
    }
}
