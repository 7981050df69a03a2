//! The cache, and what a conversion leaves behind when it does not finish.

use std::{
    fs::{self, File, FileTimes},
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, SystemTime},
};

use ganglion_model::{Cache, Conversion, Error, HubSettings, Progress, Quant};
use tempfile::TempDir;

use crate::{fixtures::*, writers::Safetensors};

fn new_cache() -> (TempDir, Cache) {
    let parent = TempDir::new().unwrap();
    let cache = Cache::new(parent.path().join("cache/ganglion"));
    (parent, cache)
}

#[track_caller]
fn assert_has_one_pack(cache: &Cache) {
    let mut files = files_in(cache.folder());
    files.sort();
    assert_eq!(files[1..], [format!("{}.origin", files[0])]);
}

#[test]
fn a_model_is_found_once_converted_and_only_in_that_quantization() {
    let ((_parent, cache), source) = (new_cache(), open(asset("tiny-llama")).unwrap());
    assert!(cache.find(&source, None).unwrap().is_none());
    let pack = cache.convert(&source, Conversion::default()).unwrap();

    let respelled = open(asset("tiny-granite/../tiny-llama/")).unwrap();
    assert_eq!(cache.find(&respelled, Some(Quant::Q4KM)).unwrap().unwrap().path(), pack.path());
    assert!(cache.find(&source, Some(Quant::F16)).unwrap().is_none());
    assert!(cache.find(&open(asset("tiny-llama.gguf")).unwrap(), None).unwrap().is_none());
}

#[test]
fn a_changed_source_is_converted_again_and_its_old_pack_removed() {
    let ((_parent, cache), folder) = (new_cache(), copy_of("tiny-llama"));
    let convert = || {
        cache.convert(&open(&folder).unwrap(), Conversion::default()).unwrap().manifest().clone()
    };
    let before = convert();
    Safetensors::edit(&folder, |file| file.0.get_mut("model.norm.weight").unwrap().2.fill(0));
    assert!(cache.find(&open(&folder).unwrap(), None).unwrap().is_none());
    assert_ne!(convert().layout.fixed_checksum, before.layout.fixed_checksum);
    assert_has_one_pack(&cache);
}

#[test]
fn a_gguf_file_that_is_replaced_by_one_of_its_size_is_converted_again() {
    let ((_parent, cache), folder) = (new_cache(), TempDir::new().unwrap());
    let (path, mut bytes) =
        (folder.path().join("model"), fs::read(asset("tiny-llama.gguf")).unwrap());
    let convert = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        cache.convert(&open(&path).unwrap(), Conversion::default()).unwrap().manifest().clone()
    };
    let before = convert(&bytes);
    bytes[500_000] ^= 1;
    assert!(convert(&bytes) != before);
    assert_has_one_pack(&cache);
}

#[test]
fn a_source_that_is_rewritten_with_its_size_and_time_restored_is_converted_again() {
    let ((_parent, cache), folder) = (new_cache(), copy_of("tiny-llama"));
    let convert = || {
        cache.convert(&open(&folder).unwrap(), Conversion::default()).unwrap().manifest().clone()
    };
    let (before, path) = (convert(), folder.path().join("model.safetensors"));
    let (mut bytes, modified) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified());
    bytes[100_000..200_000].fill(0);
    fs::write(&path, bytes).unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(modified.unwrap()).unwrap();
    assert!(convert() != before);
    assert_has_one_pack(&cache);
}

#[test]
fn a_source_that_changes_while_it_is_read_makes_no_pack() {
    let ((parent, cache), folder) = (new_cache(), copy_of("tiny-llama"));
    let mut progress = |_| fs::write(folder.path().join("generation_config.json"), "{}").unwrap();
    let conversion = Conversion { progress: Some(&mut progress), ..Conversion::default() };
    assert_says(
        cache.convert(&open(&folder).unwrap(), conversion),
        "changed while it was being read",
    );
    assert_eq!(files_in(parent.path()), [""; 0]);
}

#[test]
fn a_damaged_pack_in_the_cache_is_made_again() {
    let ((_parent, cache), source) = (new_cache(), open(asset("tiny-llama.gguf")).unwrap());
    let path = cache.convert(&source, Conversion::default()).unwrap().path().unwrap().to_owned();
    File::options().write(true).open(path).unwrap().set_len(5000).unwrap();
    assert!(cache.find(&source, None).unwrap().is_none());
    cache.convert(&source, Conversion::default()).unwrap().verify().unwrap();
}

#[test]
fn progress_runs_from_nothing_to_all_the_weights() {
    let ((_parent, cache), mut seen) = (new_cache(), Vec::new());
    let mut progress = |progress| seen.push(progress);
    let conversion = Conversion { progress: Some(&mut progress), ..Conversion::default() };
    cache.convert(&open(asset("tiny-granite")).unwrap(), conversion).unwrap();

    let tensors = Safetensors::read(asset("tiny-granite/model.safetensors")).0;
    let total = tensors.values().map(|(.., bytes)| bytes.len() as u64).sum();
    assert_eq!(seen.first(), Some(&Progress { done: 0, total }));
    assert_eq!(seen.last(), Some(&Progress { done: total, total }));
    assert!(seen.is_sorted_by_key(|progress| progress.done));
}

