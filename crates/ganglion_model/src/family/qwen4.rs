//! Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with several residual streams, a sparse-attention indexer and, in
//! the MoE models, an n-gram embedding table.

use serde_json::json;

use super::{
    Dialect, Family, Names, Settings,
    decoder::{self, SHARED},
    names, qwen, qwen3_5,
    settings::Key,
};
use crate::{Architecture, Indexer, Mixer, NGrams, Part::*, Result, Streams};

pub(super) const FLASH_NEXT: Family = Family {
    name: Key("qwen4_exp", "qwen4exp"),
    tensors: &[
        STREAMS,
        INDEXER,
        NGRAMS,
        qwen3_5::MIXERS,
        names::QK_NORMS,
        qwen::SHARED_EXPERT,
        names::HEAD,
    ],
    defaults: || {
        json!({"vocab_size": 248_320, "hidden_size": 2048, "num_hidden_layers": 40,
               "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
               "max_position_embeddings": 32768, "moe_intermediate_size": 512,
               "shared_expert_intermediate_size": 512, "num_local_experts": 512,
               "num_experts_per_tok": 10, "feed_forward_length": 0})
    },
    describe: |settings| {
        let mut model = describe(&settings.without(&[SHARED]))?;
        for (index, layer) in model.layers.iter_mut().enumerate() {
            layer.ffn = decoder::mixture(settings, index, layer.ffn, true)?;
        }
        model.ngrams = ngrams(settings)?;
        Ok(model)
    },
    ..qwen3_5::MIXTURE
};

pub(super) const MIXTURE: Family =
    Family { name: Key("qwen4_moe", ""), defaults: || with_indexer(4), ..FLASH_NEXT };

pub(super) const DENSE: Family = Family {
    name: Key("qwen4", ""),
    defaults: || {
        let mut defaults = with_indexer(16);
        (defaults["intermediate_size"], defaults[SHARED.0]) = (12288.into(), 0.into());
        defaults
    },
    describe,
    ..FLASH_NEXT
};

/// The defaults of a family whose indexer has this many `heads`.
fn with_indexer(heads: usize) -> serde_json::Value {
    let mut defaults = (FLASH_NEXT.defaults)();
    let sizes = [(INDEX_HEADS, heads), (INDEX_DIM, 256), (INDEX_BUDGET, 2048), (INDEX_BLOCK, 4)];
    sizes.into_iter().for_each(|(key, size)| defaults[key.0] = size.into());
    defaults
}

const STREAMS: Names = &[
    ("attn_hyper_connection.hc_norm.weight", &[MixerStreamNorm]),
    ("attn_hyper_connection.input_mix_weight_down.weight", &[MixerStreamDown]),
    ("attn_hyper_connection.input_mix_weight_up.weight", &[MixerStreamUp]),
    ("attn_hyper_connection.block_inject_weight.weight", &[MixerStreamWrite]),
    ("mlp_hyper_connection.hc_norm.weight", &[FfnStreamNorm]),
    ("mlp_hyper_connection.input_mix_weight_down.weight", &[FfnStreamDown]),
    ("mlp_hyper_connection.input_mix_weight_up.weight", &[FfnStreamUp]),
    ("mlp_hyper_connection.block_inject_weight.weight", &[FfnStreamWrite]),
    ("hyper_connection_mixer.hc_norm.weight", &[FinalStreamNorm]),
    ("hyper_connection_mixer.input_mix_weight_down.weight", &[FinalStreamDown]),
    ("hyper_connection_mixer.input_mix_weight_up.weight", &[FinalStreamUp]),
    ("mtp.hyper_connection_mixer.hc_norm.weight", &[FinalStreamNorm]),
    ("mtp.hyper_connection_mixer.input_mix_weight_down.weight", &[FinalStreamDown]),
    ("mtp.hyper_connection_mixer.input_mix_weight_up.weight", &[FinalStreamUp]),
    ("hc_attn_norm.weight", &[MixerStreamNorm]),
    ("hc_attn_down.weight", &[MixerStreamDown]),
    ("hc_attn_up.weight", &[MixerStreamUp]),
    ("hc_attn_inject.weight", &[MixerStreamWrite]),
    ("hc_attn_down_inject.weight", &[MixerStreamDown, MixerStreamWrite]),
    ("hc_ffn_norm.weight", &[FfnStreamNorm]),
    ("hc_ffn_down.weight", &[FfnStreamDown]),
    ("hc_ffn_up.weight", &[FfnStreamUp]),
    ("hc_ffn_inject.weight", &[FfnStreamWrite]),
    ("hc_ffn_down_inject.weight", &[FfnStreamDown, FfnStreamWrite]),
    ("output_hc_norm.weight", &[FinalStreamNorm]),
    ("output_hc_down.weight", &[FinalStreamDown]),
    ("output_hc_up.weight", &[FinalStreamUp]),
    ("nextn.hc_head_norm.weight", &[FinalStreamNorm]),
    ("nextn.hc_head_down.weight", &[FinalStreamDown]),
    ("nextn.hc_head_up.weight", &[FinalStreamUp]),
];

