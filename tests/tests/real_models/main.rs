//! Real models, from huggingface.co. Run these with `--release -- --ignored --test-threads 1`.

mod routes;

use std::{env, fs, path::Path};

use ganglion_model::Quant;
use ganglion_plan::{Bytes, PlanFile};
use ganglion_runtime::{Config, Routing, Task, Usage};
use ganglion_tests::{Model, Setup, assert_scheduling_changes_no_bit, asset, greedy, run};
use ganglion_text::{Chat, Message};
use ganglion_trace::Recorder;
use serde_json::{Value, from_value};

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn question(model: &Model) -> Vec<u32> {
    let chat = Chat::new([
        Message::system("Be thorough."),
        Message::user("How does a sailing boat go upwind?"),
    ]);
    model.text.encode_chat(&chat).unwrap().tokens
}

/// Answers the question with Granite in 384 MiB.
fn answer(tokens: usize, adjust: impl Fn(&mut Config)) -> Usage {
    let model = Model::real(GRANITE, None);
    let mut config = Setup::new(model.workload(512).plan(Bytes::mib(384)).unwrap());
    adjust(&mut config);
    let mut runtime = model.start(config);
    let outcome = run(&mut runtime, &question(&model), Task::Generate(greedy(tokens))).unwrap();
    runtime.finish_recording().unwrap();
    outcome.usage
}

/// Over the second halves of 8 chunks of 512 tokens of WikiText-2's test set.
fn perplexity(model: &Model) -> f64 {
    let shared = env::var_os("GANGLION_SHARED")
        .expect("GANGLION_SHARED names the folder that holds data/wiki.test.raw");
    let text = fs::read_to_string(Path::new(&shared).join("data/wiki.test.raw")).unwrap();
    let (tokens, mut runtime) = (model.text.encode_raw(&text).unwrap(), model.start_with(512, 1.0));
    let mut losses = Vec::new();
    for chunk in tokens.chunks(512).take(8) {
        for (logits, &next) in run(&mut runtime, chunk, Task::Score { from: 256 })
            .unwrap()
            .logits
            .iter()
            .zip(&chunk[257..])
        {
            losses.push(
                logits
                    .iter()
                    .map(|&logit| f64::from(logit - logits[next as usize]).exp())
                    .sum::<f64>()
                    .ln(),
            );
        }
    }
    (losses.iter().sum::<f64>() / losses.len() as f64).exp()
}

#[test]
#[ignore = "downloads models"]
fn half_precision_gives_the_greedy_tokens_of_transformers() {
    for (id, file) in [(SMOL, "smollm2-135m"), (GRANITE, "granite-1b")] {
        let model = Model::real(id, Some(Quant::F16));
        let reference: Value =
            serde_json::from_slice(&fs::read(asset(&format!("reference/{file}.json"))).unwrap())
                .unwrap();
        let (mut runtime, cases) =
            (model.start_with(512, 1.0), reference["cases"].as_array().unwrap());
        assert_eq!(cases.len(), 3);
        for case in cases {
            let [prompt, tokens] = ["prompt_tokens", "tokens"]
                .map(|key| from_value::<Vec<u32>>(case[key].clone()).unwrap());
            let chat = Chat::new(from_value::<Vec<Message>>(case["messages"].clone()).unwrap());
            let encoded = model.text.encode_chat(&chat).unwrap();
            assert_eq!(
                (encoded.text.as_str(), &encoded.tokens),
                (case["text"].as_str().unwrap(), &prompt)
            );
            assert_eq!(
                run(&mut runtime, &prompt, Task::Generate(greedy(tokens.len()))).unwrap().tokens,
                tokens,
                "{id}"
            );
        }
    }
}

#[test]
#[ignore = "downloads models, and needs GANGLION_SHARED"]
fn perplexity_matches_llama_cpp() {
    // llama.cpp's figures, for F16 and for its Q4_K_M.
    for (id, half, quantized) in [(SMOL, 19.11, 20.09), (GRANITE, 9.64, 10.25)] {
        let [ours_half, ours_default] =
            [Some(Quant::F16), None].map(|quant| perplexity(&Model::real(id, quant)));
        println!("{id}: {ours_half:.3} in F16, {ours_default:.3} by default");
        assert!((ours_half / half - 1.0).abs() < 0.005 && ours_default < quantized * 1.01);
    }
}

#[test]
#[ignore = "downloads a model"]
fn granite_has_the_same_logits_under_every_schedule() {
    let mut model = Model::real(GRANITE, None);
    let tokens = [question(&model), question(&model)].concat();
    for routing in [Routing::Exact, Routing::STICKY] {
        model.routing = routing;
        assert_scheduling_changes_no_bit(&model, &tokens[..36]);
    }
}

#[test]
#[ignore = "downloads a model"]
fn granite_reads_less_by_default_than_with_decayed_frequency() {
    let [frequency, default] = ["frequency", "default"]
        .map(|policy| answer(96, |config| config.policy = policy.parse().unwrap()).decode);
    println!(
        "hit rates: {:.3} by frequency, {:.3} by default",
        frequency.hit_rate(),
        default.hit_rate()
    );
    assert!(default.flash_bytes < frequency.flash_bytes);
    assert!(default.useful_prefetches > default.prefetches * 3 / 4, "{default:?}");
}

#[test]
#[ignore = "downloads a model"]
fn a_trace_shows_reads_and_both_queues_at_work_together() {
    let (recorder, mut json) = (Recorder::new(16 << 20), Vec::new());
    answer(24, |config| config.recorder = recorder.clone());
    recorder.write_chrome(&mut json).unwrap();
    let trace: Value = serde_json::from_slice(&json).unwrap();
    let spans = |name: &str| -> Vec<(f64, f64, &Value)> {
        let events = trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["name"] == name && event["ph"] == "X");
        let number = |event: &Value, key: &str| event[key].as_f64().unwrap();
        events
            .map(|event| {
                (number(event, "ts"), number(event, "ts") + number(event, "dur"), &event["tid"])
            })
            .collect()
    };
    let overlaps = |a: &str, b: &str| {
        let others = spans(b);
        spans(a)
            .iter()
            .filter(|a| others.iter().any(|b| a.0 < b.1 && b.0 < a.1 && a.2 != b.2))
            .count()
    };
    let counts = [("read", "cluster"), ("prefetch", "attend"), ("cluster", "arrivals")]
        .map(|(a, b)| overlaps(a, b));
    println!("overlaps: {counts:?}");
    assert!(counts.iter().all(|&count| count > 0));
}

#[test]
#[ignore = "downloads a model"]
fn the_example_plans_for_granite_suit_it() {
    let model = Model::real(GRANITE, None);
    for device in ["epyc-zen3", "oneplus-12"] {
        let plan = PlanFile::load(asset(&format!("../plans/granite-{device}.plan.ron"))).unwrap();
        plan.check_weights(model.pack.manifest()).unwrap();
        assert!(!plan.tuning(model.pack.manifest()).unwrap().hot_set.is_empty());
        model.workload(512).plan(plan.memory()).unwrap();
    }
}
