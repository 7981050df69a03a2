//! A file on the hub, checked against the hub's hash of it as it streams past.
//!
//! The sequential pass over the weights hashes every byte, including those that conversion does not need. Any
//! other read is verified when that pass reaches it, or immediately if it covers the whole file.

use std::{
    io::{self, Read},
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError, atomic::AtomicBool},
};

use serde_json::Value;

use super::{
    download::{Download, RemoteFile},
    tally::{Hash, RunningHash},
};
use crate::{
    Checksum, Error, Result,
    manifest::MAX_TEXT_BYTES,
    source::blob::{Blob, Stream, Transfer},
};

pub(super) struct HubFile {
    remote: RemoteFile,
    identity: String,
    /// The running hash of the pass over the weights. `None` if a mirror gives no hash to compare with.
    tally: Option<Mutex<RunningHash>>,
}

impl HubFile {
    /// `listed` is the hash in the commit's list of files.
    pub fn new(remote: RemoteFile, listed: Option<Hash>) -> Self {
        let hash = listed.or_else(|| remote.hash.clone());
        let identity = hash.as_ref().map_or(&remote.url, |hash| &hash.digits).clone();
        let tally = hash.map(|hash| Mutex::new(RunningHash::new(hash, remote.len)));
        Self { remote, identity, tally }
    }

    fn tally(&self) -> Option<MutexGuard<'_, RunningHash>> {
        Some(self.tally.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn check(&self, tally: &RunningHash) -> Result<()> {
        if tally.has_failed() {
            return Err(Error::damaged(
                self.name(),
                "what arrived does not match the hub's hash of it",
            ));
        }
        Ok(())
    }
}

impl Blob for HubFile {
    fn name(&self) -> &str {
        &self.remote.name
    }

    fn len(&self) -> u64 {
        self.remote.len
    }

    fn stream<'a>(
        &'a self,
        range: Range<u64>,
        cancel: Option<&'a AtomicBool>,
    ) -> Result<Stream<'a>> {
        let whole = self.tally().filter(|_| range == (0..self.len())).map(|tally| tally.fresh());
        let (start, download) = (range.start, self.remote.download(range, cancel).in_steps());
        Ok(Box::new(OutOfOrderRead {
            file: self,
            start,
            download,
            sum: Checksum::default(),
            whole,
        }))
    }

    fn pass<'a>(&'a self, range: Range<u64>, cancel: Option<&'a AtomicBool>) -> Result<Stream<'a>> {
        let start = self.tally().map_or(range.start, |tally| tally.position().min(range.start));
        let mut pass =
            Pass { file: self, download: self.remote.download(start..range.end, cancel) };
        io::copy(&mut pass.by_ref().take(range.start - start), &mut io::sink())
            .map_err(Error::io("read", self.name()))?;
        Ok(Box::new(pass))
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }
}

impl Transfer for HubFile {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn rewind(&self) {
        if let Some(mut tally) = self.tally() {
            tally.rewind();
        }
    }

    fn save(&self) -> Value {
        self.tally().map_or(Value::Null, |tally| tally.save())
    }

    fn restore(&self, saved: &Value) -> Option<()> {
        self.tally().map_or(Some(()), |mut tally| tally.restore(saved))
    }

    fn finish(&self, cancel: Option<&AtomicBool>) -> Result<()> {
        // A large file that gave no weight, such as a shard of a vision model, is left on the hub.
        if self.tally().is_some_and(|tally| tally.position() > 0 || self.len() <= MAX_TEXT_BYTES) {
            self.pass(self.len()..self.len(), cancel)?;
        }
        Ok(())
    }
}

/// A stretch of the pass over the weights.
struct Pass<'a> {
    file: &'a HubFile,
    download: Download<'a>,
}

impl Read for Pass<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (offset, read) = (self.download.position(), self.download.read(buffer)?);
        if let Some(mut tally) = self.file.tally() {
            tally.update(offset, &buffer[..read]);
            self.file.check(&tally)?;
        }
        Ok(read)
    }
}

/// A read outside the sequential pass, such as that of a header.
struct OutOfOrderRead<'a> {
    file: &'a HubFile,
    start: u64,
    download: Download<'a>,
    sum: Checksum,
    /// Its own running hash, if it may cover the whole file.
    whole: Option<RunningHash>,
}

impl Read for OutOfOrderRead<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (offset, read) = (self.download.position(), self.download.read(buffer)?);
        self.sum.update(&buffer[..read]);
        if let Some(tally) = &mut self.whole {
            tally.update(offset, &buffer[..read]);
            self.file.check(tally)?;
        }
        Ok(read)
    }
}

impl Drop for OutOfOrderRead<'_> {
    fn drop(&mut self) {
        if let Some(mut tally) = self.file.tally() {
            tally.glimpse(self.start..self.download.position(), self.sum.clone().finish());
        }
    }
}
