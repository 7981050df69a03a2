//! The pack, Ganglion's own model format. `docs/formats.md` specifies it.
//!
//! ```text
//! header | fixed extent | tables | clusters | panel checksums | text files | index
//! ```

mod append;
pub(crate) mod bytes;
pub(crate) mod cluster_table;
pub(crate) mod header;
pub(crate) mod panel_checksums;
pub(crate) mod parts;
mod split;
pub(crate) mod stored_layer;

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use bytes::{Bytes, Window};
use header::{Header, Index, Section};

use crate::{
    EXTENT_ALIGN, Error, Manifest, Result, TextFiles,
    manifest::{MAX_TEXT_BYTES, MAX_TEXT_FILES, text_too_long},
    source::{allowance::ParseLimit, blob::TextSink},
    validate,
};

/// The bytes of memory needed to parse each byte of the index.
const INDEX_FACTOR: u64 = 5;

/// An open pack, whose header, manifest and text files have been checked.
#[derive(Debug)]
pub struct Pack {
    pub(crate) bytes: Bytes,
    path: Option<PathBuf>,
    /// As it was when the pack was opened. Another process may have added to the file since.
    header: Header,
    index: Index,
}

impl Pack {
    /// Opens the pack at `path`. For a [split](Self::split) pack, give the path of any part, or the path
    /// without the part number if no file has that name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_within(path.as_ref(), ParseLimit::NONE)
    }

    pub(crate) fn open_within(path: &Path, parse_limit: ParseLimit) -> Result<Self> {
        let path = parts::resolve(path);
        let window = Window::open(&path, "Check the path")?;
        let name = window.name.clone();
        let windows =
            if parts::is_part(&window)? { parts::open(&path, window)? } else { vec![window] };
        Self::read(Bytes { windows, name }, Some(path), parse_limit)
    }

    /// Removes the multi-token prediction head: see [`Manifest::drop_draft_head`]. Afterwards the pack can be
    /// run, but not copied.
    pub fn drop_draft_head(&mut self) {
        self.index.manifest.drop_draft_head();
    }

    /// Opens a pack that is embedded in `file`: `len` bytes at `offset`, with any alignment.
    pub fn from_file(file: File, offset: u64, len: u64) -> Result<Self> {
        Self::from_parts([(file, offset, len)], ParseLimit::NONE)
    }

    /// Opens a [split](Self::split) pack from its parts, in order. Each is a file, an offset at any
    /// alignment, and a length. An unsplit pack can be given as a single part.
    ///
    /// Fails if parsing the index would exceed `parse_limit`.
    pub fn from_parts(
        parts: impl IntoIterator<Item = (File, u64, u64)>,
        parse_limit: ParseLimit,
    ) -> Result<Self> {
        let parts: Vec<_> = parts.into_iter().collect();
        let count = parts.len();
        let name = match parts[..] {
            [] => return Err(Error::missing("the pack", "Give at least one part")),
            [(_, offset, _)] => format!("the pack at byte {offset} of its file"),
            _ => format!("the pack in {count} parts"),
        };
        let window = |(number, (file, offset, len))| {
            let name = match count {
                1 => name.clone(),
                _ => format!("part {number} of those given (at byte {offset} of its file)"),
            };
            Window::new(file, offset, len, name)
        };
        let mut windows = (1..).zip(parts).map(window).collect::<Result<Vec<_>>>()?;
        if count > 1 || parts::is_part(&windows[0])? {
            windows = parts::join(windows.into_iter().map(Ok))?;
        }
        Self::read(Bytes { windows, name }, None, parse_limit)
    }

    fn read(mut bytes: Bytes, path: Option<PathBuf>, parse_limit: ParseLimit) -> Result<Self> {
        let header = bytes.header()?;
        Error::check_len(&bytes.name, header.pack_len, bytes.len())?;
        bytes.truncate(header.pack_len);

        parse_limit.check(&bytes.name, INDEX_FACTOR * header.index.extent.len)?;
        let damaged = |problem: String| Error::damaged(&bytes.name, problem);
        let index: Index = serde_json::from_slice(&bytes.load("its index", header.index)?)
            .map_err(|problem| damaged(format!("its index cannot be read: {problem}")))?;
        let end = header.index.extent.offset;
        validate::manifest(&index.manifest, end).map_err(damaged)?;
        if index.text_files.len() > MAX_TEXT_FILES {
            return Err(damaged(format!("it has more than {MAX_TEXT_FILES} text files")));
        }
        for (name, &section) in &index.text_files {
            if !section.fits(MAX_TEXT_BYTES, end) {
                return Err(damaged(text_too_long(name)));
            }
            bytes.check(name, section)?;
        }
        Ok(Self { bytes, path, header, index })
    }

    /// Opens another handle on the same files. This works even if they have since been deleted or replaced.
    pub fn try_clone(&self) -> Result<Self> {
        let window = |window: &Window| {
            let file = window.file.try_clone().map_err(Error::io("open", &window.name))?;
            Ok(Window { file, name: window.name.clone(), ..*window })
        };
        let windows = self.bytes.windows.iter().map(window).collect::<Result<_>>()?;
        let bytes = Bytes { windows, name: self.bytes.name.clone() };
        Ok(Self { bytes, path: self.path.clone(), header: self.header, index: self.index.clone() })
    }

    /// What the model computes, and where its weights lie.
    pub fn manifest(&self) -> &Manifest {
        &self.index.manifest
    }

    /// Reads the tokenizer's files. The pack keeps no copy of them in memory.
    pub fn text_files(&self) -> Result<TextFiles> {
        let load =
            |(name, &section): (&String, _)| Ok((name.clone(), self.bytes.load(name, section)?));
        self.text_sections().map(load).collect()
    }

    /// The size of the tokenizer's files.
    pub fn text_bytes(&self) -> u64 {
        self.text_sections().map(|(_, section)| section.extent.len).sum()
    }

    fn text_sections(&self) -> impl Iterator<Item = (&String, &Section)> {
        self.index.text_files.iter().filter(|(name, _)| *name != panel_checksums::NAME)
    }

    pub(crate) fn has_text(&self, name: &str) -> bool {
        self.index.text_files.contains_key(name)
    }

    pub(crate) fn text_file(&self, name: &str) -> Option<Vec<u8>> {
        self.bytes.load(name, *self.index.text_files.get(name)?).ok()
    }

    /// The byte ranges that make up the pack when concatenated, as (file, offset, length). There is one for each part.
    pub fn windows(&self) -> impl ExactSizeIterator<Item = (&File, u64, u64)> {
        self.bytes.windows.iter().map(|window| (&window.file, window.offset, window.len))
    }

    /// Whether any window starts off a block boundary in its file. Reading an extent with direct I/O can then
    /// take one extra block.
    pub fn is_skewed(&self) -> bool {
        self.windows().any(|(_, offset, _)| !offset.is_multiple_of(EXTENT_ALIGN))
    }

    /// The file of the first [window](Self::windows), which is all of a pack that was not split.
    pub fn file(&self) -> &File {
        &self.bytes.windows[0].file
    }

    /// The size of the pack.
    #[expect(clippy::len_without_is_empty, reason = "a pack is never empty")]
    pub fn len(&self) -> u64 {
        self.bytes.len()
    }

    /// The name to use in messages: the pack's path, if it has one.
    pub fn name(&self) -> &str {
        &self.bytes.name
    }

    /// The file that [`open`](Self::open) found: the pack, or one of its parts.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Verifies all weights against their checksums, using little memory and without filling the page cache.
    pub fn verify(&self) -> Result<()> {
        self.manifest().layout.extents().try_for_each(|(extent, checksum)| {
            self.bytes.check(&extent.name(), Section { extent, checksum })
        })?;
        self.verify_panel_checksums()
    }

    pub(crate) fn copy_text(&self, sink: &mut dyn TextSink) -> Result<()> {
        self.text_sections().try_for_each(|(name, &section)| {
            sink.begin(name);
            let failed = Error::io("copy the text files of", self.name());
            self.bytes.pass(name, section, |_, bytes| sink.write_all(bytes).map_err(&failed))
        })
    }
}
