//! What the families' files may hold besides what their tiny models do. `tests/tests/families.rs`
//! checks the logits of those.

use std::fs;

use ganglion_model::{Architecture, KvSource, Part, Quant};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::{fixtures::*, writers::*};

/// A copy of a family's checkpoint with `changes` merged into the settings of its text model.
fn family(name: &str, changes: Value) -> TempDir {
    let folder = copy_of(&format!("families/{name}"));
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let pointer = if config.get("text_config").is_some() { "/text_config" } else { "" };
    let text = config.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
    text.extend(changes.as_object().unwrap().clone());
    fs::write(path, config.to_string()).unwrap();
    folder
}

fn architecture(name: &str, changes: Value) -> Architecture {
    let folder = family(name, changes);
    open(&folder).unwrap().manifest(None).unwrap().architecture
}

fn windows(model: &Architecture) -> Vec<Option<usize>> {
    model.layers.iter().map(|layer| layer.mixer.attention().unwrap().window).collect()
}

/// Replaces each tensor whose name has this `ending` by one of this type and shape.
fn replace(file: &mut Safetensors, ending: &str, dtype: &str, shape: &[usize], bytes: &[u8]) {
    let named = file.0.iter_mut().filter(|(name, _)| name.ends_with(ending));
    named.for_each(|(_, tensor)| *tensor = (json!(dtype), json!(shape), bytes.to_vec()));
}

fn counting(len: usize) -> Vec<u8> {
    (0..len).flat_map(|index| (index as f32).to_le_bytes()).collect()
}

#[test]
fn a_missing_norm_bias_or_gate_is_refused() {
    for (name, ending, words) in [
        ("qwen2", "1.self_attn.k_proj.bias", "lacks the key bias of layer 1"),
        ("qwen3", "0.self_attn.q_norm.weight", "lacks the query norm of layer 0"),
        ("qwen2moe", "1.mlp.shared_expert_gate.weight", "lacks the shared expert's router"),
        ("qwen35", "0.linear_attn.A_log", "lacks the decay scale of layer 0"),
        ("gemma4", "embed_tokens_per_layer.weight", "lacks the table of per-layer embeddings"),
        ("gemma4moe", "1.router.per_expert_scale", "lacks the expert scales of layer 1"),
        (
            "deepseek3-fp8",
            "1.self_attn.o_proj.weight_scale_inv",
            "layers.1.self_attn.o_proj.weight",
        ),
        ("qwen4exp", "ngram_embedding.shard_3.weight", "n-gram"),
        ("gptoss", "1.self_attn.sinks", "lacks the attention sinks of layer 1"),
        (
            "gptoss",
            "0.mlp.experts.down_proj_scales",
            "lacks `model.layers.0.mlp.experts.down_proj_scales`",
        ),
    ] {
        let folder = family(name, json!({}));
        Safetensors::edit(&folder, |file| file.0.retain(|name, _| !name.ends_with(ending)));
        assert_refused(&folder, words);
    }
}

