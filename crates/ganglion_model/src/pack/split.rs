//! Writing a pack in parts.
//!
//! No part has its name until all are written. The first is the lock for the whole set, and is
//! named last, so a set that has its first part has them all.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use super::{
    Pack,
    bytes::Window,
    parts::{self, PartHeader, Split, number_in, path_of},
};
use crate::{
    EXTENT_ALIGN, Error, Result,
    convert::partial::{self, Partial, WriteOrder},
};

/// Each part is an open file while the pack is in use.
const MAX_PARTS: u64 = 9999;
const CHUNK: usize = 1 << 20;

impl Pack {
    /// The paths that splitting a pack at `base` could overwrite: the first part's path, and any existing
    /// files with a part's name.
    pub fn part_paths(base: &Path) -> Vec<PathBuf> {
        let later = numbered(base, "").filter(|&(number, _)| number > 1).map(|(_, path)| path);
        [path_of(base, 1)].into_iter().chain(later).collect()
    }

    /// Writes the pack as `PATH.001`, `PATH.002` and so on, each at most `most_bytes` long, and returns their
    /// paths. A file at `path` itself is left alone.
    ///
    /// All existing parts with that name are replaced once the new ones are complete. The new parts have
    /// [panel checksums](Self::panel_checksums), even if this pack lacks them.
    pub fn split(&self, path: impl AsRef<Path>, most_bytes: u64) -> Result<Vec<PathBuf>> {
        let base = path.as_ref();
        let appendix = self.missing_panel_checksums(|| Ok(()))?;
        let header = self.header_with(appendix.as_ref());
        let least =
            EXTENT_ALIGN + header.pack_len.div_ceil(MAX_PARTS).next_multiple_of(EXTENT_ALIGN);
        if most_bytes < least {
            let problem = format!("parts of {most_bytes} bytes are too small for this pack");
            let advice = format!("Allow at least {} KiB", least >> 10);
            return Err(Error::unsupported(base.display(), problem, advice));
        }
        if base.file_name().is_none() || base.is_dir() {
            let advice = "Give the pack another path";
            return Err(Error::unsupported(base.display(), "this is not a file", advice));
        }
        let split = Split {
            index_checksum: header.index.checksum,
            pack_len: header.pack_len,
            share: most_bytes - most_bytes % EXTENT_ALIGN - EXTENT_ALIGN,
        };
        let paths: Vec<_> = (1..=split.count()).map(|number| path_of(base, number)).collect();

        let first = Partial::create(&paths[0], || Ok(()))?;
        for (_, path) in numbered(base, partial::SUFFIX).filter(|&(number, _)| number > 1) {
            _ = partial::remove_abandoned(&path);
        }
        first.check_room(split.pack_len + split.count() * EXTENT_ALIGN)?;
        let others = paths[1..].iter().map(|path| Partial::create(path, || Ok(())));
        let others = others.collect::<Result<Vec<_>>>()?;
        let mut reader = self.reader(appendix.as_ref());
        for (number, file) in (1..).zip([&first].into_iter().chain(&others)) {
            self.write_part(&PartHeader { split, number }, &mut reader, file)?;
        }

        let mut old: Vec<_> = numbered(base, "").filter(|(_, path)| is_part(path)).collect();
        old.sort();
        for (_, path) in old {
            fs::remove_file(&path).map_err(Error::io("remove", path.display()))?;
        }
        let mut named = 0;
        let renamed =
            others.into_iter().chain([first]).try_for_each(|it| it.rename().map(|()| named += 1));
        // Without the first they are of no use, and nothing else would remove them.
        if renamed.is_err() {
            paths[1..][..named].iter().for_each(|path| _ = fs::remove_file(path));
        }
        renamed.map(|()| paths)
    }

    fn write_part(&self, header: &PartHeader, pack: &mut impl Read, file: &Partial) -> Result<()> {
        let len = header.split.share_of(header.number);
        file.reserve(EXTENT_ALIGN + len, WriteOrder::Sequential)?;
        file.write_at(&header.encode(), 0)?;
        let mut buffer = vec![0; CHUNK];
        for offset in (0..len).step_by(CHUNK) {
            buffer.truncate((len - offset).min(CHUNK as u64) as usize);
            pack.read_exact(&mut buffer).map_err(Error::io("read", self.name()))?;
            file.write_at(&buffer, EXTENT_ALIGN + offset)?;
            file.flush_if_due()?;
        }
        file.seal()
    }
}

/// The files that are called `BASE.NUMBER` and then `suffix`, with their numbers.
fn numbered(base: &Path, suffix: &str) -> impl Iterator<Item = (u64, PathBuf)> {
    let folder = base.parent().filter(|folder| !folder.as_os_str().is_empty());
    let entries = fs::read_dir(folder.unwrap_or(Path::new("."))).into_iter().flatten().flatten();
    entries.filter_map(move |entry| {
        let name = entry.file_name();
        let number = number_in(Path::new(name.to_string_lossy().strip_suffix(suffix)?))?;
        let mut path = path_of(base, number).into_os_string();
        path.push(suffix);
        let path = PathBuf::from(path);
        (path.file_name()? == name).then_some((number, path))
    })
}

/// A file that only has a part's name is someone else's.
fn is_part(path: &Path) -> bool {
    Window::open(path, "").and_then(|window| parts::is_part(&window)).unwrap_or(false)
}
