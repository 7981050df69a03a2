//! A pack in parts: `NAME.001`, `NAME.002` and so on, each a block of header and then its share.
//!
//! The header says which part of which split a file is, so that a set is judged by what its files
//! hold and not by what they are called.

use std::{
    iter,
    path::{Path, PathBuf},
};

use super::bytes::Window;
use crate::{EXTENT_ALIGN, Error, Result, checksum};

const MAGIC: &[u8; 8] = b"GANGPART";
const VERSION: u32 = 1;

/// What the parts of one split have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Split {
    /// The checksum of the pack's index, which holds all its other checksums.
    pub index_checksum: u32,
    pub pack_len: u64,
    /// The share of each part but the last. It is whole blocks, and at least one.
    pub share: u64,
}

impl Split {
    pub fn count(self) -> u64 {
        self.pack_len.div_ceil(self.share)
    }

    /// How many bytes of the pack a part holds. Parts are numbered from 1.
    pub fn share_of(self, number: u64) -> u64 {
        self.share.min(self.pack_len - (number - 1) * self.share)
    }
}

pub(super) struct PartHeader {
    pub split: Split,
    pub number: u64,
}

impl PartHeader {
    const LEN: usize = 44;

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(self.split.index_checksum.to_le_bytes());
        bytes.extend(self.number.to_le_bytes());
        bytes.extend(self.split.share.to_le_bytes());
        bytes.extend(self.split.pack_len.to_le_bytes());
        bytes.extend(checksum(&bytes).to_le_bytes());
        bytes
    }

    pub fn read(window: &Window) -> Result<Self> {
        let (bytes, file) = (window.head()?, &window.name);
        if !starts_like_one(&bytes) {
            let advice = "Use the files that `ganglion pack --split` wrote";
            return Err(Error::unsupported(file, "this is not a part of a pack", advice));
        }
        Error::check_len(file, Self::LEN as u64, window.len)?;
        let u32_at = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let u64_at = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        if u32_at(8) != VERSION {
            let problem =
                format!("the part is of version {}, and this release reads {VERSION}", u32_at(8));
            return Err(Error::unsupported(file, problem, "Update Ganglion, or split it again"));
        }
        if u32_at(40) != checksum(&bytes[..40]) {
            return Err(Error::damaged(file, "its header fails its checksum"));
        }
        let split = Split { index_checksum: u32_at(12), share: u64_at(24), pack_len: u64_at(32) };
        let (number, share) = (u64_at(16), split.share);
        if share == 0 || share % EXTENT_ALIGN != 0 || !(1..=split.count()).contains(&number) {
            return Err(Error::damaged(file, "its header is inconsistent"));
        }
        Ok(Self { split, number })
    }
}

/// Whether a file with these first bytes is a part, or what is left of one.
pub(crate) fn starts_like_one(head: &[u8]) -> bool {
    head.starts_with(MAGIC) || MAGIC.starts_with(head)
}

pub(super) fn is_part(window: &Window) -> Result<bool> {
    Ok(window.head()?.starts_with(MAGIC))
}

pub(super) fn path_of(base: &Path, number: u64) -> PathBuf {
    base.with_added_extension(format!("{number:03}"))
}

/// The number that ends a part's path.
pub(super) fn number_in(path: &Path) -> Option<u64> {
    let digits = path.extension()?.to_str()?;
    digits.parse().ok().filter(|number| format!("{number:03}") == digits)
}

/// `path`, unless nothing is there and it is the name that some parts share. The second part is
/// looked for too, so that a set without its first is told what it lacks.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let mut paths = [path.to_owned(), path_of(path, 1), path_of(path, 2)].into_iter();
    paths.find(|path| path.exists()).unwrap_or_else(|| path.to_owned())
}

/// The shares of the set that `found`, the part at `path`, belongs to.
pub(super) fn open(path: &Path, found: Window) -> Result<Vec<Window>> {
    let count = PartHeader::read(&found)?.split.count();
    if count == 1 && number_in(path).is_none_or(|number| number == 1) {
        return join(iter::once(Ok(found)));
    }
    if number_in(path).is_none() {
        let problem = format!("this is one of {count} parts of a pack");
        let advice = "Keep them in one folder, with names that end in .001, .002 and so on";
        return Err(Error::unsupported(found.name, problem, advice));
    }
    let base = path.with_extension("");
    let part = |number| {
        let advice = format!("It is part {number} of a pack in {count} parts: copy them all here");
        Window::open(&path_of(&base, number), &advice)
    };
    let first = part(1)?;
    let count = PartHeader::read(&first)?.split.count();
    let others = (2..=count).map(part);
    // A part that the first does not call for is not to be passed over in silence.
    let stray = number_in(path).is_some_and(|number| number > count).then_some(Ok(found));
    join(iter::once(Ok(first)).chain(others).chain(stray))
}

/// Checks that `parts` are all of one split, in order, and returns their shares.
pub(super) fn join(parts: impl Iterator<Item = Result<Window>>) -> Result<Vec<Window>> {
    let (mut shares, mut split) = (Vec::<Window>::new(), None);
    for (place, part) in (1..).zip(parts) {
        let part = part?;
        let header = PartHeader::read(&part)?;
        if *split.get_or_insert(header.split) != header.split {
            let problem = format!("this is from another pack or split than {}", shares[0].name);
            return Err(Error::unsupported(part.name, problem, "Copy all the parts again"));
        }
        if header.number != place {
            let (number, count) = (header.number, header.split.count());
            let problem = format!("this is part {number} of {count}, in the place of part {place}");
            return Err(Error::unsupported(part.name, problem, "Give each part once, in order"));
        }
        let len = header.split.share_of(place);
        Error::check_len(&part.name, len.saturating_add(EXTENT_ALIGN), part.len)?;
        shares.push(Window { offset: part.offset + EXTENT_ALIGN, len, ..part });
    }
    let (given, count) = (shares.len() as u64, split.map_or(1, Split::count));
    if given < count {
        let part = format!("part {} of a pack in {count} parts", given + 1);
        return Err(Error::missing(part, "Give all of them, in order"));
    }
    Ok(shares)
}
