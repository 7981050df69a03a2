use std::{fs, sync::mpsc};

use bevy_ganglion::{Cancel, ErrorKind, ModelSource, Quant, prelude::*};

use crate::support::{Cache, Expected, asset};

#[test]
fn the_least_budget_is_known_before_conversion_and_works() {
    let cache = Cache::new();
    let builder = || cache.builder("tiny-granite.gguf").context(1024).trace(Bytes::mib(2));
    let least = builder().inspect().unwrap().memory.least;

    let refusal = builder().memory(Bytes(least.0 - 1)).build().unwrap_err();
    assert!(
        matches!(refusal.kind(), ErrorKind::BudgetTooSmall { least: said, .. } if said == least)
    );
    assert!(cache.is_empty());

    Expected::of("tiny-granite").assert_reply_of(&builder().memory(least).build().unwrap());
    assert_eq!(builder().inspect().unwrap().memory.least, least);
}

#[test]
fn the_hosts_share_is_added_to_the_least_budget() {
    let cache = Cache::new();
    let least = |host| {
        cache.builder("tiny-llama").host_memory(Bytes::mib(host)).inspect().unwrap().memory.least
    };
    assert_eq!(least(100).0 - least(0).0, 100 << 20);
}

#[test]
fn a_model_is_described_as_its_config_says() {
    let info = Cache::new().builder("tiny-llama").inspect().unwrap();
    assert_eq!((info.layers, info.hidden, info.heads, info.kv_heads), (3, 64, 8, 2));
    let layer = 2 * 64 * 48 * (8 + 2) + 3 * 64 * 256;
    assert_eq!(info.parameters, 3 * layer + 2 * 330 * 64);
    assert_eq!(info.pack, None);
}

#[test]
fn progress_runs_from_nothing_to_all_and_only_for_a_conversion() {
    let cache = Cache::new();
    let reports_of_a_build = || {
        let (sender, reports) = mpsc::channel();
        let builder = cache.builder("tiny-llama.gguf").in_place(false);
        builder.on_progress(move |at| sender.send((at.done, at.total)).unwrap()).build().unwrap();
        reports.iter().collect::<Vec<_>>()
    };
    let reports = reports_of_a_build();
    let (first, last) = (reports[0], reports[reports.len() - 1]);
    assert_eq!((first.0, last.0), (Bytes(0), last.1));
    assert_eq!(reports_of_a_build(), []);
}

#[test]
fn a_cancelled_conversion_leaves_nothing() {
    let (cache, cancel) = (Cache::new(), Cancel::new());
    let builder = cache.builder("tiny-llama").cancel_on(cancel.clone());
    let error = builder.on_progress(move |_| cancel.cancel()).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert!(cache.is_empty());
}

#[test]
fn a_pack_runs_from_inside_another_file() {
    let cache = Cache::new();
    let (pack, archive) = (cache.0.path().join("model.pack"), cache.0.path().join("app.apk"));
    let len = cache.builder("tiny-granite").quant(Quant::F32).write_pack(&pack).unwrap();
    fs::write(&archive, [&b"1234567"[..], &fs::read(pack).unwrap(), b"more"].concat()).unwrap();

    let source = ModelSource::embedded(fs::File::open(archive).unwrap(), 7, len.0);
    Expected::of("tiny-granite").assert_reply_of(&Engine::builder(source).build().unwrap());
}

#[test]
fn a_split_pack_runs_from_inside_other_files() {
    let cache = Cache::new();
    let builder = cache.builder("tiny-granite.gguf");
    let paths = builder.write_pack_parts(cache.path("model.pack"), Bytes(100_000)).unwrap();
    assert!(paths.len() > 2);
    let parts = paths.iter().enumerate().map(|(offset, path)| {
        let part = fs::read(path).unwrap();
        fs::write(path, [&vec![7; offset][..], &part, b"more"].concat()).unwrap();
        (fs::File::open(path).unwrap(), offset as u64, part.len() as u64)
    });
    let source = ModelSource::embedded_parts(parts);
    Expected::of("tiny-granite").assert_reply_of(&Engine::builder(source).build().unwrap());
}

#[test]
fn reads_through_the_page_cache_give_the_same_reply() {
    let cache = Cache::new();
    let buffered = cache.builder("tiny-llama.gguf").configure(|config| config.flash.direct = false);
    let engine = buffered.build().unwrap();
    Expected::of("tiny-llama").assert_reply_of(&engine);
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused_before_conversion() {
    let (cache, draft) = (Cache::new(), tempfile::tempdir().unwrap());
    for name in ["config.json", "model.safetensors"] {
        fs::copy(asset("tiny-llama").join(name), draft.path().join(name)).unwrap();
    }
    let tokenizer = fs::read_to_string(asset("tiny-llama/tokenizer.json")).unwrap();
    fs::write(draft.path().join("tokenizer.json"), tokenizer.replace("im_start", "start")).unwrap();

    let error = cache.builder("tiny-granite").draft_model(draft.path()).build().unwrap_err();
    assert!(error.to_string().contains("vocabulary"), "{error}");
    assert!(cache.is_empty());
}

#[test]
fn a_load_reports_its_progress_and_can_be_cancelled() {
    let (cache, (sender, reports)) = (Cache::new(), mpsc::channel());
    let builder = || cache.builder("tiny-granite.gguf");
    builder().on_load(move |done, total| sender.send((done, total)).unwrap()).build().unwrap();
    let reports: Vec<_> = reports.iter().collect();
    let (done, total) = reports[reports.len() - 1];
    assert!(reports.is_sorted() && reports[0].0 < total && done == total, "{reports:?}");

    let cancel = Cancel::new();
    let builder = builder().cancel_on(cancel.clone()).on_load(move |_, _| cancel.cancel());
    assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::Cancelled);
}
