//! Packs in parts, and the ways in which a set of them goes wrong.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
};

use ganglion_model::{Cache, Pack, Quant, checksum};
use tempfile::{NamedTempFile, TempDir};

use crate::{fixtures::*, packs::assert_has_panel_checksums};

/// Small enough that the fixed extent spans several parts.
const MOST: u64 = 25_000;

struct Set {
    whole: Converted,
    folder: TempDir,
    base: PathBuf,
    paths: Vec<PathBuf>,
}

impl Set {
    fn new(quant: Quant) -> Self {
        let whole = Converted::new(asset("tiny-granite"), Some(quant));
        let folder = TempDir::new().unwrap();
        let base = folder.path().join("modèle 1.5.pack");
        let paths = whole.pack.split(&base, MOST).unwrap();
        Self { whole, folder, base, paths }
    }

    /// Each of these parts inside a file of its own, at an odd offset.
    fn embedded(&self, indices: impl IntoIterator<Item = usize>) -> Vec<(File, u64, u64)> {
        let embed = |index: usize| {
            let (bytes, mut file) = (fs::read(&self.paths[index]).unwrap(), tempfile::tempfile()?);
            file.write_all(&[&vec![7; 1000 * index], &bytes, &b"more"[..]].concat())?;
            std::io::Result::Ok((file, 1000 * index as u64, bytes.len() as u64))
        };
        indices.into_iter().map(|index| embed(index).unwrap()).collect()
    }

    #[track_caller]
    fn assert_is(&self, pack: &Pack) {
        pack.verify().unwrap();
        assert_eq!(pack.manifest(), self.whole.pack.manifest());
        assert!(pack.text_files().unwrap() == self.whole.pack.text_files().unwrap());
        assert_eq!(pack.windows().map(|(_, _, len)| len).sum::<u64>(), self.whole.pack.len());
    }
}

#[test]
fn parts_are_small_enough_and_hold_what_the_format_says() {
    let set = Set::new(Quant::Q4_0);
    assert!(set.whole.pack.manifest().layout.fixed.len > MOST);
    assert_eq!(set.paths.len(), set.whole.bytes.len().div_ceil(20_480));
    assert_eq!(files_in(set.folder.path()).len(), set.paths.len());
    for ((number, path), share) in (1_u64..).zip(&set.paths).zip(set.whole.bytes.chunks(20_480)) {
        assert!(path.ends_with(format!("modèle 1.5.pack.{number:03}")));
        let (pack, share_len) = (&set.whole.bytes, 20_480_u64.to_le_bytes());
        let mut part = [b"GANGPART", &[1, 0, 0, 0][..], &pack[12..16]].concat();
        part.extend([&number.to_le_bytes(), &share_len, &pack[32..40]].concat());
        part.extend(checksum(&part).to_le_bytes());
        part.resize(4096, 0);
        part.extend(share);
        assert!(part.len() as u64 <= MOST && fs::read(path).unwrap() == part, "part {number}");
    }
}

#[test]
fn a_set_opens_by_any_part_or_by_the_name_they_share() {
    let set = Set::new(Quant::Q4_0);
    for path in [&set.base, &set.paths[0], &set.paths[2]] {
        let pack = Pack::open(path).unwrap();
        set.assert_is(&pack);
        assert!(!pack.is_skewed());
        let found = Cache::new(set.folder.path().join("cache")).find(&open(path).unwrap(), None);
        set.assert_is(&found.unwrap().unwrap());
    }
    assert!(Converted::new(&set.base, None).bytes == set.whole.bytes);
}

#[test]
fn parts_open_inside_other_files_at_any_alignment() {
    let set = Set::new(Quant::Q4_0);
    let count = set.paths.len();
    let pack = Pack::from_parts(set.embedded(0..count), ganglion_model::ParseLimit::NONE).unwrap();
    set.assert_is(&pack);
    let (_, first_offset, _) = pack.windows().next().unwrap();
    assert!(pack.is_skewed() && first_offset.is_multiple_of(4096));

    let refused = |parts, words: &str| {
        assert_says(Pack::from_parts(set.embedded(parts), ganglion_model::ParseLimit::NONE), words);
    };
    refused(vec![], "at least one part");
    refused(vec![0], &format!("part 2 of a pack in {count} parts: not found"));
    refused(vec![0, 2], &format!("part 3 of {count}, in the place of part 2"));
    refused((0..count).chain([0]).collect(), "this is part 1");
    let mut parts = set.embedded(0..count);
    parts[1].2 -= 1;
    assert_says(
        Pack::from_parts(parts, ganglion_model::ParseLimit::NONE),
        "part 2 of those given (at byte 1000 of its file) is trunc",
    );
}

