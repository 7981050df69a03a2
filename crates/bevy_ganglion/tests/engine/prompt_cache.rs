//! The prompt cache. What a reply should be is what an engine without one says.

use std::{fs, path::PathBuf, thread};

use bevy_ganglion::{EngineBuilder, ErrorKind, prelude::*};

use crate::support::*;

const GRANITE: &str = "tiny-granite.gguf";

/// A prompt of `len` tokens on a `topic`, and 60 that depend on its `ending`.
pub fn request(topic: u32, len: u32, ending: u32) -> Request {
    let tokens = (0..len + 60)
        .map(|at| 10 + (at * at + 7 * topic + if at < len { 0 } else { ending }) % 200);
    Request::tokens(tokens.collect::<Vec<_>>())
        .sampling(Sampling::greedy())
        .max_tokens(6)
        .ignore_end(true)
}

struct Rig {
    cache: Cache,
    model: &'static str,
    plain: Engine,
}

impl Rig {
    fn new(model: &'static str) -> Self {
        let cache = Cache::new();
        Self { plain: cache.builder(model).context(400).build().unwrap(), cache, model }
    }

    fn builder(&self) -> EngineBuilder {
        self.cache.builder(self.model).context(400).prompt_cache(self.cache.path("prompts"))
    }

    /// Checks a reply to the bit, and says how much of its prompt was reused.
    #[track_caller]
    fn ask(&self, engine: &Engine, request: Request) -> usize {
        let [(found, usage), (expected, _)] = [engine, &self.plain].map(|engine| {
            let mut reply = engine.generate(request.clone().logprobs(3)).unwrap();
            let pieces =
                reply.by_ref().map(Result::unwrap).map(|it| (it.token(), it.logprobs().cloned()));
            (pieces.collect::<Vec<_>>(), reply.finish().unwrap().usage)
        });
        assert_eq!(found, expected, "{}", self.model);
        usage.reused_tokens()
    }

    /// The same, in an engine of its own.
    #[track_caller]
    fn run(&self, request: Request) -> usize {
        self.ask(&self.builder().build().unwrap(), request)
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.cache.path("prompts")).unwrap().map(|it| it.unwrap().path()).collect()
    }
}

#[test]
fn a_later_engine_starts_from_what_an_earlier_one_computed() {
    for model in [GRANITE, "families/deepseek3.gguf"] {
        let rig = Rig::new(model);
        let reused = [0, 0, 1].map(|ending| rig.run(request(1, 203, ending)));
        assert_eq!((reused, rig.run(request(2, 203, 0))), ([0, 262, 203], 0), "{model}");
    }
}

#[test]
fn a_model_with_states_or_a_window_keeps_one_where_prompts_part() {
    for model in [
        "families/qwen35.gguf",
        "families/gemma3.gguf",
        "families/nemotronh.gguf",
        "families/qwen4exp.gguf",
    ] {
        let rig = Rig::new(model);
        let [first, same, _, third] = [0, 0, 1, 2].map(|ending| rig.run(request(1, 203, ending)));
        assert_eq!([first, same, third], [0, 262, 203], "{model}");
    }
}

#[test]
fn a_state_is_kept_after_the_system_message() {
    let rig = Rig::new("families/lfm2.gguf");
    let chat = |question: &str| {
        let turns = [Turn::system("#".repeat(100)), Turn::user(question.repeat(50))];
        Request::chat(Chat::new(turns)).sampling(Sampling::greedy()).max_tokens(4)
    };
    assert_eq!(rig.run(chat("%")), 0);
    assert!(rig.run(chat("&")) > 100);
}

#[test]
fn clients_are_kept_apart_and_share_only_whole_blocks_with_themselves() {
    let rig = Rig::new(GRANITE);
    let run = |client, ending| rig.run(request(1, 203, ending).for_client(client, 0));
    assert_eq!([run("a", 0), run("b", 0), rig.run(request(1, 203, 0))], [0; 3]);
    assert_eq!([run("a", 0), run("a", 1)], [262, 128]);
}

#[test]
fn replies_that_arrive_together_each_start_from_their_own_entry() {
    let rig = Rig::new(GRANITE);
    assert_eq!([1, 2].map(|topic| rig.run(request(topic, 100, 0))), [0; 2]);
    let engine = rig.builder().build().unwrap();
    engine.suspend().unwrap();
    let replies =
        [1, 2, 1, 2].map(|topic| (topic, engine.generate(request(topic, 100, 0)).unwrap()));
    engine.resume().unwrap();
    for (topic, reply) in replies {
        let (found, expected) =
            (reply.finish().unwrap(), rig.plain.ask(request(topic, 100, 0)).unwrap());
        assert_eq!((found.usage.reused_tokens(), found.tokens), (159, expected.tokens));
    }
}

