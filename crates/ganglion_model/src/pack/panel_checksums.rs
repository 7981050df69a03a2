//! A checksum for each panel of the tables, which an engine reads a panel at a time.
//!
//! They are listed among the text files because older readers ignore an unknown file name there, but reject
//! any other unknown key in the index.

use ganglion_kernels::PANEL_ROWS;

use super::{Pack, append::Appendix, header::Section};
use crate::{Error, Layout, Result, Table, checksum, checksum::Joiner, manifest::MAX_TEXT_FILES};

/// Their name among the text files.
pub(crate) const NAME: &str = "panel_checksums.bin";

/// The most that they may take: enough for 2²⁵ rows, and little enough to hold in a conversion.
const MAX_BYTES: u64 = 8 << 20;

/// The size of one.
pub(crate) const ENTRY_BYTES: u64 = 4;

pub(crate) fn panel_bytes(table: Table) -> usize {
    table.tensor.format.panel_bytes(table.tensor.cols)
}

fn panels(table: Table) -> usize {
    table.tensor.rows.div_ceil(PANEL_ROWS)
}

/// The size of a table's checksums.
pub(crate) fn table_bytes(table: Table) -> u64 {
    panels(table) as u64 * ENTRY_BYTES
}

/// The size of all the checksums, unless a pack of this `layout` stores none.
pub(crate) fn stored_bytes(layout: &Layout) -> Option<u64> {
    // Otherwise the panels' checksums would not add up to the extent's.
    let is_all_panels = layout.tables().all(|table| table.extent.len == table.tensor.bytes());
    let len = layout.tables().map(table_bytes).sum();
    (is_all_panels && (1..=MAX_BYTES).contains(&len)).then_some(len)
}

/// The checksums of whole `panels` of a `table`, as they are stored.
pub(crate) fn encode(table: Table, panels: &[u8]) -> impl Iterator<Item = u8> {
    panels.chunks(panel_bytes(table)).flat_map(|panel| checksum(panel).to_le_bytes())
}

impl Pack {
    /// For each of [`Layout::tables`], the [`checksum`] of each of its panels. `None` if the pack
    /// does not store them. They are checked against the tables' own checksums, and no table is read.
    pub fn panel_checksums(&self) -> Result<Option<Vec<Vec<u32>>>> {
        let layout = &self.manifest().layout;
        let Some(section) = self.panel_section()? else {
            return Ok(layout.tables().next().is_none().then(Vec::new));
        };
        let mut lists: Vec<_> = layout.tables().map(|it| Vec::with_capacity(panels(it))).collect();
        self.pass_panel_checksums(section, |table, sums| {
            lists[table].extend(sums.iter().map(|&sum| u32::from_le_bytes(sum)));
        })?;
        Ok(Some(lists))
    }

    /// Adds panel checksums in place to a pack that lacks them and was opened by path. This reads its tables
    /// once. On failure the pack is used unchanged.
    pub(crate) fn with_panel_checksums(self) -> Self {
        let added = || {
            if !self.lacks_panel_checksums() {
                return None;
            }
            // Opened first, so that the tables of a pack that cannot be written are not read.
            let file = self.open_to_append().ok()?;
            self.append(&file, &self.missing_panel_checksums(|| Ok(())).ok()??).ok()
        };
        added().unwrap_or(self)
    }

    /// What would give the pack its panels' checksums, if it lacks them. `keep_going` is called
    /// often while the tables are read.
    pub(crate) fn missing_panel_checksums(
        &self,
        keep_going: impl Fn() -> Result<()>,
    ) -> Result<Option<Appendix>> {
        if !self.lacks_panel_checksums() {
            return Ok(None);
        }
        let layout = &self.manifest().layout;
        let mut bytes = Vec::with_capacity(stored_bytes(layout).unwrap_or(0) as usize);
        for table in layout.tables() {
            self.pass_panels(table, |_, panels| {
                bytes.extend(encode(table, panels));
                keep_going()
            })?;
        }
        self.appendix(NAME, bytes).map(Some)
    }

    /// Shows `visit` a `table` in runs of whole panels, each with its offset there, and checks it.
    /// Anything that its extent has after them comes last.
    pub(crate) fn pass_panels(
        &self,
        table: Table,
        mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (Table { extent, checksum, .. }, mut held) = (table, Vec::new());
        self.bytes.pass(&extent.name(), Section { extent, checksum }, |offset, bytes| {
            let (start, end) = (offset - held.len() as u64, offset + bytes.len() as u64);
            held.reserve_exact(bytes.len());
            held.extend_from_slice(bytes);
            let unfinished = if end == extent.len { 0 } else { held.len() % panel_bytes(table) };
            let ready = held.len() - unfinished;
            visit(start, &held[..ready]).map(|()| _ = held.drain(..ready))
        })
    }

