//! Models with recurrent layers, whose state cannot be cut back at will.

mod reusing;
mod rewinding;

use std::fs;

use ganglion_kernels::KvFormat;
use ganglion_plan::Footprint;
use ganglion_runtime::Owner;
use ganglion_tests::{Model, family_folder};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::{family, least, reused_for, save};

const FAMILIES: [&str; 7] =
    ["qwen35", "qwen35moe", "lfm2", "lfm2moe", "qwen4exp", "nemotronhmoe", "granitehybrid"];

fn families() -> impl Iterator<Item = Model> {
    FAMILIES.into_iter().map(family)
}

fn state_bytes(model: &Model) -> usize {
    Footprint::of_file(&model.pack, KvFormat::F16).state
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
    let (tokens, bytes) = save(&mut first, &owner);
    assert!(second.restore_kv(&owner, tokens, &mut &bytes[..], |_| Ok(())).unwrap());
    assert_eq!(reused_for(&model, &mut second, &said), said.len() - 1);
}
