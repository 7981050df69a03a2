//! Scheduling changes speed, never the answer.

use std::{fs, io::Write};

use bevy_ecs::schedule::{LogLevel, ScheduleBuildSettings};
use ganglion_model::{Pack, Quant};
use ganglion_runtime::{Executor, Layer, Task};
use ganglion_tests::{
    Expected, Model, Outcome, assert_scheduling_changes_no_bit, greedy, run, score, submit,
};
use ganglion_text::Sampling;
use ganglion_trace::Recorder;
use serde_json::Value;

fn granite() -> (Model, Vec<u32>) {
    (
        Model::tiny("tiny-granite", Some(Quant::Q4_0)),
        Expected::read("tiny-granite/expected.safetensors").tokens,
    )
}

#[test]
fn a_mixture_of_experts_has_the_same_logits_under_every_schedule() {
    let (model, tokens) = granite();
    assert_scheduling_changes_no_bit(&model, &tokens);
}

#[test]
fn a_dense_model_with_an_embedding_table_has_the_same_logits_under_every_schedule() {
    let tokens = Expected::read("tiny-llama/expected.safetensors").tokens;
    assert_scheduling_changes_no_bit(&Model::tiny("tiny-llama.gguf", None), &tokens[..64]);
}

#[test]
fn clusters_of_several_sizes_have_the_same_logits_under_every_schedule() {
    let tokens = Expected::read("tiny-mixed.expected.safetensors").tokens;
    assert_scheduling_changes_no_bit(&Model::tiny("tiny-mixed.gguf", None), &tokens[..32]);
}

#[test]
fn any_order_of_the_unordered_systems_will_do() {
    let (model, tokens) = granite();
    let expected = score(&mut model.start_with(32, 1.0), &tokens[..32]).bits();
    for seed in 0..12 {
        let mut config = model.config(&model.workload(32), 0.1);
        (config.executor, config.plan.tuning.prefill_chunk) =
            ([Executor::SingleThreaded, Executor::Pool][seed % 2], 2);
        let mut runtime = model.start(config);
        let settings = ScheduleBuildSettings {
            shuffle_seed: Some(seed as u64),
            ambiguity_detection: LogLevel::Error,
            ..Default::default()
        };
        runtime.app_mut().get_schedule_mut(Layer).unwrap().set_build_settings(settings);
        assert!(score(&mut runtime, &tokens[..32]).bits() == expected, "with seed {seed}");
    }
}

#[test]
fn a_reused_prefix_gives_the_logits_of_a_fresh_one() {
    let (model, tokens) = granite();
    let changed = [&tokens[..70], &tokens[100..]].concat();
    let mut runtime = model.start_with(160, 0.3);
    score(&mut runtime, &tokens);
    let reused = run(&mut runtime, &changed, Task::Score { from: 90 }).unwrap();
    let fresh = run(&mut model.start_with(160, 0.3), &changed, Task::Score { from: 90 }).unwrap();
    assert_eq!((reused.usage.reused_tokens, fresh.usage.reused_tokens), (70, 0));
    assert_eq!(reused.logits.len(), changed.len() - 90);
    assert!(reused.bits() == fresh.bits());
}

#[test]
fn sequences_that_share_a_batch_and_a_prefix_each_get_the_text_that_they_get_alone() {
    let (model, tokens) = granite();
    let task = |seed| {
        let mut generation = greedy(30);
        generation.sampling = Sampling::default().with_temperature(1.5).with_seed(seed);
        Task::Generate(generation)
    };
    let prompts =
        [tokens[..45].to_vec(), [&tokens[..40], &tokens[80..]].concat(), tokens[5..9].to_vec()];
    let mut runtime = model.start_with(512, 0.3);
    // Each joins while those before it are decoding.
    let requests: Vec<_> = (prompts.iter().zip(0..))
        .map(|(prompt, seed)| {
            let (updates, _) = submit(&mut runtime, prompt, task(seed));
            (0..4).for_each(|_| assert!(runtime.step()));
            updates
        })
        .collect();
    while runtime.step() {}
    for ((prompt, updates), seed) in prompts.iter().zip(&requests).zip(0..) {
        let together = Outcome::collect(updates).unwrap();
        assert_eq!(
            together.tokens,
            run(&mut model.start_with(512, 1.0), prompt, task(seed)).unwrap().tokens
        );
        assert_eq!(together.usage.reused_tokens, [0, 40, 0][seed as usize]);
    }
}

#[test]
fn a_pack_inside_another_file_runs_at_any_alignment() {
    let (model, tokens) = (Model::tiny("tiny-llama.gguf", None), [5, 300, 17, 42]);
    let expected = score(&mut model.start_with(32, 1.0), &tokens).bits();
    let bytes = fs::read(model.pack.path().unwrap()).unwrap();
    for offset in [1, 4, 4095, 8192] {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[&vec![0xee; offset], &bytes[..], b"tail"].concat()).unwrap();
        let inner =
            Model::new(Pack::from_file(file, offset as u64, bytes.len() as u64).unwrap(), None);
        for share in [0.0, 1.0] {
            assert!(
                score(&mut inner.start_with(32, share), &tokens).bits() == expected,
                "at {offset}"
            );
        }
    }
}

#[test]
fn a_router_that_comes_before_attention_has_its_reads_under_way_by_then() {
    let order = |name| {
        let model = Model::family(name, Quant::Q8_0);
        let (mut setup, recorder) =
            (model.config(&model.workload(64), 0.0), Recorder::new(1 << 20));
        setup.recorder = recorder.clone();
        score(&mut model.start(setup), &[7, 8, 9]);
        let mut json = Vec::new();
        recorder.write_chrome(&mut json).unwrap();
        let trace: Value = serde_json::from_slice(&json).unwrap();
        let first = |name: &str| {
            let spans =
                trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["name"] == name);
            spans.map(|it| it["ts"].as_f64().unwrap()).min_by(f64::total_cmp).unwrap()
        };
        first("fetch").total_cmp(&first("project"))
    };
    assert!(order("smallthinker").is_lt());
    assert!(order("mixtral").is_gt());
}
