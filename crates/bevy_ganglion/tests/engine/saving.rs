use std::{
    fs::{self, File},
    path::PathBuf,
    time::SystemTime,
};

use bevy_ganglion::{Completion, ErrorKind, KvCacheFormat, RestoredCache, prelude::*};

use crate::support::{CRAWL, Cache, asset, cache_offset, character, say};

const MODEL: &str = "tiny-granite.gguf";

/// A conversation of one exchange in a file, and the reply that would have come next.
struct Saved {
    cache: Cache,
    path: PathBuf,
    first: Completion,
    next: Completion,
}

impl Saved {
    fn new() -> Self {
        Self::by(MODEL)
    }

    fn by(model: &str) -> Self {
        let (cache, mut conversation) = (Cache::new(), character(3));
        let (engine, path) = (cache.builder(model).build().unwrap(), cache.path("inn.chat"));
        let first = say(&engine, &mut conversation, "Who came by last night?");
        engine.save(&conversation, &path).unwrap();
        let next = say(&engine, &mut conversation, "And then?");
        Self { cache, path, first, next }
    }

    fn resume_in(&self, engine: &Engine) -> (RestoredCache, Completion) {
        let mut restored = engine.restore(&self.path).unwrap();
        (restored.cache, say(engine, &mut restored.conversation, "And then?"))
    }
}

fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] ^= 0x40;
    bytes
}

#[test]
fn a_fresh_engine_goes_on_to_the_same_reply_without_a_prefill() {
    let saved = Saved::new();
    let (cache, next) = saved.resume_in(&saved.cache.builder(MODEL).build().unwrap());
    let computed = saved.first.prompt_tokens.len() + saved.first.tokens.len() - 1;
    assert!(matches!(cache, RestoredCache::Loaded { tokens, .. } if tokens == computed));
    assert_eq!(next.tokens, saved.next.tokens);
    assert!(next.usage.reused_tokens() >= saved.first.prompt_tokens.len());
}

#[test]
fn another_model_or_kv_format_restores_by_prefill() {
    let saved = Saved::new();
    let other_format = saved.cache.builder(MODEL).kv_cache(KvCacheFormat::Q8);
    for builder in [saved.cache.builder("tiny-llama.gguf"), other_format] {
        let (cache, next) = saved.resume_in(&builder.build().unwrap());
        assert_eq!((cache, next.usage.reused_tokens()), (RestoredCache::OtherModel, 0));
        assert_eq!(next.prompt_tokens, saved.next.prompt_tokens);
    }
}

#[test]
fn a_cache_that_is_longer_than_the_context_is_left_on_disk() {
    let saved = Saved::new();
    let engine = saved.cache.builder(MODEL).context(32).build().unwrap();
    let restored = engine.restore(&saved.path).unwrap();
    assert_eq!(
        (restored.cache, restored.conversation.messages().len()),
        (RestoredCache::NoRoom, 3)
    );
}

#[test]
fn a_damaged_cache_restores_by_prefill_to_the_same_reply() {
    let saved = Saved::new();
    let bytes = fs::read(&saved.path).unwrap();
    let (start, end) = (cache_offset(&bytes), bytes.len());
    let flips = [start, start + 15, start + 23, start + 28, end - 5000, end - 1];
    let cuts = [start, start + 30, end - 1].map(|len| bytes[..len].to_vec());
    for damaged in flips.map(|at| flipped(&bytes, at)).into_iter().chain(cuts) {
        fs::write(&saved.path, damaged).unwrap();
        let (cache, next) = saved.resume_in(&saved.cache.builder(MODEL).build().unwrap());
        assert_eq!((cache, next.usage.reused_tokens()), (RestoredCache::Damaged, 0));
        assert_eq!(next.tokens, saved.next.tokens);
    }
}

#[test]
fn a_file_whose_messages_cannot_be_trusted_is_refused_by_name() {
    let cache = Cache::new();
    let path = cache.path("inn.chat");
    assert_eq!(Conversation::read(&path).unwrap_err().kind(), ErrorKind::NotFound);
    character(0).write(&path).unwrap();
    let bytes = fs::read(&path).unwrap();
    for (contents, kind, words) in [
        (flipped(&bytes, 40), ErrorKind::Damaged, "checksum"),
        (flipped(&bytes, 23), ErrorKind::Damaged, "ends before"),
        (bytes[..40].to_vec(), ErrorKind::Damaged, "ends before"),
        (Vec::new(), ErrorKind::Damaged, "ends before"),
        (flipped(&bytes, 8), ErrorKind::Unsupported, "version 65"),
        (b"{\"messages\": []}".to_vec(), ErrorKind::Unsupported, "not a saved conversation"),
    ] {
        fs::write(&path, contents).unwrap();
        let error = Conversation::read(&path).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), kind, "{message}");
        assert!(message.contains("inn.chat") && message.contains(words), "{message}");
    }
}

