//! How requests end, and that the runtime carries on afterwards.

use std::{
    fs::{self, OpenOptions},
    io::Write,
};

use ganglion_model::{Embedding, Table};
use ganglion_runtime::{Error, FinishReason, Runtime, Task};
use ganglion_tests::{Expected, Model, Outcome, greedy, run, submit};

struct Case {
    model: Model,
    expected: Expected,
}

impl Case {
    fn new() -> Self {
        Self {
            model: Model::tiny("tiny-granite.gguf", None),
            expected: Expected::read("tiny-granite/expected.safetensors"),
        }
    }

    fn generate(&self, runtime: &mut Runtime) -> Result<Outcome, Error> {
        run(
            runtime,
            &self.expected.tokens[..Expected::PROMPT],
            Task::Generate(greedy(self.expected.greedy.len())),
        )
    }

    fn assert_works(&self, runtime: &mut Runtime) {
        assert_eq!(self.generate(runtime).unwrap().tokens, self.expected.greedy);
    }

    fn bytes(&self) -> Vec<u8> {
        fs::read(self.model.pack.path().unwrap()).unwrap()
    }

    /// Changes the pack under whoever has it open.
    fn rewrite(&self, bytes: &[u8]) {
        let mut file =
            OpenOptions::new().write(true).open(self.model.pack.path().unwrap()).unwrap();
        file.write_all(bytes).unwrap();
        file.set_len(bytes.len() as u64).unwrap();
        file.sync_all().unwrap();
    }
}

#[test]
fn prompts_that_cannot_run_are_refused_with_the_reason() {
    let case = Case::new();
    let mut runtime = case.model.start_with(40, 0.0);
    let mut refusal =
        |prompt: &[u32]| run(&mut runtime, prompt, Task::Generate(greedy(1))).unwrap_err();
    assert!(matches!(refusal(&[]), Error::EmptyPrompt));
    assert!(matches!(refusal(&[7; 40]), Error::PromptTooLong { tokens: 40, context: 40 }));
    assert!(matches!(refusal(&[7, 9999]), Error::UnknownToken { token: 9999, .. }));
    case.assert_works(&mut runtime);
}

#[test]
fn a_reply_ends_with_the_context_even_in_the_least_memory() {
    let outcome =
        run(&mut Case::new().model.start_with(96, 0.0), &[7; 10], Task::Generate(greedy(500)))
            .unwrap();
    assert_eq!((outcome.tokens.len(), outcome.reason), (86, FinishReason::Length));
}

#[test]
fn a_request_for_no_tokens_ends_at_once() {
    let outcome =
        run(&mut Case::new().model.start_with(32, 0.0), &[7], Task::Generate(greedy(0))).unwrap();
    assert_eq!((outcome.tokens.len(), outcome.reason), (0, FinishReason::Length));
}

#[test]
fn a_cancelled_request_keeps_what_it_computed_for_the_next() {
    let case = Case::new();
    let mut runtime = case.model.start_with(64, 0.2);
    let (updates, cancel) =
        submit(&mut runtime, &case.expected.tokens[..Expected::PROMPT], Task::Generate(greedy(20)));
    (0..3).for_each(|_| assert!(runtime.step()));
    cancel.cancel();
    assert!(!runtime.step());
    let cancelled = Outcome::collect(&updates).unwrap();
    assert_eq!(
        (&cancelled.tokens[..], cancelled.reason),
        (&case.expected.greedy[..3], FinishReason::Cancelled)
    );

    let next = case.generate(&mut runtime).unwrap();
    assert_eq!(
        (next.tokens, next.usage.reused_tokens),
        (case.expected.greedy, Expected::PROMPT - 1)
    );
}

#[test]
fn a_request_that_no_one_listens_to_ends() {
    let mut runtime = Case::new().model.start_with(64, 1.0);
    drop(submit(&mut runtime, &[7], Task::Generate(greedy(50))));
    assert!(!runtime.step());
}

#[test]
fn a_pack_cut_short_in_mid_reply_fails_that_request_and_no_later_one() {
    let case = Case::new();
    let (mut runtime, whole) = (case.model.start_with(32 + 32, 0.0), case.bytes());
    let (updates, _) = submit(&mut runtime, &[7; 40], Task::Generate(greedy(20)));
    (0..4).for_each(|_| assert!(runtime.step()));
    case.rewrite(&whole[..whole.len() / 2]);
    while runtime.step() {}
    let message = Outcome::collect(&updates).unwrap_err().to_string();
    assert!(message.contains("model.pack") && message.contains("truncated"), "{message}");

    case.rewrite(&whole);
    case.assert_works(&mut runtime);
}

#[test]
fn a_flipped_bit_is_an_error_and_never_a_token() {
    let case = Case::new();
    let (mut runtime, whole) = (case.model.start_with(64, 0.0), case.bytes());
    let mut damaged = whole.clone();
    case.model.pack.manifest().layout.layers[2]
        .clusters
        .iter()
        .for_each(|cluster| damaged[cluster.extent.offset as usize] ^= 1);
    case.rewrite(&damaged);
    assert!(matches!(case.generate(&mut runtime), Err(Error::Damaged { .. })));
    let in_memory = case.model.config(&case.model.workload(64), 1.0);
    let loaded = case.model.try_start(None, in_memory);
    assert!(matches!(loaded, Err(Error::Damaged { .. })));

    case.rewrite(&whole);
    case.assert_works(&mut runtime);
}

#[test]
fn a_damaged_embedding_table_gives_no_token_whether_it_is_held_or_stays_on_flash() {
    let case = Case { model: Model::tiny("tiny-llama.gguf", None), ..Case::new() };
    let Embedding::Table(Table { extent, .. }) = case.model.pack.manifest().layout.embedding else {
        panic!("it is tied")
    };
    let mut damaged = case.bytes();
    damaged[(extent.offset + extent.len) as usize - 1] ^= 1;
    case.rewrite(&damaged);
    let last_row = case.model.pack.manifest().architecture.vocab as u32 - 1;
    for (share, preload) in [(0.0, false), (0.0, true), (1.0, false), (1.0, true)] {
        let mut config = case.model.config(&case.model.workload(64), share);
        config.preload = preload;
        let reply = (case.model.try_start(None, config))
            .and_then(|mut runtime| run(&mut runtime, &[last_row], Task::Generate(greedy(1))));
        let table = extent.offset..extent.offset + extent.len;
        assert!(matches!(reply, Err(Error::Damaged { offset, .. }) if table.contains(&offset)));
    }
}

#[test]
fn reads_that_failed_for_one_request_are_not_held_against_the_next() {
    let case = Case::new();
    let whole = case.bytes();
    for seed in 0..6 {
        let mut config = case.model.config(&case.model.workload(64), 0.5);
        config.flash.shuffle = Some(seed);
        let mut runtime = case.model.start(config);
        case.rewrite(&whole[..4096]);
        assert!(matches!(case.generate(&mut runtime), Err(Error::Read { .. })));
        case.rewrite(&whole);
        case.assert_works(&mut runtime);
    }
}
