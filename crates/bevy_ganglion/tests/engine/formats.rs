//! The files in `assets/formats/`, which earlier releases wrote and every later one must open.

use std::{fs, path::PathBuf};

use bevy_ganglion::{Plan, Quant, RestoredCache, prelude::*};
use ganglion_model::PACK_VERSION;
use ganglion_plan::{DeviceProfile, PlanFile};
use serde_json::json;

use crate::support::*;

fn fixture(version: u32, kind: &str) -> PathBuf {
    asset(&format!("formats/version-{version}.{kind}"))
}

fn pack(cache: &Cache, name: &str) -> Engine {
    let builder = cache.builder(&format!("formats/{name}"));
    builder.verify().unwrap();
    builder.build().unwrap()
}

/// The number that follows `key` in a text, or in a file that has some.
fn number_after(key: &str, bytes: &[u8]) -> u32 {
    let text = String::from_utf8_lossy(bytes);
    let mut numbers =
        text.split_once(key).expect(key).1.trim_start().split(|it: char| !it.is_ascii_digit());
    numbers.next().unwrap().parse().unwrap()
}

#[test]
fn every_version_of_every_format_has_a_fixture() {
    let cache = Cache::new();
    fs::write(cache.path("future"), b"GNGLCONV\xff\xff\xff\xff").unwrap();
    let refusal = Conversation::read(cache.path("future")).unwrap_err().to_string();
    let engine = cache.builder("tiny-granite").record(cache.path("run")).build().unwrap();
    engine.finish_recording().unwrap();
    let parts = cache.builder("tiny-granite").write_pack_parts(cache.path("part"), Bytes::mib(1));

    for (kind, newest) in [
        ("pack", PACK_VERSION),
        ("part.001", fs::read(&parts.unwrap()[0]).unwrap()[8].into()),
        ("plan.ron", PlanFile::VERSION),
        ("device.ron", DeviceProfile::VERSION),
        ("chat", number_after("reads up to ", refusal.as_bytes())),
        ("npz", number_after("\"version\":", &fs::read(cache.path("run")).unwrap())),
    ] {
        for version in 1..=newest {
            let path = fixture(version, kind);
            let bytes = fs::read(&path).unwrap_or_else(|_| panic!("add {}", path.display()));
            let found = match kind {
                "plan.ron" | "device.ron" => number_after("version: ", &bytes),
                "npz" => number_after("\"version\":", &bytes),
                _ => bytes[8].into(),
            };
            assert_eq!(found, version, "{}", path.display());
        }
    }
}

#[test]
fn a_pack_of_each_version_gives_its_reply() {
    let cache = Cache::new();
    for (name, model) in [
        ("version-2.pack", "tiny-turbosparse"),
        ("version-3.pack", "families/lfm2"),
        ("version-4.pack", "families/qwen4exp"),
        ("version-1.part.001", "families/qwen2"),
    ] {
        Expected::of(model).assert_reply_of(&pack(&cache, name));
    }

    // Four-bit weights do not give the reference's reply, and its chat goes through the text files.
    let new = cache.builder("tiny-llama").quant(Quant::Q4_0).build().unwrap();
    let [old, new] =
        [pack(&cache, "version-1.pack"), new].map(|it| say(&it, &mut character(1), "Hello"));
    assert_eq!(
        (old.prompt_tokens, old.tokens, old.text),
        (new.prompt_tokens, new.tokens, new.text)
    );
}

#[test]
fn a_plan_of_version_1_is_followed() {
    let (cache, plan) = (Cache::new(), Plan::load(fixture(1, "plan.ron")).unwrap());
    let prepared =
        cache.builder("tiny-granite.gguf").memory(Bytes::mib(99)).plan(plan).prepare().unwrap();
    assert_eq!(prepared.memory(), Bytes::mib(64));
    Expected::of("tiny-granite").assert_reply_of(&prepared.load().unwrap());
}

#[test]
fn a_device_profile_of_each_version_keeps_all_its_figures() {
    for version in 1..=DeviceProfile::VERSION {
        let path = fixture(version, "device.ron");
        let written = Device::load(&path).unwrap().to_ron();
        let body =
            |text: &str| text.split_once("name:").unwrap().1.split_whitespace().collect::<String>();
        assert_eq!(body(&written), body(&fs::read_to_string(path).unwrap()));
    }
}

#[test]
fn a_conversation_of_version_1_opens_and_is_written_back_the_same() {
    let path = fixture(1, "chat");
    let conversation = Conversation::read(&path).unwrap();
    let turns = [Turn::system("Be brief."), Turn::user("Grüß dich"), Turn::assistant("Hallo")];
    assert_eq!(conversation.messages(), turns);
    assert!(conversation.waiting().eq([&Turn::user("Wie geht's?")]));
    assert_eq!(conversation.sampling, Sampling::default().with_top_k(5).with_seed(u64::MAX));
    assert_eq!(conversation.variables["enable_thinking"], false);
    assert_eq!(conversation.tools, [json!({"name": "open_door"})]);
    assert_eq!((conversation.max_tokens, &*conversation.stops[0]), (Some(8), "\n"));
    assert_eq!((conversation.ignore_end, conversation.priority), (true, Priority::High));

    // Its cache is well formed, and has a fingerprint that no model has.
    let cache = Cache::new();
    let engine = cache.builder("tiny-granite").build().unwrap();
    assert_eq!(engine.restore(&path).unwrap().cache, RestoredCache::OtherModel);

    conversation.write(cache.path("copy")).unwrap();
    let (original, copy) = (fs::read(path).unwrap(), fs::read(cache.path("copy")).unwrap());
    assert_eq!(original[..cache_offset(&original)], copy[..cache_offset(&copy)]);
}

