//! Storage that fails under an engine, as its host sees it.

use std::fs::{self, File};

use bevy_ganglion::{ErrorKind, RestoredCache, prelude::*};
use ganglion_faults::{Call, EIO, Effect, READS, strike, stumble, with_faults};

use crate::support::{CRAWL, Cache, Expected, character, say};

#[test]
fn a_save_that_fails_at_any_write_leaves_the_earlier_one_and_the_next_succeeds() {
    let cache = Cache::new();
    let path = cache.path("inn.chat");
    with_faults(cache.0.path(), |faults| {
        for model in ["tiny-granite.gguf", "families/lfm2.gguf"] {
            let (engine, mut conversation) = (cache.builder(model).build().unwrap(), character(3));
            engine.save(&conversation, &path).unwrap();
            say(&engine, &mut conversation, "Who came by last night?");
            let calls = faults.assert_replaces_whole(&path, || engine.save(&conversation, &path));
            assert!(calls.iter().filter(|&&call| call == Call::Write).count() > 2, "{calls:?}");

            let mut restored = engine.restore(&path).unwrap();
            assert!(matches!(restored.cache, RestoredCache::Loaded { .. }));
            faults.assert_replaces_whole(&path, || conversation.write(&path));
            assert_eq!(
                say(&engine, &mut restored.conversation, "And then?").tokens,
                say(&engine, &mut conversation, "And then?").tokens
            );
        }
    });
}

#[test]
fn a_restore_that_fails_at_any_read_says_so_and_one_that_stumbles_loses_nothing() {
    let (cache, mut conversation) = (Cache::new(), character(3));
    let path = cache.path("inn.chat");
    with_faults(cache.0.path(), |faults| {
        let engine = cache.builder("tiny-granite.gguf").build().unwrap();
        say(&engine, &mut conversation, "Who came by last night?");
        faults.inject(stumble(), || engine.save(&conversation, &path)).0.unwrap();
        let (restored, struck) = faults.inject(stumble(), || engine.restore(&path).unwrap());
        assert!(matches!(restored.cache, RestoredCache::Loaded { .. }) && !struck.is_empty());

        let mut lost_caches = 0;
        for nth in 0.. {
            let rule = strike(READS, nth..=nth, Effect::Fail(EIO));
            match faults.inject(rule, || engine.restore(&path)) {
                (_, struck) if struck.is_empty() => break,
                (Ok(restored), _) => {
                    assert_eq!(restored.conversation.messages(), conversation.messages());
                    assert_eq!(restored.cache, RestoredCache::Damaged);
                    lost_caches += 1;
                }
                (Err(error), _) => {
                    let message = error.to_string();
                    assert_eq!(error.kind(), ErrorKind::System, "{message}");
                    assert!(message.contains("inn.chat") && message.contains("Input/output error"));
                }
            }
        }
        assert!(lost_caches > 0);
    });
}

#[test]
fn a_pack_that_is_cut_short_or_spoiled_in_mid_reply_fails_that_reply_and_no_later_one() {
    let (cache, expected) = (Cache::new(), Expected::of("tiny-granite"));
    let path = cache.path("model.pack");
    cache.builder("tiny-granite.gguf").write_pack(&path).unwrap();
    let whole = fs::read(&path).unwrap();
    let engine = Engine::builder(&path).cache_folder(cache.0.path()).build().unwrap();

    let cut = || File::options().write(true).open(&path).unwrap().set_len(8192).unwrap();
    let spoil = || fs::write(&path, whole.iter().map(|it| it ^ 1).collect::<Vec<_>>()).unwrap();
    for (harm, cause) in [(&cut as &dyn Fn(), "truncated"), (&spoil, "checksum")] {
        engine.set_speed_limit(Some(CRAWL)).unwrap();
        let mut reply = engine.generate(expected.request()).unwrap();
        reply.next().unwrap().unwrap();
        // The weights leave memory, and have to be read again.
        engine.suspend().unwrap();
        harm();
        engine.set_speed_limit(None).and_then(|()| engine.resume()).unwrap();
        let error = reply.finish().unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Damaged, "{message}");
        assert!(["model.pack", cause, "again"].iter().all(|it| message.contains(it)), "{message}");

        fs::write(&path, &whole).unwrap();
        expected.assert_reply_of(&engine);
    }
}

#[test]
fn a_prompt_cache_on_a_disk_that_fills_at_any_write_costs_only_time() {
    let (cache, prompt) = (Cache::new(), crate::prompt_cache::request(1, 200, 0));
    let folder = cache.path("prompts");
    let builder = || cache.builder("tiny-granite.gguf");
    let expected = builder().build().unwrap().ask(prompt.clone()).unwrap().tokens;
    fs::create_dir(&folder).unwrap();
    with_faults(&folder, |faults| {
        for nth in 0.. {
            let notices = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
            let heard = notices.clone();
            let builder = builder()
                .prompt_cache(&folder)
                .on_notice(move |line| heard.lock().unwrap().push(line.to_owned()));
            let full =
                strike(&[Call::Write], nth..=usize::MAX, Effect::Fail(ganglion_faults::ENOSPC));
            let (reply, struck) =
                faults.inject(full, || builder.build().unwrap().ask(prompt.clone()));
            assert_eq!(reply.unwrap().tokens, expected);
            let said =
                notices.lock().unwrap().iter().filter(|it| it.contains("No space left")).count();
            let (files, is_whole) = (ganglion_faults::files_in(&folder).len(), struck.is_empty());
            assert_eq!((said, files), if is_whole { (0, 1) } else { (1, 0) });
            if is_whole {
                return assert!(nth > 2);
            }
        }
    });
}
