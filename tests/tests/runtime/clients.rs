//! A server's clients: what they can learn of each other, and how they share the batch.

use async_channel::Receiver;
use ganglion_model::Quant;
use ganglion_runtime::{Client, Priority, Request, Runtime, Task, Update};
use ganglion_tests::{Model, Outcome, greedy};

/// `<|im_end|>` in the tiny models' vocabulary.
const END: u32 = 2;

fn ask(
    runtime: &mut Runtime,
    (id, choice): (&str, usize),
    prompt: &[u32],
    tokens: usize,
) -> Receiver<Update> {
    let (updates, receiver) = async_channel::unbounded();
    runtime.submit(Request {
        prompt: prompt.to_vec(),
        task: Task::Generate(greedy(tokens)),
        updates,
        cancel: Default::default(),
        priority: Priority::Normal,
        owner: None,
        client: Some(Client { id: id.into(), choice }),
    });
    receiver
}

fn answer(runtime: &mut Runtime, client: &str, prompt: &[u32]) -> Outcome {
    let updates = ask(runtime, (client, 0), prompt, 4);
    while runtime.step() {}
    Outcome::collect(&updates).unwrap()
}

fn server(model: &Model) -> Runtime {
    let mut config = model.config(&model.workload(256), 1.0);
    config.kept_prompts = 32;
    model.start(config)
}

fn text(len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| 10 + index * 7 % 200).collect()
}

#[test]
fn a_client_reuses_only_whole_messages_and_blocks_and_nothing_of_anothers() {
    let mut runtime = server(&Model::tiny("tiny-granite.gguf", None));
    let mut secret = text(200);
    secret[29] = END;
    answer(&mut runtime, "a", &secret);
    for (right, expected) in [(1, 0), (29, 0), (30, 30), (127, 30), (128, 128), (199, 128)] {
        let guess = [&secret[..right], &[250, 251]].concat();
        assert_eq!(answer(&mut runtime, "a", &guess).usage.reused_tokens, expected, "{right}");
    }
    assert_eq!(answer(&mut runtime, "b", &secret).usage.reused_tokens, 0);
    assert_eq!(answer(&mut runtime, "a", &secret).usage.reused_tokens, 199);
}

#[test]
fn a_planted_guess_fares_the_same_whether_or_not_a_later_prompt_starts_with_it() {
    let model = Model::tiny("tiny-granite.gguf", None);
    let [right, wrong] = [0, 1].map(|error| {
        let mut runtime = server(&model);
        let planted = answer(&mut runtime, "a", &text(20));
        let mut secret = [text(20), planted.tokens, text(9)].concat();
        secret[19] += error;
        // Idle caches are looked over when the next request arrives.
        [&secret[..], &[9]].into_iter().for_each(|prompt| _ = answer(&mut runtime, "a", prompt));
        answer(&mut runtime, "a", &text(20)).usage.reused_tokens
    });
    assert_eq!((right, wrong), (19, 19));
}

#[test]
fn a_second_turn_computes_only_what_is_new() {
    for model in [Model::tiny("tiny-granite.gguf", None), Model::family("qwen35", Quant::Q8_0)] {
        let mut runtime = server(&model);
        let first = answer(&mut runtime, "a", &text(50));
        let second = [text(50), first.tokens, text(9)].concat();
        assert_eq!(answer(&mut runtime, "a", &second).usage.reused_tokens, 53);
    }
}

#[test]
fn many_long_replies_keep_no_newcomer_waiting() {
    let model = Model::tiny("tiny-granite.gguf", None);
    let alone = answer(&mut server(&model), "a", &[7, 8]).tokens;
    // One request for many replies, more than are ever spawned; and one client with many requests.
    for (count, choices_per_request, newcomer) in [(16, 16, "a"), (128, 128, "a"), (128, 1, "b")] {
        // There is memory for them all, or for a few.
        for mut runtime in [server(&model), model.start_with(256, 0.0)] {
            let crowd = (0..count).map(|index| ("a", index % choices_per_request));
            let crowd: Vec<_> = crowd.map(|client| ask(&mut runtime, client, &[9], 100)).collect();
            (0..3).for_each(|_| _ = runtime.step());
            let late = ask(&mut runtime, (newcomer, 0), &[7, 8], 4);
            (0..8).for_each(|_| _ = runtime.step());
            assert!(crowd.iter().all(|updates| updates.len() < 100));
            assert_eq!(late.len(), 5, "{count} replies");
            assert_eq!(Outcome::collect(&late).unwrap().tokens, alone);
        }
    }
}

#[test]
fn a_long_prompt_and_a_short_one_both_advance() {
    let model = Model::tiny("tiny-granite.gguf", None);
    let mut config = model.config(&model.workload(256), 1.0);
    config.plan.tuning.prefill_chunk = 8;
    let mut runtime = model.start(config);
    let long = ask(&mut runtime, ("a", 0), &text(200), 1);
    runtime.step();
    // Each step brings another short prompt, which could take all of its rows.
    let mut short = Vec::new();
    while long.is_empty() {
        assert!(short.len() <= 2 * 200 / 8);
        short.push(ask(&mut runtime, (&short.len().to_string(), 0), &[7; 8], 1));
        runtime.step();
        assert!(short.len() < 2 || !short[0].is_empty());
    }
}