#[test]
fn a_cancelled_conversion_leaves_nothing() {
    let ((parent, cache), cancel) = (new_cache(), AtomicBool::new(false));
    let mut progress = |progress: Progress| cancel.store(progress.done > 0, Ordering::Relaxed);
    let conversion = Conversion {
        progress: Some(&mut progress),
        cancel: Some(&cancel),
        ..Conversion::default()
    };
    let outcome = cache.convert(&open(asset("tiny-granite")).unwrap(), conversion);
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!(files_in(parent.path()), [""; 0]);
}

#[test]
fn what_a_killed_process_left_is_cleared_but_not_a_living_one_s_file_or_the_user_s() {
    let (_parent, cache) = new_cache();
    fs::create_dir_all(cache.folder()).unwrap();
    let [dead, living] =
        ["dead", "living"].map(|it| format!("{it}-0000000a.kept.0000000b.pack.partial"));
    for name in [&dead, "mine.pack.partial"] {
        fs::write(cache.folder().join(name), "half").unwrap();
    }
    let held = File::create(cache.folder().join(&living)).unwrap();
    held.lock().unwrap();
    cache.convert(&open(asset("tiny-llama.gguf")).unwrap(), Conversion::default()).unwrap();
    let mut left = files_in(cache.folder());
    left.retain(|name| !name.starts_with("tiny-llama"));
    left.sort();
    assert_eq!(left, [&living, "mine.pack.partial"]);
}

#[test]
fn a_partial_file_is_taken_over_with_none_of_its_bytes() {
    let (folder, source) = (TempDir::new().unwrap(), open(asset("tiny-llama.gguf")).unwrap());
    fs::write(folder.path().join("model.pack.partial"), vec![0xAA; 2 << 20]).unwrap();
    source.convert(folder.path().join("model.pack"), Conversion::default()).unwrap();
    assert_eq!(files_in(folder.path()), ["model.pack"]);
    assert!(
        fs::read(folder.path().join("model.pack")).unwrap() == Converted::of(&source, None).bytes
    );
}

#[test]
fn of_several_that_want_a_model_one_converts_it() {
    let ((_parent, cache), start) = (new_cache(), Barrier::new(3));
    let convert = || {
        let (source, mut converted) = (open(asset("tiny-granite")).unwrap(), false);
        let mut progress = |_| converted = true;
        start.wait();
        let conversion = Conversion { progress: Some(&mut progress), ..Conversion::default() };
        cache.convert(&source, conversion).unwrap().verify().unwrap();
        usize::from(converted)
    };
    let converted =
        thread::scope(|scope| [(); 3].map(|()| scope.spawn(convert)).map(|t| t.join().unwrap()));
    assert_eq!(converted.iter().sum::<usize>(), 1);
    assert_has_one_pack(&cache);
}

#[test]
fn an_entry_is_last_used_when_it_is_found_and_not_when_it_is_listed() {
    let ((_parent, cache), source) = (new_cache(), open(asset("tiny-llama.gguf")).unwrap());
    let pack = cache.convert(&source, Conversion::default()).unwrap();
    let then = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
    let file = File::options().write(true).open(pack.path().unwrap()).unwrap();
    file.set_times(FileTimes::new().set_accessed(then).set_modified(then)).unwrap();
    let last_used = || cache.entries().unwrap()[0].last_used;
    assert_eq!([last_used(), last_used()], [then; 2]);
    cache.find(&source, None).unwrap();
    assert!(last_used() > then);
}

#[test]
fn a_model_s_entries_are_not_its_namesake_s_and_outlive_it() {
    let ((_parent, cache), parent) = (new_cache(), TempDir::new().unwrap());
    let [first, second] = ["a/model", "b/model"].map(|name| parent.path().join(name));
    for folder in [&first, &second] {
        copy_into("tiny-llama", folder);
        cache.convert(&open(folder).unwrap(), Conversion::default()).unwrap();
    }
    let [entry] = &cache.entries_of_with(&first, HubSettings::new("")).unwrap()[..] else {
        panic!("not one entry")
    };
    assert_eq!(
        cache.entries_of_with(&entry.path, HubSettings::new("")).unwrap()[0].path,
        entry.path
    );
    cache.remove(entry).unwrap();
    assert!(cache.find(&open(&second).unwrap(), None).unwrap().is_some());

    fs::remove_dir_all(&second).unwrap();
    let mut entry = cache.entries_of_with("model", HubSettings::new("")).unwrap().remove(0);
    entry.path = first.join("config.json");
    assert_says(cache.remove(&entry), "not one of the cache's files");
}

#[test]
fn a_pack_replaces_neither_its_source_nor_a_folder() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::copy(asset("tiny-llama.gguf"), &path).unwrap();
    let source = open(&path).unwrap();
    assert_says(source.convert(&path, Conversion::default()), "the output would replace");
    assert_says(source.convert(&folder, Conversion::default()), "not a file");
}
