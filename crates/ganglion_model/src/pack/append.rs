//! Adding a file to a pack without moving its weights.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use fs4::{FileExt, TryLockError};
use same_file::Handle;

use super::{
    Pack,
    header::{Header, MAX_INDEX_BYTES, PACK_VERSION, Section},
};
use crate::{EXTENT_ALIGN, Error, Extent, Result, checksum, disk};

/// A file and a new index to go past the end of a pack, and the header that points to them.
pub(crate) struct Appendix {
    header: Header,
    file: Vec<u8>,
    /// With the padding that ends a pack.
    index: Vec<u8>,
}

impl Pack {
    /// Adds a text file, in place, to a pack that was opened by its path.
    pub(crate) fn append_text(&self, name: &str, bytes: &[u8]) -> Result<Self> {
        self.append(&self.open_to_append()?, &self.appendix(name, bytes.to_vec())?)
    }

    pub(super) fn appendix(&self, name: &str, file: Vec<u8>) -> Result<Appendix> {
        let section = |offset, bytes: &[u8]| Section {
            extent: Extent { offset, len: bytes.len() as u64 },
            checksum: checksum(bytes),
        };
        let mut index = self.index.clone();
        index.text_files.insert(name.to_owned(), section(self.len(), &file));
        let mut index = serde_json::to_vec(&index)
            .map_err(|cause| Error::io("write", self.name())(cause.into()))?;
        if index.len() as u64 > MAX_INDEX_BYTES {
            let problem = format!("its index has no room to list {name}");
            return Err(Error::unsupported(self.name(), problem, "Convert the model again"));
        }
        let offset = self.len() + file.len() as u64;
        let pack_len = (offset + index.len() as u64).next_multiple_of(EXTENT_ALIGN);
        // The index is written in the newest form, whichever it was read in.
        let header = Header { version: PACK_VERSION, pack_len, index: section(offset, &index) };
        index.resize((pack_len - offset) as usize, 0);
        Ok(Appendix { header, file, index })
    }

    /// The pack's header, as it would be with an `appendix`.
    pub(crate) fn header_with(&self, appendix: Option<&Appendix>) -> Header {
        appendix.map_or(self.header, |it| it.header)
    }

    /// All of the pack's bytes, as they would be with an `appendix`.
    pub(crate) fn reader<'a>(&'a self, appendix: Option<&'a Appendix>) -> impl Read {
        let header = self.header_with(appendix).encode();
        let kept = Extent { offset: header.len() as u64, len: self.len() - header.len() as u64 };
        let (file, index) = appendix.map_or((&[][..], &[][..]), |it| (&it.file, &it.index));
        io::Cursor::new(header).chain(self.bytes.reader(kept)).chain(file).chain(index)
    }

    /// The path of a file that is the pack, and not a part of it.
    fn own_path(&self) -> Result<&Path> {
        let is_whole = self.windows().all(|(_, offset, _)| offset == 0);
        let advice = "Open it, in one part, by its path";
        self.path().filter(|_| is_whole).ok_or_else(|| Error::missing(self.name(), advice))
    }

    pub(super) fn open_to_append(&self) -> Result<File> {
        let failed = Error::io("write", self.name());
        let file = File::options().write(true).open(self.own_path()?).map_err(&failed)?;
        let identity = |file: &File| file.try_clone().and_then(Handle::from_file).map_err(&failed);
        if identity(&file)? != identity(self.file())? {
            return Err(Error::missing(self.name(), "Another process has replaced it"));
        }
        Ok(file)
    }

    /// Writes the header last. Until then the pack is as it was, so neither a crash nor another
    /// reader sees half of the `appendix`.
    pub(super) fn append(&self, file: &File, appendix: &Appendix) -> Result<Self> {
        // On Windows a lock would fail the reads of an engine that is running on the pack.
        let is_busy =
            cfg!(unix) && matches!(FileExt::try_lock(file), Err(TryLockError::WouldBlock));
        if is_busy || self.bytes.header()?.pack_len != self.len() {
            return Err(Error::missing(self.name(), "Another process is adding to it"));
        }
        let Appendix { header, file: bytes, index } = appendix;
        disk::write_at(file, bytes, self.len())
            .and_then(|()| disk::write_at(file, index, header.index.extent.offset))
            .and_then(|()| file.sync_data())
            .and_then(|()| disk::write_at(file, &header.encode(), 0))
            .and_then(|()| file.sync_data())
            .map_err(Error::io("write", self.name()))?;
        Self::open(self.own_path()?)
    }
}
