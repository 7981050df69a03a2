//! The pack: the one format that the engine reads. `docs/pack-format.md` describes its bytes.
//!
//! ```text
//! header | fixed extent | embedding table | clusters | text files | index
//! ```

pub(crate) mod cluster_table;
pub(crate) mod header;

use std::{
    fs::File,
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

use header::{Header, Index, MAGIC, Section};

use crate::{
    Checksum, Error, Extent, Manifest, Result, TextFiles, checksum,
    disk::RangeReader,
    manifest::{MAX_TEXT_BYTES, MAX_TEXT_FILES},
    source::sniff,
    validate,
};

/// How much is read at a time to check a checksum.
const CHUNK: usize = 256 << 10;

/// An open pack, whose header, manifest and text files have been checked.
#[derive(Debug)]
pub struct Pack {
    bytes: Bytes,
    path: Option<PathBuf>,
    index: Index,
}

impl Pack {
    /// Opens the pack at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.display().to_string();
        let file = File::open(path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::missing(&name, "Check the path"),
            _ => Error::io("open", &name)(cause),
        })?;
        let len = file.metadata().map_err(Error::io("open", &name))?.len();
        Self::read(Bytes { file, offset: 0, len, name }, Some(path.to_owned()))
    }

    /// Opens a pack that takes `len` bytes of another file from `offset`, at any alignment.
    pub fn from_file(file: File, offset: u64, len: u64) -> Result<Self> {
        let name = format!("the pack at byte {offset} of its file");
        let file_len = file.metadata().map_err(Error::io("open", &name))?.len();
        let len = len.min(file_len.saturating_sub(offset));
        Self::read(Bytes { file, offset, len, name }, None)
    }

    fn read(mut bytes: Bytes, path: Option<PathBuf>) -> Result<Self> {
        let header = bytes.header()?;
        Error::check_len(&bytes.name, header.pack_len, bytes.len)?;
        bytes.len = header.pack_len;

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
                return Err(damaged(format!("{name} is too long")));
            }
            bytes.check(name, section)?;
        }
        Ok(Self { bytes, path, index })
    }

    /// What the model computes, and where its weights lie.
    pub fn manifest(&self) -> &Manifest {
        &self.index.manifest
    }

    /// Reads the tokenizer's files. The pack keeps no copy of them in memory.
    pub fn text_files(&self) -> Result<TextFiles> {
        let load =
            |(name, &section): (&String, _)| Ok((name.clone(), self.bytes.load(name, section)?));
        self.index.text_files.iter().map(load).collect()
    }

    /// The file that holds the pack.
    pub fn file(&self) -> &File {
        &self.bytes.file
    }

    /// Where the pack starts in [`file`](Self::file).
    pub fn offset(&self) -> u64 {
        self.bytes.offset
    }

    /// The size of the pack.
    #[expect(clippy::len_without_is_empty, reason = "a pack is never empty")]
    pub fn len(&self) -> u64 {
        self.bytes.len
    }

    /// What to call the pack in a message: its path, if it has one.
    pub fn name(&self) -> &str {
        &self.bytes.name
    }

    /// The path that was given to [`open`](Self::open).
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Checks the weights against their checksums, in little memory and past the page cache.
    pub fn verify(&self) -> Result<()> {
        self.manifest().layout.extents().try_for_each(|(extent, checksum)| {
            let what = format!("the extent at byte {}", extent.offset);
            self.bytes.check(&what, Section { extent, checksum })
        })
    }

    /// All of the pack's bytes.
    pub(crate) fn reader(&self) -> impl Read {
        self.bytes.reader(Extent { offset: 0, len: self.len() })
    }
}

/// The part of a file that a pack takes.
#[derive(Debug)]
struct Bytes {
    file: File,
    offset: u64,
    len: u64,
    name: String,
}

impl Bytes {
    fn reader(&self, extent: Extent) -> RangeReader<&File> {
        let start = self.offset + extent.offset;
        RangeReader::new(&self.file, start..start + extent.len)
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = vec![0; extent.len as usize];
        self.reader(extent).read_exact(&mut bytes).map_err(Error::io("read", &self.name))?;
        Ok(bytes)
    }

    fn header(&self) -> Result<Header> {
        let head = self.read(Extent { offset: 0, len: self.len.min(sniff::HEAD_BYTES) })?;
        sniff::refuse_stand_in(&self.name, &head)?;
        if !head.starts_with(MAGIC) && !MAGIC.starts_with(&head) {
            let advice = "Convert the model with `ganglion pack`";
            return Err(Error::unsupported(&self.name, "this is not a pack", advice));
        }
        Error::check_len(&self.name, Header::LEN as u64, self.len)?;
        Header::decode(&self.name, &std::array::from_fn(|i| head[i]))
    }

    fn load(&self, what: &str, section: Section) -> Result<Vec<u8>> {
        let bytes = self.read(section.extent)?;
        self.compare(what, checksum(&bytes), section).map(|()| bytes)
    }

    fn check(&self, what: &str, section: Section) -> Result<()> {
        let mut sum = Checksum::default();
        io::copy(&mut BufReader::with_capacity(CHUNK, self.reader(section.extent)), &mut sum)
            .map_err(Error::io("read", &self.name))?;
        self.compare(what, sum.finish(), section)
    }

    fn compare(&self, what: &str, found: u32, section: Section) -> Result<()> {
        if found != section.checksum {
            return Err(Error::damaged(&self.name, format!("{what} fails its checksum")));
        }
        Ok(())
    }
}