#[test]
fn a_missing_truncated_swapped_or_foreign_part_is_named() {
    let (set, other) = (Set::new(Quant::Q4_0), Set::new(Quant::Q8_0));
    let [first, second, third] = [0, 1, 2].map(|index| fs::read(&set.paths[index]).unwrap());
    let changed = |at: usize| [&second[..at], &[second[at] ^ 2], &second[at + 1..]].concat();
    for (bytes, words) in [
        (&second[..second.len() - 1], " is truncated"),
        (&second[..5], " is truncated"),
        (&[], ": the file is empty"),
        (&third, ": this is part 3"),
        (&fs::read(&other.paths[1]).unwrap(), ": this is from another pack"),
        (&set.whole.bytes, ": this is not a part"),
        (&changed(8), ": the part is of version 3"),
        (&changed(16), " is damaged"),
    ] {
        fs::write(&set.paths[1], bytes).unwrap();
        assert_says(Pack::open(&set.base), &format!(".pack.002{words}"));
    }
    fs::remove_file(&set.paths[1]).unwrap();
    assert_says(Pack::open(&set.base), ".pack.002: not found. It is part 2");
    fs::write(&set.paths[1], second).unwrap();
    fs::remove_file(&set.paths[0]).unwrap();
    assert_says(open(&set.base).unwrap().manifest(None), ".pack.001: not found");

    let renamed = NamedTempFile::new().unwrap();
    fs::write(&renamed, first).unwrap();
    assert_says(Pack::open(&renamed), "names that end in .001");
}

#[test]
fn a_shorter_split_replaces_a_longer_one_and_what_a_crash_left() {
    let set = Set::new(Quant::Q4_0);
    let beside = |end: &str| set.base.with_added_extension(end);
    for name in ["002.partial", "700.partial", "2024"] {
        fs::write(beside(name), "not a part").unwrap();
    }
    let paths = Pack::open(&set.base).unwrap().split(&set.base, u64::MAX).unwrap();
    assert_eq!(paths, [beside("001")]);
    let mut files = files_in(set.folder.path());
    files.sort();
    assert_eq!(files, ["modèle 1.5.pack.001", "modèle 1.5.pack.2024"]);
    set.assert_is(&Pack::open(&set.base).unwrap());
}

#[test]
fn a_split_that_fails_leaves_the_old_set_and_nothing_else() {
    let set = Set::new(Quant::Q4_0);
    assert_says(set.whole.pack.split(&set.base, 8191), "at least 8 KiB");
    assert_says(set.whole.pack.split(set.folder.path(), MOST), "not a file");

    let file = NamedTempFile::new().unwrap();
    fs::write(&file, &set.whole.bytes).unwrap();
    let shrinking = Pack::open(&file).unwrap();
    file.as_file().set_len(shrinking.len() / 2).unwrap();
    for base in [set.base.clone(), set.folder.path().join("new/model.pack")] {
        assert_says(shrinking.split(base, 2 * MOST), "shrunk");
    }
    assert_eq!(files_in(set.folder.path()).len(), set.paths.len());
    set.assert_is(&Pack::open(&set.base).unwrap());
}

#[test]
fn the_parts_of_an_older_pack_gain_panel_checksums_as_its_copy_does() {
    let (old, folder) = (asset("formats/version-2.pack"), TempDir::new().unwrap());
    let paths = Pack::open(&old).unwrap().split(folder.path().join("parts"), MOST).unwrap();
    let joined = Converted::new(&paths[0], None);
    assert_has_panel_checksums(&joined);
    assert!(joined.bytes == Converted::new(&old, None).bytes);
    let stored = Pack::open(&paths[0]).unwrap().panel_checksums().unwrap();
    assert_eq!(stored, joined.pack.panel_checksums().unwrap());
}