const INDEXER: Names = &[
    ("self_attn.indexer.index_qk_proj.weight", &[IndexQuery, IndexKey]),
    ("self_attn.indexer.q_layernorm.weight", &[IndexQueryNorm]),
    ("self_attn.indexer.k_layernorm.weight", &[IndexKeyNorm]),
    ("indexer.q_proj.weight", &[IndexQuery]),
    ("indexer.k_proj.weight", &[IndexKey]),
    ("indexer.q_norm.weight", &[IndexQueryNorm]),
    ("indexer.k_norm.weight", &[IndexKeyNorm]),
    // A GGUF file keeps these in a layer that it gives no block size.
    ("indexer.q_proj.weight", &[]),
    ("indexer.k_proj.weight", &[]),
    ("indexer.q_norm.weight", &[]),
    ("indexer.k_norm.weight", &[]),
];

const NGRAMS: Names = &[
    ("ple.ple_embedding.ngram_embedding.weight", &[NGramTable]),
    ("ple.ple_embedding.ngram_embedding.shard_*.weight", &[NGramTable]),
    ("ple.key_proj.weight", &[NGramKey]),
    ("ple.value_proj.weight", &[NGramValue]),
    ("ple.norm_key.weight", &[NGramKeyNorm]),
    ("ple.norm_query.weight", &[NGramQueryNorm]),
    ("ple.norm_conv.weight", &[NGramConvolutionNorm]),
    ("ple.conv1d.weight", &[NGramConvolution]),
    (GGUF_TABLE, &[NGramTable]),
    ("ple_key.weight", &[NGramKey]),
    ("ple_value.weight", &[NGramValue]),
    ("ple_norm_key.weight", &[NGramKeyNorm]),
    ("ple_norm_query.weight", &[NGramQueryNorm]),
    ("ple_norm_conv.weight", &[NGramConvolutionNorm]),
    ("ple_conv1d.weight", &[NGramConvolution]),
];

const GGUF_TABLE: &str = "per_layer_token_embd.weight";
const INDEX_HEADS: Key = Key("indexer_n_heads", "attention.indexer.head_count");
const INDEX_DIM: Key = Key("indexer_head_dim", "attention.indexer.key_length");
const INDEX_BUDGET: Key = Key("indexer_budget", "attention.indexer.top_k");
const INDEX_BLOCK: Key = Key("indexer_compress_ratio", "attention.compress_ratios");

