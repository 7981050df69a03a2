//! Makes a download resumable, even though the downloaded file is never stored.
//!
//! The weights are converted in rounds. After each round, a record of the progress and of every running
//! checksum and hash is written to the partial pack, where the index will later go. A [`Bookmark`] in place
//! of the header points to the record. A download is therefore one file, under one lock.

use std::{array, fs::File, sync::atomic::AtomicBool};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    partial::Partial,
    writer::{PackWriter, Written},
};
use crate::{
    Checksum, Error, Extent, Manifest, Progress, Result, checksum, disk,
    pack::{
        header::{Header, MAX_INDEX_BYTES, Section},
        panel_checksums,
    },
    quant,
    source::{blob::Transfer, checkpoint::Checkpoint},
};

/// Differs from the magic of a pack and of a part, so that an interrupted download is mistaken for neither.
const MAGIC: &[u8; 8] = b"GANGMARK";

/// The size of a round is a quarter of the bytes done so far, within these bounds. An interruption loses at
/// most one round.
const ROUND_BYTES: (u64, u64) = (64 << 10, 16 << 20);

/// Points to the latest record. It is small enough for a disk to write it atomically.
pub(crate) struct Bookmark {
    record: Section,
    pub progress: Progress,
}

#[derive(Serialize, Deserialize)]
struct Record {
    job: u32,
    written: Written,
    transfers: Vec<Value>,
}

/// Does nothing unless some file of the checkpoint is being downloaded.
pub(super) struct Journal<'a> {
    file: &'a Partial,
    transfers: Vec<&'a dyn Transfer>,
    /// A hash of the files, and of what is being made of them.
    job: u32,
    /// False for a model with bundles, because staged data has no checksum that would reveal corruption.
    is_resumable: bool,
    last: Option<Bookmark>,
}

impl<'a> Journal<'a> {
    pub fn new(file: &'a Partial, checkpoint: &'a Checkpoint, manifest: &Manifest) -> Self {
        let transfers: Vec<_> = checkpoint.files.iter().filter_map(|it| it.transfer()).collect();
        let is_resumable = !transfers.is_empty() && manifest.layout.bundled().next().is_none();
        let mut job = Checksum::default();
        if is_resumable {
            let files = checkpoint.files.iter();
            let files: Vec<_> =
                files.map(|it| it.transfer().map_or(it.name(), Transfer::identity)).collect();
            let converter = (env!("CARGO_PKG_VERSION"), quant::REVISION);
            _ = serde_json::to_writer(&mut job, &(converter, files, manifest));
            // A file that was begun with no place for the panels' checksums cannot be given them.
            if let Some(len) = panel_checksums::stored_bytes(&manifest.layout) {
                job.update(&len.to_le_bytes());
            }
        }
        Self { file, transfers, job: job.finish(), is_resumable, last: None }
    }

    /// Resumes the same job from an earlier process's partial file, including its text files. Returns false
    /// if there is nothing to resume, and the file must be started afresh.
    pub fn resume(&mut self, pack: &mut PackWriter) -> bool {
        let bookmark = Bookmark::read(self.file.file()).filter(|_| self.is_resumable);
        self.last = bookmark.filter(|it| self.restore(it, pack).is_some());
        if self.last.is_none() {
            self.transfers.iter().for_each(|transfer| transfer.rewind());
        }
        self.file.keep(self.last.is_some());
        self.last.is_some()
    }

    fn restore(&self, Bookmark { record, .. }: &Bookmark, pack: &mut PackWriter) -> Option<()> {
        let mut bytes = vec![0; record.extent.len as usize];
        self.file.read_at(&mut bytes, record.extent.offset).ok()?;
        let Record { job, written, transfers } = serde_json::from_slice(&bytes).ok()?;
        (checksum(&bytes) == record.checksum && job == self.job).then_some(())?;
        self.transfers.iter().zip(&transfers).try_for_each(|(it, saved)| it.restore(saved))?;
        pack.restore(written);
        Some(())
    }

    /// How many bytes of the source's weights have been converted, by the last record.
    pub fn done(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.progress.done)
    }

    /// The number of converted bytes at which the next record is due.
    pub fn due(&self) -> u64 {
        let round = (self.done() / 4).clamp(ROUND_BYTES.0, ROUND_BYTES.1);
        if self.is_resumable { self.done().saturating_add(round) } else { u64::MAX }
    }

    /// Ends a round. No read or write may be in flight.
    pub fn save(&mut self, pack: &PackWriter, progress: Progress) -> Result<()> {
        let transfers = self.transfers.iter().map(|transfer| transfer.save()).collect();
        let bytes = serde_json::to_vec(&Record { job: self.job, written: pack.save(), transfers })
            .map_err(|cause| Error::io("write", self.file.name())(cause.into()))?;
        // The last record must stay whole until nothing points to it.
        let len = bytes.len() as u64;
        let last = self.last.as_ref().map(|last| last.record.extent);
        let in_the_way = last.filter(|last| last.offset < pack.end() + len);
        let offset = in_the_way.map_or(pack.end(), |last| last.offset + last.len);
        let record = Section { extent: Extent { offset, len }, checksum: checksum(&bytes) };
        let bookmark = Bookmark { record, progress };
        self.file.write_at(&bytes, offset)?;
        self.file.sync()?;
        self.file.write_at(&bookmark.encode(), 0)?;
        self.file.sync()?;
        self.file.keep(true);
        self.last = Some(bookmark);
        Ok(())
    }

    /// Ends the download once its weights have been read: checks the files, and removes the records.
    pub fn close(&mut self, pack: &PackWriter, cancel: Option<&AtomicBool>) -> Result<()> {
        self.transfers.iter().try_for_each(|transfer| transfer.finish(cancel))?;
        if self.last.take().is_some() {
            self.file.keep(false);
            self.file.write_at(&[0; Header::LEN], 0)?;
            self.file.file().set_len(pack.end()).map_err(Error::io("write", self.file.name()))?;
        }
        Ok(())
    }
}

impl Bookmark {
    /// The bookmark of a partial pack, if it can be resumed.
    pub fn read(file: &File) -> Option<Self> {
        let mut bytes = [0; Header::LEN];
        disk::read_exact_at(file, &mut bytes, 0).ok()?;
        let (sum, numbers) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let [offset, len, done, total] =
            array::from_fn(|index| u64::from_le_bytes(numbers.as_chunks().0[index]));
        let record = Section { extent: Extent { offset, len }, checksum: u32::from_le_bytes(*sum) };
        (record.fits(MAX_INDEX_BYTES, file.metadata().ok()?.len()) && done <= total)
            .then_some(Self { record, progress: Progress { done, total } })
    }

    fn encode(&self) -> Vec<u8> {
        let Self { record: Section { extent, checksum }, progress } = *self;
        let numbers = [extent.offset, extent.len, progress.done, progress.total];
        [&MAGIC[..], &checksum.to_le_bytes(), numbers.map(u64::to_le_bytes).as_flattened()].concat()
    }
}
