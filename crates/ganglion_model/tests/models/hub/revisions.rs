//! `owner/name@REVISION`.

use std::fs;

use ganglion_model::{Cache, Conversion, HubSettings, Source};
use tempfile::TempDir;

use crate::{
    fixtures::*,
    mock_hub::{ID, MockHub, Reply},
};

const LLAMA: &str = "tiny-llama.gguf";
const GRANITE: &str = "tiny-granite.gguf";

fn source(suffix: &str, settings: HubSettings) -> Source {
    Source::open_with(format!("{ID}{suffix}"), settings).unwrap()
}

#[test]
fn each_revision_is_asked_for_by_name_and_has_a_cache_entry_of_its_own() {
    let (folder, out) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let cache = Cache::new(out.path());
    for (suffix, in_url, file, listed) in [
        ("", "main", LLAMA, ":M-Q8_0"),
        ("@refs/pr/1", "refs%2Fpr%2F1", GRANITE, "@refs/pr/1:M-Q8_0"),
        ("@v1.0:q8_0", "v1.0", LLAMA, "@v1.0:M-Q8_0"),
    ] {
        fs::write(folder.path().join("m-Q8_0.gguf"), fs::read(asset(file)).unwrap()).unwrap();
        let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
        let pack = cache.convert(&source(suffix, hub.settings()), Conversion::default()).unwrap();
        assert!(pack.manifest() == Converted::new(asset(file), None).pack.manifest());
        assert_eq!(
            hub.requests()[0].path,
            format!("/api/models/{ID}/revision/{in_url}?blobs=true")
        );

        let found = cache.find(&open(format!("{ID}{suffix}")).unwrap(), None).unwrap();
        assert_eq!(found.unwrap().path(), pack.path());
        let entries = cache.entries_of_with(format!("{ID}{suffix}"), hub.settings()).unwrap();
        let [entry] = &entries[..] else { panic!() };
        assert_eq!(entry.model, format!("{ID}{listed}"));
    }
    assert_eq!(cache.entries().unwrap().len(), 3);
}

/// Caches that users have are found by these names. The hash is zlib's CRC-32 of `owner/tiny`.
#[test]
fn a_name_without_a_revision_has_only_its_id_in_its_pack_s_name() {
    let hub = MockHub::start(asset("tiny-llama"), |_, _| Reply::Properly);
    let out = TempDir::new().unwrap();
    Cache::new(out.path()).convert(&source("", hub.settings()), Conversion::default()).unwrap();
    assert!(files_in(out.path())[0].starts_with("owner--tiny-3fcc1496.q4_k_m."));
}

#[test]
fn an_unknown_revision_is_refused_as_that() {
    let refuse = |_: &_, _| Reply::Refusal(404, "X-Error-Code: RevisionNotFound\r\n", "");
    let hub = MockHub::start(asset("tiny-llama"), refuse);
    let words = "owner/tiny@v9: the hub answered 404 Not Found. After the @";
    assert_says(source("@v9", hub.settings()).manifest(None), words);
}

#[test]
fn offline_a_revision_gives_its_own_snapshot_and_no_other() {
    let saved = TempDir::new().unwrap();
    let repository = saved.path().join("models--owner--tiny");
    fs::create_dir_all(repository.join("refs/refs/pr")).unwrap();
    for (revision, commit, file) in [("main", "aa", LLAMA), ("refs/pr/1", "bb", GRANITE)] {
        let snapshot = repository.join("snapshots").join(commit);
        fs::create_dir_all(&snapshot).unwrap();
        fs::copy(asset(file), snapshot.join("m-Q8_0.gguf")).unwrap();
        fs::write(repository.join("refs").join(revision), commit).unwrap();
    }
    let mut settings = HubSettings::new("");
    (settings.cache, settings.offline) = (Some(saved.path().to_owned()), true);
    let manifest = |suffix| source(suffix, settings.clone()).manifest(None);
    for (suffix, file) in [("", LLAMA), ("@refs/pr/1", GRANITE), ("@bb:Q8_0", GRANITE)] {
        assert!(manifest(suffix).unwrap() == open(asset(file)).unwrap().manifest(None).unwrap());
    }
    assert_says(manifest("@cc:Q8_0"), "HF_HUB_OFFLINE");
}