#[test]
fn a_conversation_of_version_2_goes_on_with_its_cache_computed_again() {
    let cache = Cache::new();
    let engine = pack(&cache, "version-3.pack");
    let mut restored = engine.restore(fixture(2, "chat")).unwrap();
    assert_eq!(restored.cache, RestoredCache::OtherModel);
    let next = say(&engine, &mut restored.conversation, "And then?");

    let (engine, mut afresh) = (pack(&cache, "version-3.pack"), character(2));
    say(&engine, &mut afresh, "Hello");
    assert_eq!(next.tokens, say(&engine, &mut afresh, "And then?").tokens);
    assert_eq!(restored.conversation.messages(), afresh.messages());
}

#[test]
fn a_conversation_of_version_3_keeps_its_thinking_switch() {
    let conversation = Conversation::read(fixture(3, "chat")).unwrap();
    assert_eq!(conversation.messages(), [Turn::user("Hello")]);
    assert_eq!(conversation.thinking, Some(false));
}

/// `ganglion_trace` compares each of its values.
#[test]
fn a_recording_of_version_1_is_replayed() {
    let recording = Recording::open(fixture(1, "npz")).unwrap();
    assert_eq!((recording.model(), recording.whole_cache()), ("tiny \"é\"", Bytes(4 * 4096)));
    let replay = recording.replay(&Policy::default(), Some(Bytes::mib(1)), &Device::default());
    assert_eq!(replay.map(|it| (it.decode_tokens(), it.hit_rate())).unwrap(), (1, 1.0));
}

/// The run that it records reported 81% hits.
#[test]
fn a_recording_of_version_2_is_replayed_with_its_neurons() {
    let recording = Recording::open(fixture(2, "npz")).unwrap();
    let replay = recording.replay(&Policy::default(), None, &Device::default()).unwrap();
    assert_eq!((replay.decode_tokens(), (100.0 * replay.decode_hit_rate()).round()), (5, 81.0));
}

#[test]
fn a_conversation_of_version_4_keeps_its_prompts_settings_and_its_open_call() {
    let (cache, path) = (Cache::new(), fixture(4, "chat"));
    let conversation = Conversation::read(&path).unwrap();
    assert_eq!((conversation.messages().len(), conversation.max_tokens), (3, Some(2)));
    conversation.write(cache.path("copy")).unwrap();
    assert_eq!(fs::read(cache.path("copy")).unwrap(), fs::read(&path).unwrap());
}

#[test]
fn a_conversation_of_version_6_keeps_its_prompts_choice_of_tool() {
    let (cache, path) = (Cache::new(), fixture(6, "chat"));
    let serialized = fs::read(fixture(6, "chat.json")).unwrap();
    for conversation in
        [Conversation::read(&path).unwrap(), serde_json::from_slice(&serialized).unwrap()]
    {
        assert!(conversation.waiting().eq([&Turn::user("Open up")]));
        conversation.write(cache.path("copy")).unwrap();
        assert_eq!(fs::read(cache.path("copy")).unwrap(), fs::read(&path).unwrap());
    }
}

#[test]
fn a_conversation_of_version_5_goes_on_from_its_window() {
    let cache = Cache::new();
    let engine = || cache.builder("families/gemma4moe.gguf").build().unwrap();
    let (first, second, mut afresh) = (engine(), engine(), character(5).with_max_tokens(80));
    say(&first, &mut afresh, "Hello");

    let mut restored = second.restore(fixture(5, "chat")).unwrap();
    // An engine with other arithmetic computes the cache again.
    assert!(matches!(restored.cache, RestoredCache::Loaded { .. } | RestoredCache::OtherModel));
    assert_eq!(restored.conversation.messages(), afresh.messages());
    let next = say(&second, &mut restored.conversation, "And then?");
    assert_eq!(next.tokens, say(&first, &mut afresh, "And then?").tokens);
}

#[test]
fn a_prompt_cache_of_version_1_is_read() {
    let (cache, request) = (Cache::new(), Request::raw("the inn ".repeat(40)).max_tokens(8));
    let builder = || cache.builder("formats/version-3.pack");
    let shipped = builder().prompt_cache(fixture(1, "prompts")).prompt_cache_size(Bytes(0));
    let [read, computed] = [shipped, builder()]
        .map(|it| it.build().unwrap().ask(request.clone().sampling(Sampling::greedy())).unwrap());
    assert_eq!(read.usage.reused_tokens(), read.prompt_tokens.len() - 1);
    assert_eq!(read.tokens, computed.tokens);
}
