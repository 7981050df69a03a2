//! Models with recurrent layers, whose state cannot be cut back at will.
//!
//! A wrong state may still give the right tokens. So a test also scores the next position from the
//! state that was left, and compares its bits with those of a runtime that has done nothing else.

mod crowding;
mod reusing;
mod rewinding;

use std::fs;

use ganglion_kernels::KvFormat;
use ganglion_model::Quant;
use ganglion_plan::Footprint;
use ganglion_runtime::{Owner, Priority, Runtime, Task};
use ganglion_tests::{Model, Outcome, family_folder, run, submit_as};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::conversations::finish;

const CONTEXT: usize = 256;
const FAMILIES: [&str; 4] = ["qwen35", "qwen35moe", "lfm2", "lfm2moe"];

fn family(name: &str) -> Model {
    Model::family(name, Quant::Q8_0)
}

fn families() -> impl Iterator<Item = Model> {
    FAMILIES.into_iter().map(family)
}

/// The least budget: the pages of a full context, one state, and a slot for clusters.
fn least(model: &Model, context: usize) -> Runtime {
    model.start_with(context, 0.0)
}

fn roomy(model: &Model) -> Runtime {
    model.start_with(CONTEXT, 1.0)
}

fn state_bytes(model: &Model) -> usize {
    Footprint::of_pack(&model.pack, KvFormat::F16).state
}

fn turn(runtime: &mut Runtime, owner: &Owner, prompt: &[u32], task: Task) -> Outcome {
    let (updates, _) = submit_as(runtime, prompt, task, Priority::Normal, Some(owner));
    finish(runtime, &updates)
}

/// Checks the logits that follow `tokens`, and returns how many of those were not computed again.
#[track_caller]
fn reused_for(model: &Model, runtime: &mut Runtime, tokens: &[u32]) -> usize {
    let last = |runtime: &mut Runtime| {
        run(runtime, tokens, Task::Score { from: tokens.len() - 1 }).unwrap()
    };
    let (outcome, expected) = (last(runtime), last(&mut roomy(model)));
    assert_eq!(outcome.logits.len(), 1);
    assert!(outcome.bits() == expected.bits(), "the logits of {} differ", model.pack.name());
    outcome.usage.reused_tokens
}

#[test]
fn a_model_without_attention_has_its_whole_context_in_any_budget() {
    // The first layer alone, which is a convolution.
    let folder = family_folder("lfm2");
    let [config, weights] = ["config.json", "model.safetensors"].map(|it| folder.path().join(it));
    let mut keys: Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
    (keys["num_hidden_layers"], keys["full_attn_idxs"]) = (json!(1), json!([]));
    fs::write(config, keys.to_string()).unwrap();
    let bytes = fs::read(&weights).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| !name.contains("layers.") || name.contains("layers.0."));
    fs::write(weights, safetensors::serialize(tensors, None).unwrap()).unwrap();
    let model = Model::convert(folder.path(), None);

    let mut workload = model.workload(1);
    workload.context = None;
    let plan = workload.plan(workload.least_memory()).unwrap();
    assert_eq!(plan.context, model.pack.manifest().architecture.context);

    let (mut first, mut second, owner) = (least(&model, 128), least(&model, 128), Owner::default());
    let said = reusing::converse(&mut first, &owner);
    let (tokens, bytes) = reusing::save(&mut first, &owner);
    assert!(second.restore_kv(&owner, tokens, &mut &bytes[..], |_| Ok(())).unwrap());
    assert_eq!(reused_for(&model, &mut second, &said), said.len() - 1);
}
