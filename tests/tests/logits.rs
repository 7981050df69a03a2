//! Tiny seeded models give the logits that `transformers` gives.

use std::fs;

use ganglion_kernels::{Kernels, KvFormat};
use ganglion_model::Quant;
use ganglion_plan::Workload;
use ganglion_runtime::Task;
use ganglion_tests::{Expected, Model, asset, greedy, run, score};

/// What rounding keys and values to half precision costs.
const EXACT: f32 = 2e-3;

fn assert_logits(model: &Model, expected: &Expected, tolerance: f32) {
    let error =
        expected.relative_error(&score(&mut model.start_with(256, 0.3), &expected.tokens).logits);
    assert!(error < tolerance, "the logits are off by {error}");
}

#[test]
fn checkpoints_and_their_gguf_forms_give_the_reference_logits_and_tokens() {
    for name in ["tiny-llama", "tiny-granite"] {
        let expected = Expected::read(&format!("{name}/expected.safetensors"));
        let floats =
            [Quant::F32, Quant::F16, Quant::Bf16].map(|quant| Model::tiny(name, Some(quant)));
        for model in floats.into_iter().chain([Model::tiny(&format!("{name}.gguf"), None)]) {
            assert_logits(&model, &expected, EXACT);
            let task = Task::Generate(greedy(expected.greedy.len()));
            let outcome =
                run(&mut model.start_with(256, 0.3), &expected.tokens[..Expected::PROMPT], task)
                    .unwrap();
            assert_eq!(outcome.tokens, expected.greedy);
        }
    }
}

#[test]
fn linear_and_yarn_rope_scaling_give_the_reference_logits() {
    for variant in ["linear", "yarn"] {
        let folder = tempfile::tempdir().unwrap();
        for file in
            ["model.safetensors", "tokenizer.json", &format!("variants/{variant}/config.json")]
        {
            let source = asset("tiny-llama").join(file);
            fs::copy(&source, folder.path().join(source.file_name().unwrap())).unwrap();
        }
        let expected =
            Expected::read(&format!("tiny-llama/variants/{variant}/expected.safetensors"));
        assert_logits(&Model::convert(folder.path(), Some(Quant::F32)), &expected, EXACT);
    }
}

#[test]
fn a_file_of_mixed_block_formats_is_off_by_no_more_than_its_eight_bit_activations() {
    // llama.cpp is off by 0.025 on this file.
    assert_logits(
        &Model::tiny("tiny-mixed.gguf", None),
        &Expected::read("tiny-mixed.expected.safetensors"),
        0.025,
    );
}

#[test]
fn an_eight_bit_kv_cache_stays_close() {
    let (model, expected) =
        (Model::tiny("tiny-llama.gguf", None), Expected::read("tiny-llama/expected.safetensors"));
    let config = model.config(&Workload::of_pack(&model.pack, KvFormat::Q8), 1.0);
    let error = expected.relative_error(&score(&mut model.start(config), &expected.tokens).logits);
    assert!((EXACT..0.04).contains(&error), "the logits are off by {error}");
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    let (model, expected) =
        (Model::tiny("tiny-mixed.gguf", None), Expected::read("tiny-mixed.expected.safetensors"));
    let bits = |kernels| {
        let mut config = model.config(&model.workload(64), 1.0);
        config.kernels = kernels;
        score(&mut model.start(config), &expected.tokens[..40]).bits()
    };
    let scalar = bits(Kernels::SCALAR);
    Kernels::available()
        .for_each(|kernels| assert!(bits(kernels) == scalar, "{} differs", kernels.name()));
}
