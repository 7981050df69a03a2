//! GGUF files on the hub, by their tags.

use std::{fs, path::Path};

use ganglion_model::{Cache, Conversion, Error, HubSettings, Quant, Source, SourceState};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    fixtures::*,
    mock_hub::{COMMIT, ID, MockHub, Reply, Request, sha256},
    writers::Gguf,
};

const GRANITE: &str = "tiny-granite.gguf";
const LLAMA: &str = "tiny-llama.gguf";

/// The most that reading a small header asks for.
const HEADER_BYTES: usize = 64 << 10;

fn put(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn bytes_of(name: &str) -> Vec<u8> {
    fs::read(asset(name)).unwrap()
}

fn repository() -> TempDir {
    let folder = TempDir::new().unwrap();
    put(folder.path().join("tiny-Q4_K_M.gguf"), bytes_of(GRANITE));
    put(folder.path().join("more files/tiny-UD-Q4_K_XL.gguf"), bytes_of(LLAMA));
    put(folder.path().join("mmproj-F16.gguf"), "a projector");
    put(folder.path().join("config.json"), "{}");
    folder
}

fn source(tag: &str, settings: HubSettings) -> Source {
    Source::open_with(format!("{ID}{tag}"), settings).unwrap()
}

fn offline() -> HubSettings {
    let mut settings = HubSettings::new("");
    settings.offline = true;
    settings
}

/// Gives `huggingface_hub`'s cache in `saved` one file of a commit, which becomes its `main`.
fn save(saved: &TempDir, commit: &str, file: &str, name: &str) {
    let repository = saved.path().join("models--owner--tiny");
    put(repository.join("refs/main"), commit);
    put(repository.join("snapshots").join(commit).join(file), bytes_of(name));
}

fn with_saved(saved: &TempDir, tag: &str, mut settings: HubSettings) -> Source {
    settings.cache = Some(saved.path().to_owned());
    source(tag, settings)
}

#[track_caller]
fn assert_caches(cache: &TempDir, source: Source, name: &str) {
    let pack = Cache::new(cache.path()).convert(&source, Conversion::default()).unwrap();
    assert!(pack.manifest() == Converted::new(asset(name), None).pack.manifest());
}

fn wants_weights(request: &Request) -> bool {
    request.path.ends_with(".gguf") && request.range.is_none_or(|(_, last)| last >= HEADER_BYTES)
}

#[track_caller]
fn assert_is(source: &Source, name: &str) {
    assert!(Converted::of(source, None).bytes == Converted::new(asset(name), None).bytes);
}

#[test]
fn a_tag_in_any_case_or_none_gives_the_pack_of_that_file() {
    let folder = repository();
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    for (asked, meant, name) in [
        (":q4_k_m", "TINY-Q4_K_M", GRANITE),
        (":Q4_K_XL", "MORE FILES/TINY-UD-Q4_K_XL", LLAMA),
        ("", "TINY-Q4_K_M", GRANITE),
    ] {
        let source = source(asked, hub.settings());
        assert_is(&source, name);
        assert_eq!(source.name(), format!("{ID}:{meant}"));
    }
    assert_says(source(":F16", hub.settings()).manifest(None), "these: UD-Q4_K_XL, Q4_K_M");
}

#[test]
fn a_repository_with_a_sparse_file_and_a_dense_one_gives_the_sparse_one() {
    let (folder, sparse) = (TempDir::new().unwrap(), "tiny-relu.powerinfer.gguf");
    put(folder.path().join("tiny.Q4_0.gguf"), bytes_of(LLAMA));
    put(folder.path().join("tiny.Q4_0.powerinfer.gguf"), bytes_of(sparse));
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    for tag in ["", ":Q4_0"] {
        assert_is(&source(tag, hub.settings()), sparse);
    }
}

#[test]
fn safetensors_win_where_there_is_no_tag() {
    let folder = copy_of("tiny-llama");
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    assert_says(source(":Q4_K_M", hub.settings()).manifest(None), "no model in GGUF");
    put(folder.path().join("tiny-Q4_K_M.gguf"), bytes_of(GRANITE));
    assert_is(&source("", hub.settings()), "tiny-llama");
    assert_is(&source(":Q4_K_M", hub.settings()), GRANITE);
}

#[test]
fn a_split_model_in_a_subfolder_is_joined_and_every_part_is_checked() {
    let (folder, mut first) = (TempDir::new().unwrap(), Gguf::llama(32, 48, 64));
    put(folder.path().join("whole"), first.encode(32));
    let part = |index| folder.path().join(format!("F32/tiny-F32-0000{index}-of-00002.gguf"));
    let second = Gguf { tensors: first.tensors.split_off(0), ..Gguf::default() };
    put(part(1), first.set("split.count", json!(2)).set("a.note", json!("abc")).encode(32));
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    assert_says(source(":F32", hub.settings()).manifest(None), "00002-of-00002.gguf: not found");

    put(part(2), second.encode(32));
    let whole = Converted::new(folder.path().join("whole"), None);
    assert!(Converted::of(&source(":F32", hub.settings()), None).bytes == whole.bytes);

    let note = first.encode(32).windows(3).position(|bytes| bytes == b"abc").unwrap();
    let hub =
        MockHub::start(folder.path(), move |request, _| match request.path.contains("1-of") {
            true => Reply::Flip(note),
            false => Reply::Properly,
        });
    let outcome = source(":F32", hub.settings()).convert(part(3), Conversion::default());
    assert_says(outcome, "00001-of-00002.gguf is damaged");
}

#[test]
fn the_manifest_the_tokenizer_and_a_refusal_take_only_the_header() {
    let folder = repository();
    let mut unknown = Gguf::llama(256, 48, 256);
    unknown.set("general.architecture", json!("mamba"));
    put(folder.path().join("other-F32.gguf"), unknown.encode(32));
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    assert_eq!(source("", hub.settings()).manifest(None).unwrap().architecture.vocab, 323);
    assert!(source("", hub.settings()).text_files().unwrap().contains_key("gguf_tokenizer.json"));
    assert_says(source(":F32", hub.settings()).manifest(None), "`mamba` is not supported");
    assert!(!hub.requests().iter().any(wants_weights));
}

#[test]
fn a_pack_that_the_disk_cannot_hold_is_refused_before_its_weights_are_fetched() {
    let (folder, out, mut huge) =
        (TempDir::new().unwrap(), TempDir::new().unwrap(), Gguf::llama(1, 2, 3));
    let (hidden, vocab, neurons) = (1 << 16, 1 << 21, 1 << 18);
    huge.set("llama.embedding_length", json!(hidden))
        .set("llama.feed_forward_length", json!(neurons));
    for dim in huge.tensors.iter_mut().flat_map(|tensor| &mut tensor.dims) {
        *dim = [(1, hidden), (3, neurons), (21, vocab)]
            .iter()
            .find(|it| it.0 == *dim)
            .map_or(*dim, |it| it.1);
    }
    let layer: Vec<_> =
        huge.tensors.iter().filter(|it| it.name.starts_with("blk")).cloned().collect();
    huge.set("llama.block_count", json!(8));
    for (index, mut tensor) in
        (1..8).flat_map(|index| layer.iter().map(move |it| (index, it.clone())))
    {
        tensor.name = tensor.name.replace('0', &index.to_string());
        huge.tensors.push(tensor);
    }
    put(folder.path().join("huge-F32.gguf"), [huge.encode(32), vec![0; HEADER_BYTES]].concat());
    let hub = MockHub::start(folder.path(), |_, _| Reply::Claim(1 << 50));
    let source = source("", hub.settings());
    let size = source.manifest(None).unwrap().weight_bytes();
    if fs4::available_space(&out).unwrap() > size / 2 {
        cfg_select! {
            target_os = "linux" => { return ganglion_faults::skip("a disk with under a terabyte free"); }
            _ => { panic!("this test needs a disk with under a terabyte free"); }
        }
    }
    let error = Cache::new(out.path()).convert(&source, Conversion::default()).unwrap_err();
    let Error::NoSpace { needed, free, .. } = error else { panic!("{error}") };
    let figures =
        format!("needs {} MiB, and its disk has {} MiB", needed.div_ceil(1 << 20), free >> 20);
    assert!(needed >= size && error.to_string().contains(&figures), "{error}");
    assert!(!hub.requests().iter().any(wants_weights) && files_in(out.path()).is_empty());
}

#[test]
fn a_file_is_kept_once_under_all_its_names_and_found_offline() {
    let (folder, out) = (repository(), TempDir::new().unwrap());
    fs::rename(folder.path().join("more files"), folder.path().join("XL")).unwrap();
    let (hub, cache) =
        (MockHub::start(folder.path(), |_, _| Reply::Properly), Cache::new(out.path()));
    let convert = |tag| cache.convert(&source(tag, hub.settings()), Conversion::default()).unwrap();
    let packs = ["", ":UD-Q4_K_XL"].map(convert);
    let before = hub.requests().len();
    _ = [":Q4_K_M", ":Q4_K_XL"].map(convert);
    assert!(!hub.requests()[before..].iter().any(wants_weights));

    let find = |tag, quant| cache.find(&source(tag, offline()), quant).unwrap();
    for (tag, pack) in [("", 0), (":q4_k_m", 0), (":Q4_K_XL", 1), (":ud-q4_k_xl", 1)] {
        assert_eq!(find(tag, None).unwrap().path(), packs[pack].path());
    }
    assert!(find("", Some(Quant::Q4KM)).is_none() && find(":Q4_K", None).is_none());
    let models: Vec<_> = cache.entries().unwrap().into_iter().map(|entry| entry.model).collect();
    assert_eq!(models, ["owner/tiny:TINY-Q4_K_M", "owner/tiny:XL/TINY-UD-Q4_K_XL"]);

    // Some Windows volumes list a removed file until it is closed.
    drop(packs);
    for name in ["owner/tiny", "owner/tiny:q4_k_xl"] {
        let [entry] = &cache.entries_of_with(name, offline()).unwrap()[..] else {
            panic!("{name}")
        };
        cache.remove(entry).unwrap();
    }
    assert_eq!(files_in(out.path()), [""; 0]);
}

#[test]
fn a_file_that_huggingface_hub_has_is_not_downloaded() {
    let (folder, saved) = (repository(), TempDir::new().unwrap());
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    let with_saved = |tag, settings| with_saved(&saved, tag, settings);
    let repository = saved.path().join("models--owner--tiny");
    put(repository.join("refs/main"), "beef");
    put(repository.join("snapshots/beef/README.md"), "a later commit");
    put(
        repository.join(format!("snapshots/{COMMIT}/more files/tiny-UD-Q4_K_XL.gguf")),
        bytes_of(LLAMA),
    );
    put(repository.join("blobs").join(sha256(&bytes_of(GRANITE))), bytes_of(GRANITE));

    assert_is(&with_saved(":UD-Q4_K_XL", offline()), LLAMA);
    assert_says(with_saved(":Q8_0", offline()).manifest(None), "HF_HUB_OFFLINE");
    assert_is(&with_saved(":UD-Q4_K_XL", hub.settings()), LLAMA);
    assert_is(&with_saved(":Q4_K_M", hub.settings()), GRANITE);
    assert!(hub.requests().iter().all(|request| request.path.starts_with("/api/")));
}

#[test]
fn a_file_s_name_never_gives_the_pack_of_another_with_its_tag() {
    let [folder, saved, cache] = [(); 3].map(|()| TempDir::new().unwrap());
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    put(folder.path().join("m-v1-Q4_K_M.gguf"), bytes_of(GRANITE));
    assert_caches(&cache, source(":Q4_K_M", hub.settings()), GRANITE);
    fs::remove_file(folder.path().join("m-v1-Q4_K_M.gguf")).unwrap();
    put(folder.path().join("m-v2-Q4_K_M.gguf"), bytes_of(LLAMA));
    assert_caches(&cache, source(":m-v2-Q4_K_M.gguf", hub.settings()), LLAMA);
    assert_caches(&cache, source(":Q4_K_M", offline()), GRANITE);

    for (commit, file, name) in [("aa", "a-1B-Q4_0.gguf", GRANITE), ("bb", "a-3B-Q4_0.gguf", LLAMA)]
    {
        save(&saved, commit, file, name);
        assert_caches(&cache, with_saved(&saved, &format!(":{file}"), offline()), name);
    }
}

#[test]
fn a_file_on_disk_needs_no_hub_but_a_download_in_the_cache_wins() {
    let (folder, saved, packs) = (repository(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let (hub, cache) =
        (MockHub::start(folder.path(), |_, _| Reply::Properly), Cache::new(packs.path()));
    save(&saved, COMMIT, "tiny-Q8_0.gguf", LLAMA);
    let untagged = || with_saved(&saved, "", hub.settings());
    assert_caches(&packs, untagged(), LLAMA);
    assert!(hub.requests().is_empty());
    assert!(cache.notices(&untagged(), None)[0].starts_with("owner/tiny:TINY-Q8_0 is"));

    assert_caches(&packs, source("", hub.settings()), GRANITE);
    assert_caches(&packs, untagged(), GRANITE);
    assert!(cache.notices(&untagged(), None).is_empty());
}

#[test]
fn a_download_is_known_as_one_even_if_its_label_does_not_spell_its_name() {
    let (folder, packs) = (repository(), TempDir::new().unwrap());
    let (hub, cache) =
        (MockHub::start(folder.path(), |_, _| Reply::Properly), Cache::new(packs.path()));
    assert_caches(&packs, source(":Q4_K_M", hub.settings()), GRANITE);
    assert_caches(&packs, source(":Q4_K_XL", hub.settings()), LLAMA);
    let states: Vec<_> = cache.entries().unwrap().iter().map(|it| cache.source_state(it)).collect();
    assert_eq!(states, [Some(SourceState::Hub); 2]);
}

#[test]
fn what_an_old_snapshot_lacks_is_taken_from_main() {
    let (folder, saved) = (repository(), TempDir::new().unwrap());
    save(&saved, "01d", "more files/tiny-UD-Q4_K_XL.gguf", LLAMA);
    let hub = MockHub::start(folder.path(), |_, _| Reply::Properly);
    assert_is(&with_saved(&saved, ":Q4_K_M", hub.settings()), GRANITE);
    assert!(hub.requests()[0].path.contains("/revision/main?"));
}

/// The fixture is a pack of a GGUF file from before packs kept its sampling settings.
#[test]
fn a_download_by_an_older_release_gains_its_sampling_settings_without_its_weights() {
    let (folder, packs) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut model = Gguf::llama(256, 64, 512);
    model.set("general.sampling.top_k", json!(7));
    put(folder.path().join("tiny-F32.gguf"), model.encode(32));
    let (hub, cache) =
        (MockHub::start(folder.path(), |_, _| Reply::Properly), Cache::new(packs.path()));
    let new = cache.convert(&source(":F32", hub.settings()), Conversion::default()).unwrap();
    fs::copy(asset("formats/version-3.pack"), new.path().unwrap()).unwrap();
    let find = |settings| cache.find(&source(":F32", settings), None).unwrap().unwrap();
    let mut expected = find(offline()).text_files().unwrap();
    let down = MockHub::start(folder.path(), |_, _| Reply::Status(503));
    assert_eq!(
        (find(down.settings()).text_files().unwrap(), down.requests().len()),
        (expected.clone(), 1)
    );

    let before = hub.requests().len();
    let refreshed = find(hub.settings());
    assert_eq!(expected.insert("gguf_sampling.json".into(), br#"{"top_k":7}"#.into()), None);
    assert_eq!(refreshed.text_files().unwrap(), expected);
    refreshed.verify().unwrap();
    let requests = hub.requests();
    assert!(
        requests[before..]
            .iter()
            .filter_map(|it| it.range)
            .all(|(_, last)| last < 4 * HEADER_BYTES)
    );
    find(hub.settings());
    assert_eq!(hub.requests().len(), requests.len());
}
