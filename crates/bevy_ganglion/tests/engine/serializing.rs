use std::fs;

use bevy_ganglion::{RestoredCache, prelude::*};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::support::*;

#[derive(Serialize, Deserialize)]
struct SaveFile {
    gold: u32,
    keeper: Conversation,
}

/// All that a conversation holds, as the bytes of its file.
fn as_file(cache: &Cache, conversation: &Conversation) -> Vec<u8> {
    conversation.write(cache.path("copy")).unwrap();
    fs::read(cache.path("copy")).unwrap()
}

#[test]
fn a_conversation_comes_back_whole_from_json_ron_and_a_binary_format() {
    let cache = Cache::new();
    for version in 1..=6 {
        let keeper = Conversation::read(asset(&format!("formats/version-{version}.chat"))).unwrap();
        let (expected, save) = (as_file(&cache, &keeper), SaveFile { gold: 7, keeper });
        let copies: [SaveFile; 3] = [
            serde_json::from_str(&serde_json::to_string(&save).unwrap()).unwrap(),
            ron::from_str(&ron::to_string(&save).unwrap()).unwrap(),
            postcard::from_bytes(&postcard::to_allocvec(&save).unwrap()).unwrap(),
        ];
        for copy in copies {
            assert_eq!(
                (copy.gold, as_file(&cache, &copy.keeper)),
                (7, expected.clone()),
                "{version}"
            );
        }
    }
}

#[test]
fn it_takes_about_the_size_of_its_text() {
    let line =
        "The road north is closed until the thaw, so you may as well stay and have another. "
            .repeat(3);
    let conversation =
        Conversation::new((0..20).flat_map(|_| [Turn::user(&line), Turn::assistant(&line)]));
    assert!(serde_json::to_vec(&conversation).unwrap().len() < 40 * line.len() * 5 / 4);
}

#[test]
fn a_newer_or_damaged_one_is_refused_with_the_cause() {
    for (value, cause) in [
        (json!({"version": 99, "json": "{}"}), "update the app"),
        (json!({"version": 1, "json": "{\"messages\": ["}), "damaged"),
    ] {
        let error = serde_json::from_value::<Conversation>(value).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_kv_cache_can_be_restored_beside_it_even_if_that_is_stale() {
    let cache = Cache::new();
    let engine = || cache.builder("tiny-granite.gguf").build().unwrap();
    let (first, second, mut keeper) = (engine(), engine(), character(1));
    let cached = say(&first, &mut keeper, "Hello").prompt_tokens.len();
    first.save(&keeper, cache.path("keeper.chat")).unwrap();
    say(&first, &mut keeper, "Any news?");

    let mut loaded: Conversation = serde_json::from_value(json!(keeper)).unwrap();
    let restored = second.restore_cache(&loaded, cache.path("keeper.chat")).unwrap();
    assert!(matches!(restored, RestoredCache::Loaded { .. }));
    let next = say(&second, &mut loaded, "Goodbye");
    assert!(next.usage.reused_tokens() >= cached);
    assert_eq!(next.tokens, say(&first, &mut keeper, "Goodbye").tokens);
}