#[test]
fn settings_that_a_family_cannot_honour_are_refused_by_name() {
    for (name, changes, words) in [
        (
            "qwen35",
            json!({"layer_types": ["linear_attention", "conv", "full_attention"]}),
            "layer_types",
        ),
        ("qwen35", json!({"layer_types": ["linear_attention"]}), "for each of 3 layers"),
        ("qwen35", json!({"linear_num_key_heads": 4}), "cannot share 4 key heads"),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        ("gemma4", json!({"num_kv_shared_layers": 3}), "keys and values that layer 2 shares"),
        ("gemma4", json!({"per_layer_config": {"2": {"sliding_window": 4}}}), "per_layer_config"),
        ("lfm2", json!({"conv_bias": true}), "conv_bias"),
        ("gemma3", json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        ("gemma3", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("deepseek3", json!({"scoring_func": "softmax"}), "scoring_func"),
        ("deepseek3", json!({"attention_bias": true}), "attention_bias"),
        ("deepseek3", json!({"n_group": 5}), "5 groups"),
        ("qwen4exp", json!({"attention_bias": true}), "attention_bias"),
        ("qwen4exp", json!({"indexer_kv_heads": 2}), "indexer_kv_heads"),
        ("qwen4exp", json!({"output_gate_type": "tanh"}), "output_gate_type"),
        ("nemotronhmoe", json!({"moe_latent_size": 32}), "moe_latent_size"),
        ("nemotronh", json!({"time_step_limit": [0.0, 0.1]}), "time_step_limit"),
        ("granitehybrid", json!({"mamba_proj_bias": true}), "mamba_proj_bias"),
        (
            "smallthinker",
            json!({"moe_enable_secondary_experts": true}),
            "moe_enable_secondary_experts",
        ),
        ("qwen3", json!({"final_logit_softcapping": 30.0}), "final_logit_softcapping"),
    ] {
        assert_refused(family(name, changes), words);
    }
}

#[test]
fn a_null_stands_for_the_family_s_own_default() {
    assert_eq!(architecture("mixtral", json!({"rms_norm_eps": null})).norm_eps, 1e-5);
    assert_eq!(windows(&architecture("mistral", json!({"sliding_window": null})))[0], None);
}

#[test]
fn qwen_s_window_starts_at_max_window_layers_once_it_is_turned_on() {
    let on = json!({"use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1,
                    "layer_types": null});
    assert_eq!(windows(&architecture("qwen2", on.clone()))[..2], [None, Some(9)]);
    assert_eq!(windows(&architecture("qwen2moe", on))[..2], [Some(9), None]);
}

#[test]
fn gemma_s_heads_may_be_stated_by_layer() {
    let by_layer = json!({"global_head_dim": null, "num_global_key_value_heads": null,
                          "per_layer_config": {"01": {"head_dim": 64, "num_key_value_heads": 1}}});
    assert_eq!(architecture("gemma4moe", by_layer), architecture("gemma4moe", json!({})));
    let layers = architecture("gemma4", json!({})).layers;
    let sources: Vec<_> = layers.iter().map(|layer| layer.mixer.attention().unwrap().kv).collect();
    assert_eq!(sources[2..], [KvSource::Own, KvSource::Layer(1), KvSource::Layer(2)]);
}

#[test]
fn gemma_s_unified_models_have_no_per_layer_embeddings_unless_they_say() {
    let unified = json!({"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": null});
    let (unified, usual) =
        (architecture("gemma4moe", unified), architecture("gemma4moe", json!({})));
    assert_eq!((unified.layer_embedding, unified.layers), (None, usual.layers));
}

#[test]
fn fused_attention_and_layers_that_predict_further_tokens_change_nothing_in_a_gguf_file() {
    let convert = |file: &Gguf| {
        let saved = NamedTempFile::new().unwrap();
        fs::write(&saved, file.encode(32)).unwrap();
        Converted::new(&saved, None).pack.manifest().clone()
    };
    let mut file = Gguf::llama(64, 32, 64);
    let plain = convert(&file);
    let is_qkv = |it: &mut GgufTensor| {
        ["q", "k", "v"].iter().any(|x| it.name.contains(&format!("attn_{x}.")))
    };
    let bytes = file.tensors.extract_if(.., is_qkv).flat_map(|it| it.bytes).collect();
    let name = "blk.0.attn_qkv.weight".to_owned();
    file.tensors.push(GgufTensor { name, dims: vec![64, 192], kind: 0, bytes });
    file.set("llama.block_count", json!(2)).set("llama.nextn_predict_layers", json!(1));
    file.add_counting("blk.1.nextn.eh_proj.weight", &[128, 64]);
    assert!(convert(&file) == plain);
}

#[test]
fn a_gguf_file_may_say_that_yarn_s_ramp_is_not_rounded() {
    let (mut file, saved) = (Gguf::llama(64, 32, 64), NamedTempFile::new().unwrap());
    file.set("llama.rope.freq_base", json!(10_000.0))
        .set("llama.rope.scaling.type", json!("yarn"))
        .set("llama.rope.scaling.factor", json!(8.0))
        .set("llama.rope.scaling.original_context_length", json!(128))
        .set("llama.rope.scaling.yarn_truncate", json!(false));
    fs::write(&saved, file.encode(32)).unwrap();
    let ropes = open(&saved).unwrap().manifest(None).unwrap().architecture.ropes;
    assert_eq!(ropes, architecture("gptoss", json!({"rope_theta": 10_000.0})).ropes);
}

/// It takes several pieces to convert.
#[test]
fn a_long_query_matrix_is_parted_from_its_gates_head_by_head() {
    let folder = family("qwen35", json!({"num_attention_heads": 100}));
    Safetensors::edit(&folder, |file| {
        replace(file, "q_proj.weight", "F32", &[6400, 64], &counting(6400 * 64));
        replace(file, "o_proj.weight", "F32", &[64, 3200], &counting(64 * 3200));
    });
    let converted = Converted::new(&folder, Some(Quant::F32));
    let layout = &converted.pack.manifest().layout;
    for (part, skipped) in [(Part::Query, 0), (Part::MixerGate, 32)] {
        let rows = converted.rows(layout.fixed, layout.layers[2].weights[&part]);
        for (index, row) in rows.iter().enumerate() {
            assert_eq!(row[1], ((index / 32 * 64 + skipped + index % 32) * 64 + 1) as f32);
        }
    }
}

/// The values are those of E2M1 in the Open Compute Project's Microscaling Formats specification.
#[test]
fn long_mxfp4_experts_keep_their_values() {
    const NEURONS: usize = 9600;
    const LEVELS: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let blocks = 6 * 2 * NEURONS * 2;
    let codes: Vec<_> = (0..blocks * 16).map(|at| (at * 37 % 251) as u8).collect();
    let scales: Vec<_> = (0..blocks).map(|at| (120 + at % 13) as u8).collect();
    let folder = family("gptoss", json!({"intermediate_size": NEURONS, "num_hidden_layers": 1}));
    Safetensors::edit(&folder, |file| {
        file.0.retain(|name, _| !name.contains("layers.1."));
        replace(file, "gate_up_proj_blocks", "U8", &[6, 2 * NEURONS, 2, 16], &codes);
        replace(file, "gate_up_proj_scales", "U8", &[6, 2 * NEURONS, 2], &scales);
        replace(file, "gate_up_proj_bias", "F32", &[6, 2 * NEURONS], &counting(12 * NEURONS));
        replace(file, "down_proj_blocks", "U8", &[6, 64, NEURONS / 32, 16], &codes[..blocks * 8]);
        replace(file, "down_proj_scales", "U8", &[6, 64, NEURONS / 32], &scales[..blocks / 2]);
    });
    let weight = |at: usize| {
        let code = usize::from(codes[at / 2] >> (at % 2 * 4));
        let sign = if code & 8 == 0 { 1.0 } else { -1.0 };
        sign * LEVELS[code & 7] * 2_f32.powi(i32::from(scales[at / 32]) - 127)
    };

    let converted = Converted::new(&folder, None);
    for cluster in converted.pack.manifest().layout.layers[0].clusters_of(4) {
        for (side, tensor) in [cluster.gate, cluster.up].into_iter().enumerate() {
            for (neuron, row) in cluster.neuron_range().zip(converted.rows(cluster.extent, tensor))
            {
                let first = (2 * (4 * NEURONS + neuron) + side) * 64;
                assert!(row.into_iter().eq((first..first + 64).map(weight)), "{neuron}");
            }
        }
    }
}
