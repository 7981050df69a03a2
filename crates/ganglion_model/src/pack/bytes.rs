//! A pack's bytes, which are one range of a file or several ranges concatenated.

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    path::Path,
};

use super::header::{Header, MAGIC, Section};
use crate::{
    Checksum, Error, Extent, Result, checksum,
    disk::{self, RangeReader},
    source::sniff,
};

/// How much is read at a time to check a checksum.
const CHUNK: usize = 256 << 10;

/// A range of a file.
#[derive(Debug)]
pub(crate) struct Window {
    pub file: File,
    pub offset: u64,
    pub len: u64,
    pub name: String,
}

impl Window {
    /// As much of the range as the file has.
    pub fn new(file: File, offset: u64, len: u64, name: String) -> Result<Self> {
        let file_len = file.metadata().map_err(Error::io("open", &name))?.len();
        Ok(Self { file, offset, len: len.min(file_len.saturating_sub(offset)), name })
    }

    /// The whole file at `path`. The `advice` is for when there is none.
    pub fn open(path: &Path, advice: &str) -> Result<Self> {
        let name = path.display().to_string();
        // Its conversion, or whoever copied it here, has left it in the cache.
        #[cfg(windows)]
        ganglion_flash::windows::purge_cache(path);
        let file = File::open(path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::missing(&name, advice),
            _ => Error::io("open", &name)(cause),
        })?;
        Self::new(file, 0, u64::MAX, name)
    }

    /// Its first bytes, unless they are what a failed download leaves.
    pub fn head(&self) -> Result<Vec<u8>> {
        let mut head = vec![0; self.len.min(sniff::HEAD_BYTES) as usize];
        RangeReader::new(&self.file, self.offset..self.offset + head.len() as u64)
            .read_exact(&mut head)
            .map_err(Error::io("read", &self.name))?;
        sniff::refuse_stand_in(&self.name, &head).map(|()| head)
    }
}

#[derive(Debug)]
pub(crate) struct Bytes {
    /// At least one.
    pub windows: Vec<Window>,
    pub name: String,
}

impl Bytes {
    pub fn len(&self) -> u64 {
        self.windows.iter().map(|window| window.len).sum()
    }

    /// Leaves out what comes after `len` bytes.
    pub fn truncate(&mut self, mut len: u64) {
        for window in &mut self.windows {
            window.len = window.len.min(len);
            len -= window.len;
        }
    }

    /// The ranges of files that `extent` is made of.
    fn ranges(&self, extent: Extent) -> impl Iterator<Item = (&File, Range<u64>)> + Clone {
        let (mut skip, mut left) = (extent.offset, extent.len);
        self.windows.iter().filter_map(move |window| {
            let start = skip.min(window.len);
            let len = left.min(window.len - start);
            (skip, left) = (skip - start, left - len);
            let start = window.offset + start;
            (len > 0).then_some((&window.file, start..start + len))
        })
    }

    pub fn reader(&self, extent: Extent) -> impl Read {
        let rest = self.ranges(extent).map(|(file, range)| RangeReader::new(file, range));
        Joined { current: None, rest }
    }

    /// Reads `extents`, which are small and scattered, into `out` end to end.
    pub fn gather(
        &self,
        extents: impl Iterator<Item = Extent> + Clone,
        out: &mut [u8],
    ) -> Result<()> {
        disk::gather(extents.flat_map(|extent| self.ranges(extent)), out)
            .map_err(Error::io("read", &self.name))
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = vec![0; extent.len as usize];
        self.reader(extent).read_exact(&mut bytes).map_err(Error::io("read", &self.name))?;
        Ok(bytes)
    }

    pub fn header(&self) -> Result<Header> {
        let head = self.windows[0].head()?;
        if !head.starts_with(MAGIC) && !MAGIC.starts_with(&head) {
            let advice = "Convert the model with `ganglion pack`";
            return Err(Error::unsupported(&self.name, "this is not a pack", advice));
        }
        Error::check_len(&self.name, Header::LEN as u64, head.len() as u64)?;
        Header::decode(&self.name, &std::array::from_fn(|i| head[i]))
    }

    pub fn load(&self, what: &str, section: Section) -> Result<Vec<u8>> {
        let bytes = self.read(section.extent)?;
        self.compare(what, checksum(&bytes), section).map(|()| bytes)
    }

    pub fn check(&self, what: &str, section: Section) -> Result<()> {
        self.pass(what, section, |_, _| Ok(()))
    }

    /// Shows `visit` each part of a section, with its offset there, and then checks the whole.
    pub fn pass(
        &self,
        what: &str,
        section: Section,
        mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (len, mut sum) = (section.extent.len, Checksum::default());
        let (mut reader, mut buffer) =
            (self.reader(section.extent), vec![0; len.min(CHUNK as u64) as usize]);
        for offset in (0..len).step_by(CHUNK) {
            buffer.truncate((len - offset).min(CHUNK as u64) as usize);
            reader.read_exact(&mut buffer).map_err(Error::io("read", &self.name))?;
            sum.update(&buffer);
            visit(offset, &buffer)?;
        }
        self.compare(what, sum.finish(), section)
    }

    pub fn compare(&self, what: &str, found: u32, section: Section) -> Result<()> {
        if found != section.checksum {
            return Err(Error::damaged(&self.name, format!("{what} fails its checksum")));
        }
        Ok(())
    }
}

/// Readers one after another. Each is dropped when it is spent.
struct Joined<I: Iterator> {
    current: Option<I::Item>,
    rest: I,
}

impl<I: Iterator<Item: Read>> Read for Joined<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.current.as_mut().map_or(Ok(0), |reader| reader.read(buffer))?;
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            self.current = self.rest.next();
            if self.current.is_none() {
                return Ok(0);
            }
        }
    }
}
