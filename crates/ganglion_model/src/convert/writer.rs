//! Writes a pack's parts, and keeps their checksums.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use serde::{Deserialize, Serialize};

use super::partial::Partial;
use crate::{
    Bundle, Checksum, EXTENT_ALIGN, Error, Extent, Manifest, PACK_VERSION, Result, Table, checksum,
    checksum::ScatteredChecksum,
    manifest::MAX_TEXT_FILES,
    pack::{
        header::{Header, Index, MAX_INDEX_BYTES, Section},
        panel_checksums,
    },
    source::blob::TextSink,
};

/// Takes the text files first, then the weights in any order, from any thread.
pub(super) struct PackWriter<'a> {
    pub file: &'a Partial,
    /// By the offset of their extents. The last is that of `panel_checksums`, if there are any.
    checksums: BTreeMap<u64, ScatteredChecksum>,
    /// Where the tables' panels have their checksums. Each is written with its panel, so none is
    /// held in memory, and a download that resumes finds them in the file.
    panel_checksums: Option<Extent>,
    tables: Vec<Table>,
    text_files: Vec<(String, Extent, Checksum)>,
    /// Where the next byte of text goes.
    end: u64,
}

/// The saved state of a [`PackWriter`], from which another can resume.
#[derive(Serialize, Deserialize)]
pub(super) struct Written {
    checksums: Vec<u32>,
    text_files: Vec<(String, Extent, u32)>,
    end: u64,
}

impl<'a> PackWriter<'a> {
    pub fn new(file: &'a Partial, manifest: &Manifest) -> Self {
        let (layout, offset) = (&manifest.layout, EXTENT_ALIGN + manifest.weight_bytes());
        let panel_checksums =
            panel_checksums::stored_bytes(layout).map(|len| Extent { offset, len });
        let extents = layout.extents().map(|(extent, _)| extent).chain(panel_checksums);
        let checksums = extents.map(|at| (at.offset, ScatteredChecksum::new(at.len))).collect();
        Self {
            file,
            checksums,
            panel_checksums,
            tables: layout.tables().collect(),
            text_files: Vec::new(),
            end: offset + panel_checksums.map_or(0, |extent| extent.len),
        }
    }

    /// Where the index will be, once the text files have been written.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn save(&self) -> Written {
        let text_files = self.text_files.iter().cloned();
        Written {
            checksums: self.checksums.values().map(ScatteredChecksum::get).collect(),
            text_files: text_files
                .map(|(name, extent, sum)| (name, extent, sum.finish()))
                .collect(),
            end: self.end,
        }
    }

    pub fn restore(&mut self, Written { checksums, text_files, end }: Written) {
        self.checksums.values_mut().zip(checksums).for_each(|(own, sum)| own.set(sum));
        let resumed = |(name, extent, sum)| (name, extent, Checksum::after(sum));
        (self.text_files, self.end) = (text_files.into_iter().map(resumed).collect(), end);
    }

    pub fn write_text(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.begin(name);
        let failed = Error::io("write", self.file.name());
        bytes.chunks(1 << 20).try_for_each(|part| self.write_all(part)).map_err(failed)
    }

    /// A table must be given in whole panels.
    pub fn write_weights(&self, extent: Extent, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_in(extent, offset, bytes)?;
        let number = self.tables.iter().position(|table| table.extent == extent);
        let Some((number, section)) = number.zip(self.panel_checksums) else { return Ok(()) };
        let table = self.tables[number];
        let size = panel_checksums::panel_bytes(table) as u64;
        debug_assert!(offset.is_multiple_of(size) && (bytes.len() as u64).is_multiple_of(size));
        let start: u64 =
            self.tables[..number].iter().copied().map(panel_checksums::table_bytes).sum();
        let sums: Vec<_> = panel_checksums::encode(table, bytes).collect();
        self.write_in(section, start + offset / size * panel_checksums::ENTRY_BYTES, &sums)
    }

    fn write_in(&self, extent: Extent, offset: u64, bytes: &[u8]) -> Result<()> {
        self.checksums[&extent.offset].add(offset, bytes);
        self.file.write_at(bytes, extent.offset + offset)
    }

    /// Gives a cluster's `bundles` their headers, and writes them as all of its `extent`.
    pub fn write_bundles(&self, extent: Extent, bundle: Bundle, bundles: &mut [u8]) -> Result<()> {
        bundles.chunks_exact_mut(bundle.bytes()).for_each(|bytes| bundle.seal(bytes));
        self.write_weights(extent, 0, bundles)
    }

    /// Writes the index and the header.
    pub fn finish(self, mut manifest: Manifest) -> Result<()> {
        let mut sums = self.checksums.into_values().map(ScatteredChecksum::finish);
        manifest.layout.extents_mut().zip(&mut sums).for_each(|((_, field), sum)| *field = sum);
        let section = |(name, extent, sum): (_, _, Checksum)| {
            (name, Section { extent, checksum: sum.finish() })
        };
        let mut text_files: BTreeMap<_, _> = self.text_files.into_iter().map(section).collect();
        if let Some((extent, checksum)) = self.panel_checksums.zip(sums.next())
            && text_files.len() < MAX_TEXT_FILES
        {
            text_files.insert(panel_checksums::NAME.to_owned(), Section { extent, checksum });
        }

        let mut bytes = serde_json::to_vec(&Index { manifest, text_files })
            .map_err(|cause| Error::io("write", self.file.name())(cause.into()))?;
        if bytes.len() as u64 > MAX_INDEX_BYTES {
            let problem = "the model has more experts than a pack's index can list";
            return Err(Error::unsupported(self.file.name(), problem, "Choose another model"));
        }
        let extent = Extent { offset: self.end, len: bytes.len() as u64 };
        let index = Section { extent, checksum: checksum(&bytes) };
        let pack_len = (extent.offset + extent.len).next_multiple_of(EXTENT_ALIGN);
        bytes.resize((pack_len - extent.offset) as usize, 0);
        self.file.write_at(&bytes, extent.offset)?;
        self.file.write_at(&Header { version: PACK_VERSION, pack_len, index }.encode(), 0)
    }
}

impl TextSink for PackWriter<'_> {
    fn begin(&mut self, name: &str) {
        let extent = Extent { offset: self.end, len: 0 };
        self.text_files.push((name.to_owned(), extent, Checksum::default()));
    }
}

impl Write for PackWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (_, extent, sum) = self.text_files.last_mut().ok_or(io::ErrorKind::InvalidInput)?;
        self.file.write_at(bytes, self.end)?;
        self.file.flush_if_due()?;
        sum.update(bytes);
        extent.len += bytes.len() as u64;
        self.end += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
