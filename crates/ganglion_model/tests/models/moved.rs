//! Packs in the cache whose sources are renamed, changed or deleted.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ganglion_model::{Cache, Conversion, Quant, SourceState};
use tempfile::TempDir;

use crate::fixtures::*;

struct Disk {
    folder: TempDir,
    cache: Cache,
}

impl Disk {
    /// It has the models `a/llama` and `a/llama.gguf`.
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        copy_into("tiny-llama", &folder.path().join("a/llama"));
        fs::copy(asset("tiny-llama.gguf"), folder.path().join("a/llama.gguf")).unwrap();
        Self { cache: Cache::new(folder.path().join("cache")), folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the path of the pack's record of its source.
    fn convert(&self, model: impl AsRef<Path>, quant: Option<Quant>) -> PathBuf {
        let source = open(self.folder.path().join(model)).unwrap();
        let pack = self.cache.convert(&source, Conversion { quant, ..Conversion::default() });
        pack.unwrap().path().unwrap().with_added_extension("origin")
    }

    fn has_pack(&self, model: &str, quant: Option<Quant>) -> bool {
        self.cache.find(&open(self.path(model)).unwrap(), quant).unwrap().is_some()
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn states(&self) -> Vec<SourceState> {
        let entries = self.cache.entries().unwrap();
        entries.iter().map(|entry| self.cache.source_state(entry).unwrap()).collect()
    }
}

#[test]
fn a_renamed_folder_finds_its_packs_in_every_quantization() {
    let disk = Disk::new();
    _ = [None, Some(Quant::F16)].map(|quant| disk.convert("a/llama", quant));
    disk.rename("a/llama", "renamed");
    assert!(disk.has_pack("renamed", None) && disk.has_pack("renamed", Some(Quant::F16)));
    assert_eq!(disk.states(), [SourceState::Present; 2]);
    assert!(files_in(disk.cache.folder()).iter().all(|name| name.starts_with("renamed-")));
}

#[test]
fn a_renamed_file_leaves_no_other_pack_behind() {
    let disk = Disk::new();
    disk.convert("a/llama.gguf", None);
    disk.rename("a/llama.gguf", "b.gguf");
    assert!(!disk.has_pack("b.gguf", None));
    assert_eq!(files_in(disk.cache.folder()), [""; 0]);
}

#[test]
fn a_copy_with_the_same_times_neither_takes_nor_removes_the_original_s_pack() {
    let disk = Disk::new();
    disk.convert("a/llama.gguf", None);
    let modified = disk.path("a/llama.gguf").metadata().unwrap().modified().unwrap();
    fs::copy(disk.path("a/llama.gguf"), disk.path("b.gguf")).unwrap();
    let copy = fs::File::options().write(true).open(disk.path("b.gguf")).unwrap();
    copy.set_modified(modified).unwrap();
    assert!(!disk.has_pack("b.gguf", None) && disk.has_pack("a/llama.gguf", None));
}

#[test]
fn a_source_is_present_then_changed_then_gone() {
    let disk = Disk::new();
    disk.convert("a/llama", None);
    assert_eq!(disk.states(), [SourceState::Present]);
    fs::write(disk.path("a/llama/config.json"), "{}").unwrap();
    assert_eq!(disk.states(), [SourceState::Changed]);
    fs::remove_dir_all(disk.path("a")).unwrap();
    assert_eq!(disk.states(), [SourceState::Gone]);
}

/// A test cannot unmount a disk, so the record is made to say that the source was on another.
#[test]
fn a_source_that_was_on_another_volume_has_not_gone() {
    for (key, other) in [("mount_point", r#""/media/stick""#), ("mark", r#"{"bytes": 1}"#)] {
        let disk = Disk::new();
        let path = disk.convert("a/llama.gguf", None);
        let mut record: serde_json::Value =
            serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        for volume in record["volumes"].as_object_mut().unwrap().values_mut() {
            volume[key] = other.parse().unwrap();
        }
        fs::write(path, record.to_string()).unwrap();
        disk.rename("a/llama.gguf", "b.gguf");
        assert!(!disk.has_pack("b.gguf", None));
        assert_eq!(disk.states(), [SourceState::Unreachable]);
    }
}

#[test]
fn a_pack_without_a_record_is_found_and_is_unknown_only_until_then() {
    let disk = Disk::new();
    let forget = |model| fs::remove_file(disk.convert(model, None)).unwrap();
    forget("a/llama");
    assert_eq!(disk.states(), [SourceState::Unknown]);
    assert!(disk.has_pack("a/llama", None));
    assert_eq!(disk.states(), [SourceState::Present]);

    forget("a/llama");
    disk.rename("a/llama", "b");
    assert!(disk.has_pack("b", None));

    forget("b");
    fs::write(disk.path("b/generation_config.json"), "{ }").unwrap();
    assert!(!disk.has_pack("b", None));
    assert_eq!(disk.states(), [SourceState::Changed]);
}
