//! Adding a text file to a pack without copying its weights.

use std::fs::File;

use same_file::Handle;

use super::{
    Pack,
    header::{Header, Section},
};
use crate::{EXTENT_ALIGN, Error, Extent, Result, checksum, disk};

impl Pack {
    /// Writes the file and a new index past the end of a pack that was opened by its path, and then
    /// points the header at them. Until that last write the pack is as it was, so neither a crash
    /// nor another reader sees half of it.
    pub(crate) fn append_text(&self, name: &str, bytes: &[u8]) -> Result<Self> {
        let path = self.path().ok_or_else(|| Error::missing(self.name(), "Open it by its path"))?;
        let failed = Error::io("write", self.name());
        let section = |offset, bytes: &[u8]| Section {
            extent: Extent { offset, len: bytes.len() as u64 },
            checksum: checksum(bytes),
        };
        let mut index = self.index.clone();
        index.text_files.insert(name.to_owned(), section(self.len(), bytes));
        let index = serde_json::to_vec(&index).map_err(|cause| failed(cause.into()))?;
        let mut tail = [bytes, &index].concat();
        tail.resize(tail.len().next_multiple_of(EXTENT_ALIGN as usize), 0);
        let header = Header {
            index: section(self.len() + bytes.len() as u64, &index),
            pack_len: self.len() + tail.len() as u64,
            ..self.bytes.header()?
        };

        let file = File::options().write(true).open(path).map_err(&failed)?;
        let identity = |file: &File| file.try_clone().and_then(Handle::from_file).map_err(&failed);
        if identity(&file)? != identity(self.file())? {
            return Err(Error::missing(self.name(), "Another process has replaced it"));
        }
        for (bytes, offset) in [(tail, self.len()), (header.encode(), 0)] {
            disk::write_at(&file, &bytes, offset)
                .and_then(|()| file.sync_data())
                .map_err(&failed)?;
        }
        Self::open(path)
    }
}