    pub(super) fn verify_panel_checksums(&self) -> Result<()> {
        self.panel_section()?.map_or(Ok(()), |it| self.pass_panel_checksums(it, |_, _| {}))
    }

    /// Whether it has none, but could.
    fn lacks_panel_checksums(&self) -> bool {
        !self.has_text(NAME)
            && self.index.text_files.len() < MAX_TEXT_FILES
            && stored_bytes(&self.manifest().layout).is_some()
    }

    /// Where they lie, once their length is known to suit the tables.
    fn panel_section(&self) -> Result<Option<Section>> {
        let section = self.index.text_files.get(NAME).copied();
        if section.is_some_and(|it| Some(it.extent.len) != stored_bytes(&self.manifest().layout)) {
            let problem = format!("{NAME} does not have a checksum for each panel of its tables");
            return Err(Error::damaged(self.name(), problem));
        }
        Ok(section)
    }

    /// Shows `visit` the checksums in runs, each with the number of its table, and checks them.
    fn pass_panel_checksums(
        &self,
        section: Section,
        mut visit: impl FnMut(usize, &[[u8; 4]]),
    ) -> Result<()> {
        let start = |table| (table, panels(table), Joiner::new(panel_bytes(table) as u64));
        let mut tables: Vec<_> = self.manifest().layout.tables().map(start).collect();
        self.bytes.pass(NAME, section, |_, bytes| {
            let mut rest = bytes.as_chunks().0;
            for (number, (_, left, joiner)) in tables.iter_mut().enumerate() {
                let sums;
                (sums, rest) = rest.split_at(rest.len().min(*left));
                *left -= sums.len();
                joiner.extend(sums.iter().map(|&sum| u32::from_le_bytes(sum)));
                visit(number, sums);
            }
            Ok(())
        })?;
        if tables.into_iter().any(|(table, _, joiner)| joiner.finish() != table.checksum) {
            let problem = format!("{NAME} does not agree with the checksums of its tables");
            return Err(Error::damaged(self.name(), problem));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::PathBuf};

    use tempfile::TempDir;

    use super::*;

    /// A copy of a pack that has a table, and no checksums for its panels.
    fn old_pack() -> (TempDir, PathBuf, Vec<u8>) {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../assets/formats/version-2.pack");
        let (folder, bytes) = (TempDir::new().unwrap(), fs::read(fixture).unwrap());
        let path = folder.path().join("model.pack");
        fs::write(&path, &bytes).unwrap();
        (folder, path, bytes)
    }

    #[test]
    fn an_older_pack_gains_them_in_place_once() {
        let (_folder, path, old) = old_pack();
        let pack = Pack::open(&path).unwrap();
        let (table, text) = (pack.manifest().layout.embedding.table().unwrap(), pack.text_files());
        let panels = &old[table.extent.offset as usize..][..table.extent.len as usize];
        let expected = panels.chunks(16 * 2 * table.tensor.cols).map(crc32fast::hash).collect();

        let pack = pack.with_panel_checksums();
        assert_eq!(pack.panel_checksums().unwrap(), Some(vec![expected]));
        assert!(pack.text_files().unwrap() == text.unwrap());
        pack.verify().unwrap();
        let new = fs::read(&path).unwrap();
        assert!(new[44..old.len()] == old[44..]);
        pack.with_panel_checksums();
        assert!(fs::read(&path).unwrap() == new);
    }

    #[test]
    fn a_pack_that_was_added_to_since_it_was_opened_is_left_alone() {
        let (_folder, path, _) = old_pack();
        let stale = Pack::open(&path).unwrap();
        Pack::open(&path).unwrap().append_text("note.txt", b"a note").unwrap();
        let bytes = fs::read(&path).unwrap();
        assert_eq!(stale.with_panel_checksums().panel_checksums().unwrap(), None);
        assert!(fs::read(&path).unwrap() == bytes);
    }

    #[test]
    fn a_damaged_table_is_given_none() {
        let (_folder, path, mut bytes) = old_pack();
        let table = Pack::open(&path).unwrap().manifest().layout.embedding.table().unwrap();
        bytes[table.extent.offset as usize] ^= 1;
        fs::write(&path, &bytes).unwrap();
        let pack = Pack::open(&path).unwrap().with_panel_checksums();
        assert_eq!(pack.panel_checksums().unwrap(), None);
        assert!(fs::read(&path).unwrap() == bytes);
    }
}