#[test]
fn a_prompt_that_is_pushed_out_of_memory_is_not_computed_again() {
    let rig = Rig::new(GRANITE);
    let ErrorKind::BudgetTooSmall { least, .. } =
        rig.builder().memory(Bytes(1)).build().unwrap_err().kind()
    else {
        panic!()
    };
    for builder in [rig.builder(), rig.builder().kept_prompts(99).memory(least)] {
        let engine = builder.build().unwrap();
        let ask_all =
            |len| (0..24).map(|topic| rig.ask(&engine, request(topic, len, 0))).collect::<Vec<_>>();
        assert_eq!(ask_all(260), [0; 24]);
        // Too little is new for it to be written at once.
        assert_eq!(ask_all(325), [320; 24]);
        assert_eq!(ask_all(325), [384; 24]);
        drop(engine);
        assert_eq!(rig.files().len(), 24, "each replaces its earlier self");
        fs::remove_dir_all(rig.cache.path("prompts")).unwrap();
    }
}

#[test]
fn a_damaged_cut_or_foreign_entry_is_computed_again_and_replaced() {
    let (rig, other) = (Rig::new(GRANITE), Rig::new("families/qwen2.gguf"));
    assert_eq!([&rig, &other].map(|it| it.run(request(1, 100, 0))), [0; 2]);
    let (path, whole) = (rig.files().remove(0), fs::read(&rig.files()[0]).unwrap());
    let places = [0, 8, 12, 16, 24, 28, 32, 40, 100, 800, whole.len() / 2, whole.len() - 1];
    let flipped = places.map(|at| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat());
    let cut = places.map(|len| whole[..len].to_vec());
    for bytes in flipped.into_iter().chain(cut).chain([fs::read(&other.files()[0]).unwrap()]) {
        fs::write(&path, bytes).unwrap();
        assert_eq!(rig.run(request(1, 100, 0)), 0);
        assert!(fs::read(&path).unwrap() == whole);
    }
}

#[test]
fn the_entries_used_longest_ago_give_way_and_other_files_stay() {
    let rig = Rig::new(GRANITE);
    rig.run(request(1, 100, 0));
    let size = fs::metadata(&rig.files()[0]).unwrap().len();
    let mine = rig.cache.path("prompts/mine.prompt");
    fs::write(&mine, vec![0; size as usize]).unwrap();
    let run = |topic, most| {
        // A file's time may be as coarse as this.
        thread::sleep(std::time::Duration::from_millis(20));
        rig.ask(
            &rig.builder().prompt_cache_size(Bytes(most)).build().unwrap(),
            request(topic, 100, 0),
        )
    };
    assert_eq!([2, 1, 3].map(|topic| run(topic, 2 * size)), [0, 159, 0]);
    assert_eq!([run(4, size - 1), run(4, 0)], [0, 0]);
    assert_eq!([1, 2, 3, 4].map(|topic| run(topic, 0)), [159, 0, 159, 0]);
    assert!(mine.exists() && rig.files().len() == 3);
}

#[test]
fn a_conversation_that_grows_takes_its_own_room_before_anothers() {
    let rig = Rig::new(GRANITE);
    assert_eq!([1, 2].map(|topic| rig.run(request(topic, 100, 0))), [0; 2]);
    let cap = Bytes(3 * fs::metadata(&rig.files()[0]).unwrap().len());
    assert_eq!(
        rig.ask(&rig.builder().prompt_cache_size(cap).build().unwrap(), request(2, 200, 0)),
        160
    );
    assert_eq!((rig.files().len(), rig.run(request(1, 100, 0))), (2, 159));
}

#[test]
fn engines_can_share_a_folder() {
    let rig = Rig::new(GRANITE);
    rig.run(request(0, 100, 0));
    let cap = 3 * fs::metadata(&rig.files()[0]).unwrap().len();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let engine = rig.builder().prompt_cache_size(Bytes(cap)).build().unwrap();
                (0..15).for_each(|turn| _ = rig.ask(&engine, request(turn % 5, 100, 0)));
            });
        }
    });
    assert!((1..=3).contains(&rig.files().len()));
}

#[test]
fn only_replies_are_kept_and_only_for_their_owner() {
    let rig = Rig::new(GRANITE);
    rig.builder().build().unwrap().embed(["#".repeat(200)]).unwrap();
    assert!(rig.files().is_empty());
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        rig.run(request(1, 100, 0));
        let modes = [&rig.cache.path("prompts"), &rig.files()[0]]
            .map(|it| it.metadata().unwrap().mode() & 0o777);
        assert_eq!(modes, [0o700, 0o600]);
    }
}

#[test]
fn a_folder_that_cannot_be_made_is_refused() {
    let rig = Rig::new(GRANITE);
    fs::write(rig.cache.path("prompts"), "").unwrap();
    let message = rig.builder().build().unwrap_err().to_string();
    assert!(message.contains("prompts as a prompt cache"), "{message}");
}
