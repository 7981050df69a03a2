//! A tiny seeded model of each family gives the logits of `transformers`, and its GGUF form those of
//! llama.cpp, under any schedule. In place, the GGUF file gives the bits of its pack.

#![expect(clippy::print_stdout, reason = "`--nocapture` shows how close each comes")]

use ganglion_model::Quant;
use ganglion_runtime::Task;
use ganglion_tests::{
    Expected, Model, assert_scheduling_changes_no_bit, asset, greedy, run, score,
};

/// What rounding keys and values to half precision costs.
const EXACT: f32 = 2e-3;
/// What eight-bit activations cost, in both engines, where the weights are in blocks.
const ROUNDED: f32 = 0.015;

fn assert_logits(model: &Model, expected: &Expected, tolerance: f32, form: &str) {
    let logits = score(&mut model.start_with(expected.tokens.len(), 0.3), &expected.tokens).logits;
    let error = expected.relative_error(&logits);
    println!("{form}: {error}");
    assert!(error < tolerance, "the logits of the {form} are off by {error}");
}

fn check_checkpoint(name: &str, tolerance: f32) {
    let expected = Expected::read(&format!("families/{name}/expected.safetensors"));
    let model = Model::family(name, Quant::F32);
    assert_logits(&model, &expected, tolerance, "checkpoint");
    if tolerance == EXACT {
        let (prompt, task) = (&expected.tokens[..Expected::PROMPT], greedy(expected.greedy.len()));
        let reply = run(&mut model.start_with(128, 0.3), prompt, Task::Generate(task)).unwrap();
        assert_eq!(reply.tokens, expected.greedy);
    }
}

fn check(name: &str, tolerance: f32) {
    check_checkpoint(name, tolerance);
    check_gguf(name, tolerance);
}

fn check_gguf(name: &str, tolerance: f32) {
    let expected = Expected::read(&format!("families/{name}.llama-cpp.safetensors"));
    let gguf = Model::in_place(&asset(&format!("families/{name}.gguf")));
    assert_logits(&gguf, &expected, tolerance, "GGUF file");
    let bits = gguf.bits_of_pack(&expected.tokens);
    let workload = gguf.workload(expected.tokens.len());
    for (mut setup, rows) in
        [(gguf.config(&workload, 1.0), 128), (gguf.streaming(&workload, 0.0), 5)]
    {
        setup.plan.tuning.prefill_chunk = rows;
        assert!(
            score(&mut gguf.start(setup), &expected.tokens).bits() == bits,
            "in place, by {rows}"
        );
    }
    // Past a page of the KV cache, a band of rows, and any window.
    assert_scheduling_changes_no_bit(&Model::family(name, Quant::Q8_0), &expected.tokens[..40]);
}

macro_rules! families {
    ($($name:ident: $tolerance:expr,)+) => {
        $(#[test] fn $name() { check(stringify!($name), $tolerance); })+
    };
}

families! {
    llama3: EXACT,
    mistral: EXACT,
    qwen2: EXACT,
    qwen3: EXACT,
    granite: EXACT,
    mixtral: EXACT,
    qwen3moe: EXACT,
    qwen2moe: EXACT,
    gemma4: EXACT,
    gemma4moe: EXACT,
    gptoss: ROUNDED,
    qwen35: EXACT,
    qwen35moe: EXACT,
    lfm2: EXACT,
    lfm2moe: EXACT,
    ministral3: EXACT,
    gemma3: EXACT,
    qwen3next: EXACT,
    glm4moe: EXACT,
    glm4moelite: EXACT,
    deepseek3: EXACT,
    qwen4exp: EXACT,
    nemotronh: EXACT,
    nemotronhmoe: EXACT,
    granitehybrid: EXACT,
}

#[test]
fn gpt_oss_in_floats_has_its_experts_transposed() {
    check_checkpoint("gptoss-bf16", EXACT);
}

#[test]
fn qwen4_which_llama_cpp_lacks() {
    check_checkpoint("qwen4", EXACT);
}

#[test]
fn smallthinker_which_transformers_lacks() {
    let expected = Expected::read("families/smallthinker.llama-cpp.safetensors");
    assert_logits(&Model::family("smallthinker", Quant::F32), &expected, EXACT, "checkpoint");
    check_gguf("smallthinker", EXACT);
}

#[test]
fn a_checkpoint_in_block_fp8() {
    check_checkpoint("deepseek3-fp8", EXACT);
}
