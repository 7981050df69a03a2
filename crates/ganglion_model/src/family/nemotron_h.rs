//! Nemotron-H and Nemotron 3: Mamba-2, attention without positions, and networks without a gate. A
//! file's blocks are each one of those, and here a mixer and the network after it are one layer.

use serde_json::json;

use super::{
    Dialect, Family, Names, Settings,
    decoder::{self, SHARED, Variation},
    llama, mamba, rope,
    settings::{Key, layer_type},
};
use crate::{Activation, Architecture, Ffn, LayerSpec, Mixer, Part, Result, Scoring};

pub(super) const FAMILY: Family = Family {
    name: Key("nemotron_h", "nemotron_h"),
    gguf_pairs_adjacent: false,
    tensors: &[TENSORS, mamba::tensors!("mixer"), mamba::TENSORS],
    options: |settings, part| match part {
        // `transformers` has none, whatever `attention_bias` says.
        Part::QueryBias | Part::KeyBias | Part::ValueBias | Part::MixerOutputBias => Ok(Some(None)),
        _ => mamba::options(settings, part),
    },
    splits_layers: true,
    form: mamba::form,
    aliases: &[
        decoder::ROUTED_ALIAS,
        ("moe_shared_expert_intermediate_size", SHARED.0),
        ("layer_norm_epsilon", "rms_norm_eps"),
        ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
        ("mamba_num_heads", "mamba_n_heads"),
        ("n_groups", "mamba_n_groups"),
        ("ssm_state_size", "mamba_d_state"),
        ("conv_kernel", "mamba_d_conv"),
        ("use_conv_bias", "mamba_conv_bias"),
    ],
    defaults: || {
        json!({"vocab_size": 131_072, "intermediate_size": 21504, "num_key_value_heads": 8,
               "head_dim": 128, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
               "mamba_n_groups": 8, "mamba_d_state": 128, "mamba_conv_bias": true,
               "moe_intermediate_size": 7688, "shared_expert_intermediate_size": 7688,
               "expert_weights_norm": false})
    },
    describe,
    ..llama::FAMILY
};

pub(super) const MIXTURE: Family = Family { name: Key("", "nemotron_h_moe"), ..FAMILY };

const TENSORS: Names = &[
    ("embeddings.weight", &[Part::Embedding]),
    ("norm_f.weight", &[Part::FinalNorm]),
    ("mixer.q_proj.weight", &[Part::Query]),
    ("mixer.k_proj.weight", &[Part::Key]),
    ("mixer.v_proj.weight", &[Part::Value]),
    ("mixer.o_proj.weight", &[Part::MixerOutput]),
    ("mixer.up_proj.weight", &[Part::Up]),
    ("mixer.down_proj.weight", &[Part::Down]),
    ("mixer.gate.weight", &[Part::Router]),
    ("mixer.gate.e_score_correction_bias", &[Part::ChoiceBias]),
    ("mixer.experts.*.up_proj.weight", &[Part::Up]),
    ("mixer.experts.*.down_proj.weight", &[Part::Down]),
    ("mixer.experts.up_proj", &[Part::Up]),
    ("mixer.experts.down_proj", &[Part::Down]),
    ("mixer.shared_experts.up_proj.weight", &[Part::SharedUp]),
    ("mixer.shared_experts.down_proj.weight", &[Part::SharedDown]),
    ("exp_probs_b.bias", &[Part::ChoiceBias]),
];

#[derive(Clone, Copy)]
enum Block {
    Mamba,
    Attention,
    Dense,
    Mixture,
}

fn describe(settings: &Settings) -> Result<Architecture> {
    settings.refuse(&[Key("moe_latent_size", "moe_latent_size"), Key("use_bias", "")])?;
    settings.only(Key("mlp_hidden_act", ""), |name| name == "relu2")?;
    settings.only(Key("mamba_hidden_act", ""), |name| name == "silu")?;
    let stated = stated_blocks(settings)?;
    let mut plain = settings.without(&[SHARED]);
    stated.iter().for_each(|it| plain.set(Key("num_hidden_layers", ""), it.len().into()));
    let activation = Some(Activation::SquaredRelu);
    let variation = Variation { activation, partial_rope: true, ..Variation::default() };
    let mut model = decoder::describe(&plain, variation)?;
    model.ropes = vec![rope::still()];
    let head_dim = settings.size(Key("mamba_head_dim", ""))?.unwrap_or(64);
    let mamba = mamba::describe(settings, |heads| heads.saturating_mul(head_dim))?;

    let is_routed = settings.size(decoder::EXPERTS)? > Some(0);
    let mut layers: Vec<LayerSpec> = Vec::new();
    for (index, &LayerSpec { mixer, ffn }) in model.layers.iter().enumerate() {
        // GGUF gives a block no neurons or no KV heads, where it has no use for them.
        let implied = match (ffn.neurons, mixer.attention().map(|it| it.kv_heads)) {
            (0, Some(0)) => Block::Mamba,
            (0, _) => Block::Attention,
            _ if is_routed => Block::Mixture,
            _ => Block::Dense,
        };
        let ffn = match stated.as_ref().map_or(implied, |blocks| blocks[index]) {
            block @ (Block::Mamba | Block::Attention) => {
                let mixer = if matches!(block, Block::Mamba) { Mixer::Mamba(mamba) } else { mixer };
                layers.push(LayerSpec { mixer, ffn: Ffn::ABSENT });
                continue;
            }
            Block::Dense => ffn,
            Block::Mixture => Ffn {
                shared: settings.size(SHARED)?,
                ..decoder::scaled_mixture(settings, index, ffn, Scoring::Sigmoid)?
            },
        };
        match layers.last_mut().filter(|last| last.ffn.is_absent()) {
            Some(last) => last.ffn = ffn,
            None => layers.push(LayerSpec { mixer: Mixer::Absent, ffn }),
        }
    }
    Ok(Architecture { layers, ..model })
}

/// The blocks that a checkpoint lists, by their names or as a string with a character for each.
fn stated_blocks(settings: &Settings) -> Result<Option<Vec<Block>>> {
    if settings.dialect == Dialect::Gguf {
        return Ok(None);
    }
    let (list, pattern) = (Key("layers_block_type", ""), Key("hybrid_override_pattern", ""));
    let names: Vec<_> = match settings.get(list).and_then(|list| list.as_array()) {
        Some(names) => names.iter().map(|name| name.as_str().unwrap_or_default()).collect(),
        None => settings.text(pattern)?.unwrap_or("ME*-").matches(|_| true).collect(),
    };
    let block = |name| match layer_type(name) {
        "M" | "linear_attention" => Ok(Block::Mamba),
        "*" | "full_attention" => Ok(Block::Attention),
        "-" | "mlp" => Ok(Block::Dense),
        "E" | "moe" => Ok(Block::Mixture),
        _ => Err(settings.unsupported(format!("blocks of the kind `{name}` are not supported"))),
    };
    names.into_iter().map(block).collect::<Result<_>>().map(Some)
}
