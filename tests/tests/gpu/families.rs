//! Each tiny family gives the logits and the reply of `transformers`, as it does on the CPU, however
//! its work is divided.

#![expect(clippy::print_stdout, reason = "`--nocapture` shows how close each comes")]

use ganglion_model::Quant;
use ganglion_tests::{Expected, Model, score};

use crate::{CONTEXT, gpu_bytes, prompt, reply, start, tiny, with_gpu};

/// What rounding keys, values and their weights to sixteen bits costs.
const EXACT: f32 = 4e-3;

/// `least_share` is how much of the model's products have shaders.
fn check(
    model: &Model,
    expected: &Expected,
    (tolerance, least_share): (f32, f64),
    has_reply: bool,
) {
    let mut whole = None;
    // With room for all, then for some of the clusters, and then for less and less.
    for (card, streamed) in [(1.0, 1.0), (0.93, 0.5), (0.5, 1.0), (0.3, 0.5)] {
        let Some(mut setup) = with_gpu(model, if card < 1.0 { 0.3 } else { 1.0 }) else { return };
        setup.dense.gpu.simulated_card = whole.map(|bytes| (bytes as f64 * card) as usize);
        (setup.dense.share, setup.plan.tuning.prefill_chunk) = (Some(streamed), 24);
        let (mut runtime, status) = start(model, setup);
        whole.get_or_insert(gpu_bytes(&mut runtime));
        if card < 0.9 && status.warning().is_some_and(|it| it.contains("no room")) {
            continue;
        }
        let tokens = &expected.tokens;
        let error = expected.relative_error(&score(&mut runtime, tokens).logits);
        println!("{card}: {error}, with {:.2} on the GPU", status.share());
        assert!(error < tolerance, "with {card} of the memory, the logits are off by {error}");
        assert!(status.share() > if card == 1.0 { least_share } else { 0.0 }, "{card}: {status:?}");
        if has_reply {
            assert_eq!(
                reply(&mut runtime, &tokens[..Expected::PROMPT], expected.greedy.len()),
                expected.greedy,
                "{card}"
            );
        }
        assert_eq!(status.warning(), None);
    }
}

macro_rules! families {
    ($($name:ident: $share:expr,)+) => {
        $(#[test]
        fn $name() {
            let expected = Expected::read(concat!("families/", stringify!($name), "/expected.safetensors"));
            check(&Model::family(stringify!($name), Quant::F32), &expected, (EXACT, $share), true);
        })+
    };
}

families! {
    llama3: 0.999, mistral: 0.999, ministral3: 0.999, mixtral: 0.999, granite: 0.999, granitehybrid: 0.999,
    qwen2: 0.999, qwen2moe: 0.999, qwen3: 0.999, qwen3moe: 0.999, qwen35moe: 0.999, lfm2: 0.999, lfm2moe: 0.999,
    gemma3: 0.999, gemma4moe: 0.999, nemotronh: 0.999, nemotronhmoe: 0.999,
    // A drafting head or per-layer embeddings stay on the CPU, and so the logits do.
    qwen35: 0.6, qwen3next: 0.6, glm4moe: 0.6, gemma4: 0.6,
    // So do latent attention, and all but the clusters of a residual that has several streams.
    deepseek3: 0.1, glm4moelite: 0.1, qwen4: 0.03, qwen4exp: 0.03,
}

#[test]
fn experts_with_biases_in_mxfp4() {
    let expected = Expected::read("families/gptoss/expected.safetensors");
    check(&Model::family("gptoss", Quant::F32), &expected, (0.015, 0.999), false);
}

#[test]
fn routers_that_come_before_attention() {
    let (model, tokens) = (Model::tiny("families/smallthinker.gguf", None), prompt(64));
    let exact = score(&mut model.start_with(CONTEXT, 1.0), &tokens).logits.concat();
    check(&model, &Expected { tokens, logits: exact, greedy: Vec::new() }, (0.015, 0.5), false);
}

#[test]
fn a_sparse_models_attention_beside_its_bundles_on_the_cpu() {
    check(
        &tiny("tiny-turbosparse"),
        &Expected::read("tiny-turbosparse/expected.safetensors"),
        (0.02, 0.05),
        false,
    );
}

#[test]
fn blocks_of_several_kinds() {
    let expected = Expected::read("tiny-mixed.expected.safetensors");
    check(&Model::tiny("tiny-mixed.gguf", None), &expected, (0.03, 0.999), false);
}
