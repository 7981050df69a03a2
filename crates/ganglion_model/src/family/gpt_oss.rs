//! gpt-oss: attention with sinks, a window in every other layer, and biases throughout its experts.

use serde_json::json;

use super::{
    Dialect, Family, Form, Settings,
    decoder::{self, Variation},
    llama,
    settings::Key,
};
use crate::{Activation, Architecture, Part, Result};

pub(super) const FAMILY: Family = Family {
    name: Key("gpt_oss", "gpt-oss"),
    gguf_pairs_adjacent: false,
    tensors: &[&[
        ("self_attn.sinks", &[Part::Sinks]),
        ("mlp.router.weight", &[Part::Router]),
        ("mlp.router.bias", &[Part::RouterBias]),
        ("mlp.experts.gate_up_proj_bias", &[Part::GateBias, Part::UpBias]),
        ("mlp.experts.down_proj_bias", &[Part::DownBias]),
        ("attn_sinks.weight", &[Part::Sinks]),
        ("post_attention_norm.weight", &[Part::FfnNorm]),
        ("ffn_gate_inp.bias", &[Part::RouterBias]),
        ("ffn_gate_exps.bias", &[Part::GateBias]),
        ("ffn_up_exps.bias", &[Part::UpBias]),
        ("ffn_down_exps.bias", &[Part::DownBias]),
    ]],
    form: |part, dialect| Form {
        alternates: dialect != Dialect::Gguf && matches!(part, Part::Gate | Part::GateBias),
        is_transposed: dialect != Dialect::Gguf && matches!(part, Part::Gate | Part::Down),
        value: None,
    },
    aliases: &[decoder::EXPERTS_ALIAS],
    defaults: || {
        json!({"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880,
               "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
               "head_dim": 64, "max_position_embeddings": 131_072, "sliding_window": 128,
               "rms_norm_eps": 1e-5, "attention_bias": true, "num_local_experts": 128,
               "num_experts_per_tok": 4, "rope_theta": 150_000.0,
               "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": false,
                                   "original_max_position_embeddings": 4096}})
    },
    describe,
    ..llama::FAMILY
};

fn describe(settings: &Settings) -> Result<Architecture> {
    let activation = Some(Activation::ClampedSilu {
        slope: settings.number(Key("swiglu_alpha", ""))?.unwrap_or(1.702) as f32,
        limit: settings.number(Key("swiglu_limit", ""))?.unwrap_or(7.0) as f32,
    });
    let base = settings.get(Key("", "rope.freq_base"));
    settings.only(Key("", "rope.freq_base_swa"), |own| Some(own) == base)?;
    let variation = Variation { activation, ..Variation::routed(settings)? };
    let mut model = decoder::describe(&settings.without(&[decoder::WINDOW]), variation)?;
    decoder::slide(&mut model, settings, |layer| layer % 2 == 0)?;
    Ok(model)
}
