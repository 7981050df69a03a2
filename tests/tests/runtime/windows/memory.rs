//! What a window costs, in a plan and in a runtime.

use std::fs;

use ganglion_kernels::KvFormat;
use ganglion_model::{KvSource, Mixer, Quant};
use ganglion_plan::{Bytes, Footprint, KvLayout, PageKind};
use ganglion_runtime::{Draft, Runtime, Task};
use ganglion_tests::{Expected, Model, Outcome, family_folder, greedy, score, submit};
use serde_json::{Value, json};

use super::{families, pages};
use crate::{
    conversations::{alone, prompt, task},
    drafting,
    support::{family, least, reused_for, roomy},
};

/// Runs a request, and also returns the most that the KV caches took after any step.
fn watch(runtime: &mut Runtime, tokens: &[u32], task: Task) -> (Outcome, usize) {
    let ((updates, _), mut most) = (submit(runtime, tokens, task), 0);
    while runtime.step() {
        most = most.max(runtime.kv_memory());
    }
    (Outcome::collect(&updates).unwrap(), most.max(runtime.kv_memory()))
}

fn mistral_with_window(span: usize) -> Model {
    let folder = family_folder("mistral");
    let path = folder.path().join("config.json");
    let mut keys: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    keys["sliding_window"] = json!(span);
    fs::write(path, keys.to_string()).unwrap();
    Model::convert(folder.path(), Some(Quant::Q8_0))
}

#[test]
fn a_plan_counts_every_page_of_the_global_layers_and_a_window_of_the_others() {
    // A window, 16 positions to go back and 16 rows: 51, 55 and 75 positions, at any offset.
    for (model, window) in families().zip([3, 3, 4]) {
        let kv_cache = |context| model.workload(context).breakdown().kv_cache.to_usize();
        assert!(pages(&model, 0, 1) > 0);
        assert_eq!(kv_cache(1024), pages(&model, 32, window));
        assert_eq!(kv_cache(16), pages(&model, 1, 1), "the window is longer than the context");
    }
}

#[test]
fn the_automatic_context_is_the_longest_that_the_budget_holds() {
    let context = |model: &Model, budget| {
        let mut workload = model.workload(1);
        workload.context = None;
        workload.plan(budget).unwrap().context
    };
    let mistral = family("mistral");
    assert_eq!(context(&mistral, mistral.workload(512).least_memory()), 1024);

    // The host takes all that the budget has beyond a context of 640 tokens, but for half a page.
    let (model, budget) = (family("gptoss"), Bytes::mib(64));
    let mut workload = model.workload(640);
    let plan = workload.plan(budget).unwrap();
    let least = model.config(&workload, 0.0).plan;
    let table = Footprint::of_file(&model.pack, plan.kv).table;
    workload.reserved = (plan.pool + table - least.pool - pages(&model, 1, 0) / 2).into();
    workload.context = None;
    assert_eq!(workload.plan(budget).unwrap().context, 640);
}

#[test]
fn keys_that_a_global_layer_shares_are_all_kept() {
    let mut architecture = family("gemma4").pack.manifest().architecture.clone();
    let (reader, source) = (architecture.layers.iter().enumerate())
        .find_map(|(index, layer)| match layer.mixer.attention().unwrap() {
            it if it.window.is_none() => None,
            it => {
                if let KvSource::Layer(source) = it.kv {
                    Some((index, source))
                } else {
                    None
                }
            }
        })
        .unwrap();
    for (window, kind) in [(Some(90), PageKind::Window), (None, PageKind::Global)] {
        let Mixer::Attention(attention) = &mut architecture.layers[reader].mixer else { panic!() };
        attention.window = window;
        let layout = KvLayout::of(&architecture, KvFormat::F16);
        assert_eq!(
            (layout.places[reader], layout.places[source].kind),
            (layout.places[source], kind)
        );
        assert!(window.is_none() || layout.window.map(|it| it.span) == window);
    }
}

#[test]
fn a_long_reply_frees_its_old_pages_however_much_room_there_is() {
    for (model, window) in families().zip([3, 3, 4]) {
        let (mut runtime, asked) = (roomy(&model), prompt(1, 20));
        let (reply, most) = watch(&mut runtime, &asked, task(460));
        // One more page has the prompt's snapshot.
        assert!(most <= pages(&model, 15, window + 1), "{most}");
        assert_eq!(reused_for(&model, &mut runtime, &[asked, reply.tokens].concat()), 479);
    }
}

#[test]
fn a_whole_context_has_the_same_bits_in_the_least_budget() {
    let tokens = prompt(1, 400);
    for model in families() {
        let mut at_once = roomy(&model);
        let expected = score(&mut at_once, &tokens).bits();
        assert_eq!(at_once.kv_memory(), pages(&model, 13, 13), "the reference freed a page");

        let (outcome, most) = watch(&mut least(&model, 400), &tokens, Task::Score { from: 0 });
        assert!(outcome.bits() == expected && most <= pages(&model, 13, 4));
    }
}

#[test]
fn the_logits_of_transformers_come_out_once_the_first_page_is_freed() {
    for name in ["gemma4", "gemma4moe", "gptoss-bf16", "mistral"] {
        let expected = Expected::read(&format!("families/{name}/expected.safetensors"));
        let model = Model::family(name, Quant::F32);
        let mut config = model.config(&model.workload(expected.tokens.len()), 0.0);
        config.plan.tuning.prefill_chunk = 3;
        let mut runtime = model.start(config);
        let error = expected.relative_error(&score(&mut runtime, &expected.tokens).logits);
        assert!(error < 2e-3, "the logits of {name} are off by {error}");
        assert!(runtime.kv_memory() <= pages(&model, 4, 3), "{name} has all its pages");
    }
}

#[test]
fn the_least_budget_fills_its_context_with_drafts_whatever_the_window() {
    // At 2 and 34 the window's pages are as full as they can be.
    for span in [1, 2, 3, 32, 34, 35, 300] {
        let (model, asked) = (mistral_with_window(span), prompt(1, 130));
        let workload = model.workload(220).with_draft_model(model.workload(220));
        let mut runtime = model.try_start(Some(&model), model.config(&workload, 0.0)).unwrap();
        let (reply, most) =
            watch(&mut runtime, &asked, drafting::task(&greedy(90), Some(Draft::Model)));
        assert_eq!(reply.tokens, alone(&model, &asked, 90), "{span}");
        assert!(reply.usage.accepted_tokens > 0, "{span}");
        assert!(most <= workload.breakdown().kv_cache.to_usize(), "{span}");
        assert_eq!(reused_for(&model, &mut runtime, &[asked, reply.tokens].concat()), 219);
    }
}