fn describe(settings: &Settings) -> Result<Architecture> {
    let gate = Key("output_gate_type", "");
    let sigmoid_gate = settings.dialect == Dialect::Gguf || settings.text(gate)? == Some("sigmoid");
    let mut model = qwen3_5::describe(&settings.without(&[gate][..usize::from(sigmoid_gate)]))?;
    model.streams = Some(Streams {
        count: settings.size_or(Key("hc_count", "hyper_connection.count"), 4)?,
        rank: settings.size_or(Key("hc_lowrank", "hyper_connection.low_rank"), 320)?,
    });
    for (index, layer) in model.layers.iter_mut().enumerate() {
        match &mut layer.mixer {
            Mixer::DeltaNet(net) => net.sigmoid_gate = sigmoid_gate,
            Mixer::Attention(attention) => attention.indexer = indexer(settings, index)?,
            _ => {}
        }
    }
    Ok(model)
}

fn indexer(settings: &Settings, layer: usize) -> Result<Option<Indexer>> {
    let Some(block @ 1..) = settings.size_in(layer, INDEX_BLOCK)? else { return Ok(None) };
    settings.only(Key("indexer_kv_heads", ""), |heads| heads == 1)?;
    settings
        .only(INDEX_BUDGET, |it| it.as_u64().is_some_and(|it| it.is_multiple_of(block as u64)))?;
    let size = |key| settings.size(key)?.ok_or_else(|| settings.lacks(key));
    let (heads, head_dim) = (size(INDEX_HEADS)?, size(INDEX_DIM)?);
    Ok(Some(Indexer { heads, head_dim, block, budget: size(INDEX_BUDGET)? / block }))
}

/// A checkpoint has the hash's constants among its tensors, so they are not known at first.
fn ngrams(settings: &Settings) -> Result<Vec<NGrams>> {
    let mut layers = settings.sizes(Key("ple_layer_ids", "ple.layers"))?.unwrap_or_default();
    layers.sort_unstable();
    layers.dedup();
    layers.retain(|_| settings.knows_tensors());
    layers.into_iter().map(|layer| table(settings, layer)).collect()
}

fn table(settings: &Settings, stated: usize) -> Result<NGrams> {
    let is_gguf = settings.dialect == Dialect::Gguf;
    // A checkpoint counts these layers from one.
    let layer = if is_gguf { stated } else { stated.wrapping_sub(1) };
    let module = format!("layers.{layer}.ple.ple_embedding");
    let constants = |in_checkpoint, in_gguf| match is_gguf {
        true => settings.constants(in_gguf),
        false => settings.constants(&format!("{module}.{in_checkpoint}")),
    };
    let firsts = constants("ngram_heads_offsets", "ple.head_offsets")?;
    let sizes = constants("ngram_heads_vocab_sizes", "ple.head_vocab_sizes")?;

    let whole =
        if is_gguf { GGUF_TABLE.to_owned() } else { format!("{module}.ngram_embedding.weight") };
    let shards = (0..)
        .map_while(|it| settings.tensor(&format!("{module}.ngram_embedding.shard_{it}.weight")));
    let shards: Vec<_> = settings.tensor(&whole).into_iter().chain(shards).collect();
    let Some(&&[shard_rows, width]) = shards.first() else {
        return Err(settings.unsupported(format!("it lacks the matrix `{whole}`")));
    };
    let rows =
        shards.iter().filter_map(|dims| dims.first()).fold(0, |sum, it| it.saturating_add(sum));
    let size = |size: u64| usize::try_from(size).unwrap_or(usize::MAX);

    let key = Key("eos_token_id", "ple.eos_token_id");
    let separator =
        settings.get(key).and_then(|it| it.get(0).unwrap_or(it).as_u64()?.try_into().ok());
    Ok(NGrams {
        layer,
        multipliers: constants("layer_multipliers", "ple.layer_multipliers")?,
        heads: firsts.into_iter().zip(sizes).collect(),
        separator: separator.ok_or_else(|| settings.lacks(key))?,
        rows: size(rows),
        shard_rows: size(shard_rows),
        width: size(width),
        taps: settings.size_or(Key("ple_conv_kernel_size", "ple.conv_kernel"), 4)?,
    })
}
