//! Tiny seeded models give the logits that `transformers` gives, or PyTorch if it lacks them.

use std::fs;

use ganglion_kernels::{Kernels, KvFormat};
use ganglion_model::{Pack, Quant};
use ganglion_runtime::Task;
use ganglion_tests::{Expected, Model, asset, greedy, run, score};

/// What rounding keys and values to half precision costs.
const EXACT: f32 = 2e-3;

const SPARSE: [&str; 4] =
    ["tiny-bamboo", "tiny-prosparse", "tiny-turbosparse", "tiny-turbosparse-mixtral"];

fn assert_logits(model: &Model, expected: &Expected, tolerance: f32) {
    let error =
        expected.relative_error(&score(&mut model.start_with(256, 0.3), &expected.tokens).logits);
    assert!(error < tolerance, "the logits are off by {error}");
}

fn assert_greedy(model: &Model, expected: &Expected) {
    let (prompt, task) = (&expected.tokens[..Expected::PROMPT], greedy(expected.greedy.len()));
    let outcome = run(&mut model.start_with(256, 0.3), prompt, Task::Generate(task)).unwrap();
    assert_eq!(outcome.tokens, expected.greedy);
}

/// A variant is another `config.json` for the weights of the model `name`.
fn assert_variant(name: &str, variant: &str) {
    let folder = tempfile::tempdir().unwrap();
    for file in ["model.safetensors", "tokenizer.json", &format!("variants/{variant}/config.json")]
    {
        let source = asset(name).join(file);
        fs::copy(&source, folder.path().join(source.file_name().unwrap())).unwrap();
    }
    let expected = Expected::read(&format!("{name}/variants/{variant}/expected.safetensors"));
    assert_logits(&Model::convert(folder.path(), Some(Quant::F32)), &expected, EXACT);
}

#[test]
fn checkpoints_and_their_gguf_forms_give_the_reference_logits_and_tokens() {
    for name in ["tiny-llama", "tiny-granite"] {
        let expected = Expected::read(&format!("{name}/expected.safetensors"));
        let floats =
            [Quant::F32, Quant::F16, Quant::Bf16].map(|quant| Model::tiny(name, Some(quant)));
        for model in floats.into_iter().chain([Model::tiny(&format!("{name}.gguf"), None)]) {
            assert_logits(&model, &expected, EXACT);
            assert_greedy(&model, &expected);
        }
    }
}

#[test]
fn linear_and_yarn_rope_scaling_give_the_reference_logits() {
    assert_variant("tiny-llama", "linear");
    assert_variant("tiny-llama", "yarn");
}

#[test]
fn sparse_checkpoints_give_the_reference_logits_and_tokens() {
    for name in SPARSE {
        let expected = Expected::read(&format!("{name}/expected.safetensors"));
        let model = Model::tiny(name, Some(Quant::F32));
        assert_logits(&model, &expected, EXACT);
        assert_greedy(&model, &expected);
    }
    assert_variant("tiny-prosparse", "shiftrelu");
    assert_variant("tiny-prosparse", "relullama");
}

#[test]
fn sparse_checkpoints_stay_close_at_eight_bits() {
    // Neurons that cross a threshold cause most of the error. Any misreading costs 0.2 or more.
    for (name, tolerance) in SPARSE.into_iter().zip([0.03, 0.1, 0.1, 0.1]) {
        let expected = Expected::read(&format!("{name}/expected.safetensors"));
        assert_logits(&Model::tiny(name, Some(Quant::Q8_0)), &expected, tolerance);
    }
}

#[test]
fn powerinfer_s_files_give_the_logits_of_its_arithmetic() {
    let floats = Model::tiny("tiny-bamboo.powerinfer.gguf", None);
    let expected = Expected::read("tiny-bamboo.powerinfer.expected.safetensors");
    assert_logits(&floats, &expected, EXACT);
    assert_greedy(&floats, &expected);

    // Its blocks multiply eight-bit activations.
    let expected = Expected::read("tiny-relu.powerinfer.expected.safetensors");
    assert_logits(&Model::tiny("tiny-relu.powerinfer.gguf", None), &expected, 0.01);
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
fn a_file_of_low_bit_formats_is_off_by_no_more_than_its_eight_bit_activations() {
    // llama.cpp is off by 0.022 on this file.
    assert_logits(
        &Model::tiny("tiny-low-bit.gguf", None),
        &Expected::read("tiny-low-bit.expected.safetensors"),
        0.022,
    );
}

#[test]
fn a_file_of_ternary_and_four_bit_float_formats_is_off_by_no_more_than_its_eight_bit_activations() {
    // llama.cpp is off by 0.017 on this file.
    assert_logits(
        &Model::tiny("tiny-ternary.gguf", None),
        &Expected::read("tiny-ternary.expected.safetensors"),
        0.017,
    );
}

#[test]
fn an_eight_bit_kv_cache_stays_close() {
    let (model, expected) =
        (Model::tiny("tiny-llama.gguf", None), Expected::read("tiny-llama/expected.safetensors"));
    let config = model.config(&model.workload_with(KvFormat::Q8), 1.0);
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

#[test]
fn packs_of_older_versions_give_the_bits_of_new_ones() {
    let tokens = &Expected::read("tiny-llama/expected.safetensors").tokens[..40];
    let bits = |model: Model| score(&mut model.start_with(64, 0.3), tokens).bits();
    for (version, name, quant) in
        [(1, "tiny-llama", Quant::Q4_0), (2, "tiny-turbosparse", Quant::F16)]
    {
        let old = Pack::open(asset(&format!("formats/version-{version}.pack"))).unwrap();
        old.verify().unwrap();
        assert!(
            bits(Model::new(old, None)) == bits(Model::tiny(name, Some(quant))),
            "version {version}"
        );
    }
}

#[test]
fn an_id_that_pads_the_vocabulary_is_never_sampled() {
    let model = Model::tiny("tiny-llama", Some(Quant::Q8_0));
    let (known, padded) = (model.text.vocab_len(), model.pack.manifest().architecture.vocab);
    // All ids are about as likely, so that a padding one would come up some eight times.
    let mut task = greedy(8 * padded / (padded - known));
    task.sampling.temperature = 100.0;
    (task.sampling.top_k, task.sampling.top_p, task.sampling.min_p) = (0, 1.0, 0.0);
    let tokens = run(&mut model.start_with(1024, 1.0), &[0], Task::Generate(task)).unwrap().tokens;
    assert_eq!(tokens.iter().max(), Some(&(known as u32 - 1)));
}