#[test]
fn a_save_that_fails_leaves_the_old_file_and_nothing_else() {
    let cache = Cache::new();
    let path = cache.path("inn.chat");
    character(1).write(&path).unwrap();
    let unreadable = character(2).with_sampling(Sampling::default().with_top_p(f32::NAN));
    assert_eq!(unreadable.write(&path).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(Conversation::read(&path).unwrap().sampling.seed, 1);

    fs::create_dir(cache.path("folder")).unwrap();
    assert_eq!(character(2).write(cache.path("folder")).unwrap_err().kind(), ErrorKind::System);
    assert_eq!(fs::read_dir(&cache.0).unwrap().count(), 2);
}

#[test]
fn a_save_removes_what_a_killed_one_left_but_not_one_under_way() {
    let cache = Cache::new();
    let [old, new] =
        [".inn.chat.old.partial", ".inn.chat.new.partial"].map(|name| cache.path(name));
    File::create(&old).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    File::create(&new).unwrap();
    character(0).write(cache.path("inn.chat")).unwrap();
    assert_eq!((old.exists(), new.exists()), (false, true));
}

#[test]
fn a_save_in_mid_reply_while_suspended_keeps_the_prompts_cache() {
    let (cache, mut conversation) = (Cache::new(), character(5));
    let engine = cache.builder(MODEL).speed_limit(CRAWL).build().unwrap();
    conversation.push(Turn::user("Any news?"));
    let mut reply = engine.reply(&conversation).unwrap();
    reply.next().unwrap().unwrap();
    engine.suspend().unwrap();
    engine.save(&conversation, cache.path("inn.chat")).unwrap();
    engine.save(&conversation.clone(), cache.path("fork.chat")).unwrap();
    engine.set_speed_limit(None).and_then(|()| engine.resume()).unwrap();
    let original = reply.finish().unwrap();

    let engine = cache.builder(MODEL).build().unwrap();
    assert_eq!(engine.restore(cache.path("fork.chat")).unwrap().cache, RestoredCache::NotSaved);
    let restored = engine.restore(cache.path("inn.chat")).unwrap();
    let again = engine.reply(&restored.conversation).unwrap().finish().unwrap();
    assert_eq!(again.tokens, original.tokens);
    assert_eq!(again.usage.reused_tokens(), again.prompt_tokens.len() - 1);
}

#[test]
fn messages_past_the_limit_are_neither_saved_nor_read() {
    let (cache, len) = (Cache::new(), 65_u64 << 20);
    let long = Conversation::new([Turn::user("\0".repeat(11 << 20))]);
    let refusal = long.write(cache.path("long")).unwrap_err();
    assert!(refusal.to_string().contains("over 64 MiB") && cache.is_empty(), "{refusal}");

    fs::write(cache.path("long"), [b"GNGLCONV\x01\0\0\0\0\0\0\0", &len.to_le_bytes()[..]].concat())
        .unwrap();
    File::options().write(true).open(cache.path("long")).unwrap().set_len(2 * len).unwrap();
    let refusal = Conversation::read(cache.path("long")).unwrap_err();
    assert!(refusal.to_string().contains("over 64 MiB"), "{refusal}");
}

#[test]
fn a_recurrent_model_saves_in_version_2_and_a_windowed_one_in_version_5() {
    let version = |saved: &Saved| fs::read(&saved.path).unwrap()[8];
    assert_eq!(version(&Saved::new()), 1);
    for (name, expected) in [
        ("qwen35", 2),
        ("lfm2moe", 2),
        ("gemma4", 5),
        ("gptoss", 5),
        ("qwen4exp", 2),
        ("nemotronhmoe", 2),
        ("glm4moelite", 1),
        ("gemma3", 5),
    ] {
        let model = &format!("families/{name}.gguf");
        let saved = Saved::by(model);
        assert_eq!(version(&saved), expected);
        let (cache, next) = saved.resume_in(&saved.cache.builder(model).build().unwrap());
        assert!(matches!(cache, RestoredCache::Loaded { .. }), "{cache:?}");
        assert_eq!(next.tokens, saved.next.tokens);
        assert_eq!(next.usage.reused_tokens(), saved.next.usage.reused_tokens());
        assert!(next.usage.reused_tokens() >= saved.first.prompt_tokens.len());

        let bytes = fs::read(&saved.path).unwrap();
        fs::write(&saved.path, flipped(&bytes, bytes.len() - 100)).unwrap();
        let (cache, next) = saved.resume_in(&saved.cache.builder(model).build().unwrap());
        assert_eq!((cache, next.usage.reused_tokens()), (RestoredCache::Damaged, 0));
        assert_eq!(next.tokens, saved.next.tokens);
    }
}

#[test]
fn a_save_or_a_recording_never_replaces_a_model() {
    let (cache, path) = (Cache::new(), asset("tiny-granite.gguf"));
    let copy = cache.path("model.gguf");
    std::fs::copy(&path, &copy).unwrap();
    let saved = character(1).write(&copy).unwrap_err();
    let recorded = cache.builder("tiny-granite").record(&copy).prepare().unwrap_err();
    assert!(
        [saved, recorded].iter().all(|error| error.to_string().contains("would replace the model"))
    );
    assert!(std::fs::read(copy).unwrap() == std::fs::read(path).unwrap());
}
