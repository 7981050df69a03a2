use std::{
    fs::{self, File},
    path::Path,
};

use bevy_ganglion::{
    EngineBuilder, ErrorKind, ModelSource, Plan, Quant, RestoredCache, prelude::*,
};

use crate::support::{Cache, Expected, asset, character, say};

const MODEL: &str = "tiny-llama.gguf";

fn is_in_place(builder: EngineBuilder) -> bool {
    builder.inspect().unwrap().is_in_place
}

fn packs(cache: &Cache) -> usize {
    let files = fs::read_dir(&cache.0).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension() == Some("pack".as_ref())).count()
}

#[test]
fn a_gguf_file_runs_at_its_least_budget_and_nothing_is_written() {
    let cache = Cache::new();
    let least = cache.builder(MODEL).inspect().unwrap().memory.least;
    Expected::of("tiny-llama")
        .assert_reply_of(&cache.builder(MODEL).memory(least).build().unwrap());
    assert!(cache.is_empty());
    let refusal = cache.builder(MODEL).verify().unwrap_err().to_string();
    assert!(refusal.contains("only a pack has checksums"), "{refusal}");
}

#[test]
fn it_is_converted_for_the_settings_that_need_a_pack_which_is_then_used() {
    let cache = Cache::new();
    assert!(is_in_place(cache.builder(MODEL)));
    assert!(!is_in_place(cache.builder(MODEL).quant(Quant::Q8_0)));
    assert!(!is_in_place(cache.builder(MODEL).verify_every_read()));
    assert!(!is_in_place(cache.builder("tiny-relu.powerinfer.gguf")));

    Expected::of("tiny-llama")
        .assert_reply_of(&cache.builder(MODEL).in_place(false).build().unwrap());
    assert!(packs(&cache) == 1 && !is_in_place(cache.builder(MODEL)));
}

#[test]
fn a_plan_runs_the_form_that_it_was_made_for() {
    let plan = |builder: EngineBuilder| -> Plan { builder.prepare().unwrap().plan().unwrap().plan };
    let (cache, expected) = (Cache::new(), Expected::of("tiny-llama"));
    let (of_file, of_pack) =
        (plan(cache.builder(MODEL)), plan(cache.builder(MODEL).in_place(false)));
    assert!(packs(&cache) == 1 && is_in_place(cache.builder(MODEL).plan(of_file.clone())));
    expected.assert_reply_of(&cache.builder(MODEL).plan(of_file).build().unwrap());

    let bare = Cache::new();
    expected.assert_reply_of(&bare.builder(MODEL).plan(of_pack).build().unwrap());
    assert_eq!(packs(&bare), 1);
}

#[test]
fn one_runs_from_inside_another_file_and_drafts_for_itself() {
    let (cache, bytes) = (Cache::new(), fs::read(asset(MODEL)).unwrap());
    let path = cache.path("app.apk");
    fs::write(&path, [b"PK\x03\x04", &bytes[..], b"the rest"].concat()).unwrap();
    let source = |len| ModelSource::embedded(File::open(&path).unwrap(), 4, len as u64);
    let builder =
        |len| Engine::builder(source(len)).cache_folder(cache.0.path()).memory(Bytes::mib(64));
    let engine = builder(bytes.len()).draft_model(source(bytes.len())).build().unwrap();
    Expected::of("tiny-llama").assert_reply_of(&engine);

    let refusal = builder(bytes.len() - 100).build().unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::Damaged && refusal.to_string().contains("truncated"),
        "{refusal}"
    );
}

#[test]
fn a_fine_tune_with_the_same_header_does_not_take_a_saved_kv_cache() {
    let (cache, mut bytes, mut conversation) =
        (Cache::new(), fs::read(asset(MODEL)).unwrap(), character(3));
    let [base, tuned, saved] = ["base.gguf", "tuned.gguf", "inn.chat"].map(|name| cache.path(name));
    fs::write(&base, &bytes).unwrap();
    bytes[400_001] ^= 0x80;
    fs::write(&tuned, &bytes).unwrap();
    let start = |path: &Path| cache.builder(path.to_str().unwrap()).build().unwrap();

    let engine = start(&base);
    say(&engine, &mut conversation, "Who came by last night?");
    engine.save(&conversation, &saved).unwrap();
    assert!(matches!(start(&base).restore(&saved).unwrap().cache, RestoredCache::Loaded { .. }));
    assert_eq!(start(&tuned).restore(&saved).unwrap().cache, RestoredCache::OtherModel);
}
