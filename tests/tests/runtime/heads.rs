//! A drafting head gives the logits of `transformers`, and leaves the text as it was.

use std::sync::mpsc::{Receiver, channel};

use ganglion_model::Quant;
use ganglion_runtime::{Draft, Generation, HeadWatcher, Runtime};
use ganglion_tests::{Expected, Model, Outcome, asset, greedy, run, submit};
use ganglion_text::Sampling;

use crate::drafting::task;

const FAMILIES: [&str; 5] = ["qwen35", "qwen3next", "glm4moe", "glm4moelite", "qwen4exp"];
const ASSISTANT: &str = "gemma4-assistant";

/// A model with a head, or with an assistant.
struct Drafter {
    name: &'static str,
    model: Model,
    assistant: Option<Model>,
}

/// The tokens that a head drafted after, and its logits.
type Drafts = Receiver<(Vec<u32>, Vec<f32>)>;

impl Drafter {
    fn all(open: impl Fn(&str) -> Model) -> Vec<Self> {
        let assisted =
            Self { name: ASSISTANT, model: open("gemma4"), assistant: Some(open(ASSISTANT)) };
        let own = FAMILIES.map(|name| Self { name, model: open(name), assistant: None });
        own.into_iter().chain([assisted]).collect()
    }

    fn gguf_files() -> Vec<Self> {
        Self::all(|name| Model::in_place(&asset(&format!("families/{name}.gguf"))))
    }

    /// It drafts `length` tokens for every pass, and takes a prompt `chunk` rows at a time.
    fn start(&self, length: usize, chunk: usize, share: f64) -> (Runtime, Drafts) {
        let mut workload = self.model.workload(256);
        if let Some(assistant) = &self.assistant {
            workload = workload.with_draft_model(assistant.workload(256));
        }
        let (mut setup, (sender, drafts)) = (self.model.config(&workload, share), channel());
        (setup.plan.tuning.draft_length, setup.plan.tuning.prefill_chunk) = (length, chunk);
        let watch = move |tokens: &[u32], logits: &[f32]| {
            _ = sender.send((tokens.to_vec(), logits.to_vec()));
        };
        setup.head_watcher = Some(HeadWatcher::new(watch));
        (self.model.try_start(self.assistant.as_ref(), setup).unwrap(), drafts)
    }

    fn expected(&self) -> Expected {
        Expected::read(&format!("families/{}.head.safetensors", self.name))
    }
}

/// So hot that the noise which the head shares with the model often decides both their tokens.
fn sampled(len: usize, seed: u64) -> Generation {
    let mut generation = greedy(len);
    let unfiltered = Sampling::default().with_top_k(0).with_top_p(1.0).with_min_p(0.0);
    generation.sampling = unfiltered.with_temperature(8.0).with_seed(seed);
    generation
}

#[test]
fn three_draft_tokens_in_a_row_have_the_logits_of_transformers() {
    let checkpoints = Drafter::all(|name| Model::family(name, Quant::F32));
    for drafter in checkpoints.into_iter().chain(Drafter::gguf_files()) {
        let expected = drafter.expected();
        for chunk in [128, 7] {
            let (mut runtime, drafts) = drafter.start(3, chunk, 1.0);
            let prompt = &expected.tokens[..expected.tokens.len() - 3];
            run(&mut runtime, prompt, task(&greedy(8), Some(Draft::Head))).unwrap();
            let (tokens, logits): (Vec<_>, Vec<_>) = drafts.try_iter().take(3).unzip();
            assert_eq!(tokens.last(), Some(&expected.tokens), "{}", drafter.name);
            let error = expected.relative_error(&[vec![vec![]; prompt.len()], logits].concat());
            assert!(error < 2e-3, "the head of {} is off by {error}", drafter.name);
        }
    }
}

#[test]
fn a_head_sees_the_same_after_any_passes_as_after_a_prompt() {
    for drafter in Drafter::gguf_files() {
        let (mut runtime, drafts) = drafter.start(1, 128, 1.0);
        let prompt = &drafter.expected().tokens[..20];
        let reply = run(&mut runtime, prompt, task(&sampled(60, 1), Some(Draft::Head))).unwrap();
        let (accepted, drafted) = (reply.usage.accepted_tokens, reply.usage.drafted_tokens);
        assert!(0 < accepted && accepted < drafted, "{}: {accepted} of {drafted}", drafter.name);

        let (tokens, logits) = drafts.try_iter().last().unwrap();
        let (&last, said) = tokens.split_last().unwrap();
        let ((mut fresh, drafts), mut forced) = (drafter.start(1, 128, 1.0), greedy(3));
        forced.bias.push((last, 100.0));
        run(&mut fresh, said, task(&forced, Some(Draft::Head))).unwrap();
        assert!(drafts.recv().unwrap() == (tokens, logits), "{}", drafter.name);
    }
}

#[test]
fn replies_side_by_side_and_from_turn_to_turn_have_the_text_that_they_have_without_a_head() {
    for drafter in Drafter::gguf_files() {
        let tokens = drafter.expected().tokens;
        let prompts = [&tokens[..9], &tokens[..50], &tokens[3..40], &tokens[..50]];
        let tasks = |draft| (1..).map(move |seed| task(&sampled(40, seed), draft));
        let alone = |(prompt, task)| {
            run(&mut drafter.model.start_with(256, 1.0), prompt, task).unwrap().tokens
        };
        let expected: Vec<_> = prompts.into_iter().zip(tasks(None)).map(alone).collect();
        for share in [1.0, 0.0] {
            let (mut runtime, _drafts) = drafter.start(4, 16, share);
            for _ in 0..2 {
                let asked = prompts.into_iter().zip(tasks(Some(Draft::Head)));
                let replies: Vec<_> =
                    asked.map(|(prompt, task)| submit(&mut runtime, prompt, task).0).collect();
                while runtime.step() {}
                let replies: Vec<_> =
                    replies.iter().map(|it| Outcome::collect(it).unwrap()).collect();
                assert!(replies.iter().map(|it| &it.tokens).eq(&expected), "{}", drafter.name);
                assert!(share < 1.0 || replies.iter().any(|it| it.usage.accepted_tokens > 0));
            }
        }
    }
}
