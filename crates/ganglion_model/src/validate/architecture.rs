//! An architecture's sizes, against the limits and each other.

use ganglion_kernels::{MAX_KEY_DIM, PAGE_POSITIONS};

use super::{Check, MAX_CLUSTERS, MAX_HEAD_DIM, MAX_LAYERS, count, ensure};
use crate::{
    Activation, Architecture, Attention, DeltaNet, DraftHead, ExpertGroups, Ffn, Indexer, KvSource,
    Latent, LayerSpec, Mamba, Mixer, NGrams, Routing, Scoring,
};

const MAX_VOCAB: usize = 1 << 21;
const MAX_HIDDEN: usize = 1 << 16;
const MAX_CONTEXT: usize = 1 << 30;
const MAX_HEADS: usize = 1 << 10;
const MAX_NEURONS: usize = 1 << 18;
const MAX_RANK: usize = 1 << 16;
const MAX_TAPS: usize = 16;
const MAX_EXPERTS: usize = 1 << 12;
const MAX_STREAMS: usize = 16;
const MAX_INDEXED_BLOCKS: usize = 1 << 12;
const MAX_NGRAM_ROWS: usize = i32::MAX as usize;

fn finite(what: &str, value: f32) -> Check {
    ensure!(value.is_finite(), "{what} is {value}")
}

pub(crate) fn architecture(model: &Architecture) -> Check {
    count("the vocabulary size", model.vocab, MAX_VOCAB)?;
    count("the hidden size", model.hidden, MAX_HIDDEN)?;
    count("the context length", model.context, MAX_CONTEXT)?;
    count("the number of layers", model.layers.len(), MAX_LAYERS)?;
    ensure!((0.0..1.0).contains(&model.norm_eps), "the norms' epsilon is {}", model.norm_eps)?;
    finite("the embedding scale", model.embedding_scale)?;
    finite("the residual scale", model.residual_scale)?;
    finite("the logit scale", model.logit_scale)?;
    let cap = model.logit_cap.unwrap_or(1.0);
    ensure!(cap.is_normal() && cap > 0.0, "the logits' cap is {cap}")?;
    count("the width of a per-layer embedding", model.layer_embedding.unwrap_or(1), MAX_HIDDEN)?;
    count("the number of RoPEs", model.ropes.len().max(1), MAX_LAYERS)?;
    for rope in &model.ropes {
        count("a RoPE's number of pairs", rope.frequencies.len(), MAX_HEAD_DIM / 2)?;
        finite("the RoPE magnitude", rope.magnitude)?;
        rope.frequencies.iter().try_for_each(|&value| finite("a RoPE frequency", value))?;
    }
    (0..model.layers.len()).try_for_each(|layer| layer_spec(model, layer))?;
    residual(model)?;
    draft_head(model)?;
    let mut routers = model.layers.iter().filter_map(|layer| layer.ffn.routing);
    let is_uniform = routers.all(|it| it.before_mixer == model.routes_early());
    ensure!(is_uniform, "some routers come before their mixers, and some after")?;
    let experts = model.layers.iter().map(|layer| layer.ffn.experts()).sum();
    count("the number of experts in all layers", experts, MAX_CLUSTERS)
}

fn attention(model: &Architecture, layer: usize, attention: Attention) -> Check {
    let (heads, kv_heads, head_dim) = (attention.heads, attention.kv_heads, attention.head_dim);
    count("the number of heads", heads, MAX_HEADS)?;
    count("the number of KV heads", kv_heads, heads)?;
    ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} KV heads")?;
    let rotated = model.ropes.get(attention.rope).map_or(0, |rope| 2 * rope.frequencies.len());
    count("the head size", head_dim, attention.latent().map_or(MAX_HEAD_DIM, |_| MAX_KEY_DIM))?;
    let fits = (1..=head_dim).contains(&rotated);
    ensure!(fits, "the head size is {head_dim}, but RoPE turns {rotated} values")?;
    finite("the attention scale", attention.scale)?;
    count("the attention window", attention.window.unwrap_or(1), MAX_CONTEXT)?;
    if let Some(temperature) = attention.temperature {
        finite("the attention temperature", temperature.rate)?;
        count("the attention temperature's period", temperature.period, MAX_CONTEXT)?;
    }
    attention.indexer.map_or(Ok(()), |it| indexer(attention, it, rotated))?;
    match attention.kv {
        KvSource::Own | KvSource::Key | KvSource::Target => Ok(()),
        KvSource::Latent(it) => latent(attention, it, rotated),
        KvSource::Layer(source) => {
            let source = model.layers[..layer].get(source).and_then(|it| it.mixer.attention());
            let is_alike = source.is_some_and(|it| attention.can_share(it));
            ensure!(is_alike, "no earlier layer has the keys and values that layer {layer} shares")
        }
    }
}

fn latent(attention: Attention, latent: Latent, rotated: usize) -> Check {
    count("the latent rank", latent.rank, MAX_HEAD_DIM)?;
    count("the queries' rank", latent.query_rank.unwrap_or(1), MAX_RANK)?;
    count("the size of a query", latent.query_dim, MAX_HEAD_DIM)?;
    count("the size of a value", latent.value_dim, MAX_HEAD_DIM)?;
    ensure!((0.0..1.0).contains(&latent.norm_eps), "the norms' epsilon is {}", latent.norm_eps)?;
    let is_whole = (attention.kv_heads, attention.head_dim) == (1, latent.rank + rotated);
    ensure!(is_whole, "a latent key is not one head of {} and {rotated} values", latent.rank)
}

fn indexer(attention: Attention, indexer: Indexer, rotated: usize) -> Check {
    let Indexer { heads, head_dim, block, budget } = indexer;
    count("the indexer's number of heads", heads, MAX_HEADS)?;
    count("the indexer's head size", head_dim, MAX_HEAD_DIM)?;
    count("the size of the indexer's blocks", block, PAGE_POSITIONS)?;
    count("the indexer's budget, in blocks,", budget, MAX_INDEXED_BLOCKS)?;
    ensure!(
        rotated <= head_dim,
        "the indexer's head size is {head_dim}, but RoPE turns {rotated} values"
    )?;
    let is_plain = attention.kv == KvSource::Own && attention.window.is_none();
    ensure!(is_plain, "a layer with an indexer has a window, or no keys of its own")
}

fn mamba(Mamba { heads, head_dim, groups, state_dim, taps }: Mamba) -> Check {
    count("the number of Mamba heads", heads, MAX_HEADS)?;
    count("the number of Mamba groups", groups, heads)?;
    ensure!(heads.is_multiple_of(groups), "{heads} Mamba heads cannot form {groups} groups")?;
    count("the size of a Mamba head", head_dim, MAX_HEAD_DIM)?;
    count("the size of Mamba's state", state_dim, MAX_HEAD_DIM)?;
    count("the convolution's length", taps, MAX_TAPS)
}

fn residual(model: &Architecture) -> Check {
    let Some(streams) = model.streams else {
        return ensure!(model.ngrams.is_empty(), "a model with n-grams has only one stream");
    };
    count("the number of streams", streams.count, MAX_STREAMS)?;
    count("the streams' rank", streams.rank, MAX_RANK)?;
    let is_whole = model.layers.iter().all(|it| it.mixer != Mixer::Absent && !it.ffn.is_absent());
    let is_plain = is_whole && !model.routes_early() && model.layer_embedding.is_none();
    ensure!(is_plain, "a model with several streams has layers that cannot read them")?;
    let is_ordered = model.ngrams.is_sorted_by(|a, b| a.layer < b.layer);
    ensure!(is_ordered, "the layers with n-grams are out of order")?;
    model.ngrams.iter().try_for_each(|it| ngrams(model, it))
}

fn ngrams(model: &Architecture, it: &NGrams) -> Check {
    ensure!(
        it.layer < model.depth(),
        "there are n-grams for layer {}, which does not exist",
        it.layer
    )?;
    let lengths = it.multipliers.len().saturating_sub(1);
    count("the number of tokens before an n-gram's last", lengths, NGrams::LONGEST - 1)?;
    count("the number of n-gram heads", it.heads.len(), MAX_HEADS)?;
    ensure!(it.heads.len().is_multiple_of(lengths), "the n-gram lengths have unequal head counts")?;
    count("the number of n-gram rows", it.rows, MAX_NGRAM_ROWS)?;
    count("the size of a shard of n-grams", it.shard_rows, it.rows)?;
    count("the number of shards of n-grams", it.rows.div_ceil(it.shard_rows), MAX_EXPERTS)?;
    count("the width of an n-gram's row", it.width, MAX_HIDDEN / it.heads.len())?;
    count("the convolution's length", it.taps, MAX_TAPS)?;
    let fits = |&(first, len): &(u64, u64)| len > 0 && first.saturating_add(len) <= it.rows as u64;
    ensure!(it.heads.iter().all(fits), "a head of n-grams lies outside its table")
}

fn draft_head(model: &Architecture) -> Check {
    let borrows =
        |layer: &LayerSpec| layer.mixer.attention().is_some_and(|it| it.kv == KvSource::Target);
    let is_consistent = model.layers.iter().all(|layer| borrows(layer) == model.is_assistant());
    ensure!(
        is_consistent,
        "an assistant must read its target's KV cache in every layer, and no other model may"
    )?;
    match model.draft_head {
        None => Ok(()),
        Some(_) if model.layer_embedding.is_some() || model.routes_early() => {
            Err("a drafting head cannot have per-layer embeddings, or an early router".to_owned())
        }
        Some(DraftHead::Assistant { width }) => {
            ensure!(model.streams.is_none(), "an assistant has several streams")?;
            count("the hidden size of an assistant's model", width, MAX_HIDDEN)
        }
        Some(DraftHead::LastLayer { .. }) => {
            let head = model.layers[1..].last().and_then(|layer| layer.mixer.attention());
            let is_global = head.is_some_and(|it| it.window.is_none() && it.cached_heads() > 0);
            ensure!(is_global, "the drafting head is not a layer of global attention after others")
        }
    }
}

fn delta_net(DeltaNet { key_heads, value_heads, key_dim, value_dim, taps, .. }: DeltaNet) -> Check {
    count("the number of value heads", value_heads, MAX_HEADS)?;
    count("the number of key heads", key_heads, value_heads)?;
    let is_even = value_heads.is_multiple_of(key_heads);
    ensure!(is_even, "{value_heads} value heads cannot share {key_heads} key heads")?;
    count("the size of a key", key_dim, MAX_HEAD_DIM)?;
    count("the size of a value", value_dim, MAX_HEAD_DIM)?;
    count("the convolution's length", taps, MAX_TAPS)
}

fn layer_spec(model: &Architecture, index: usize) -> Check {
    let layer = model.layers[index];
    match layer.mixer {
        Mixer::Attention(spec) => attention(model, index, spec)?,
        Mixer::DeltaNet(net) => delta_net(net)?,
        Mixer::Convolution(it) => count("the convolution's length", it.taps, MAX_TAPS)?,
        Mixer::Mamba(it) => mamba(it)?,
        Mixer::Absent => {}
    }
    if layer.ffn == Ffn::ABSENT {
        return Ok(());
    }
    count("the shared expert's size", layer.ffn.shared.unwrap_or(1), MAX_NEURONS)?;
    count("the feed-forward size", layer.ffn.neurons, MAX_NEURONS)?;
    match layer.ffn.activation {
        Activation::FatRelu { threshold } => finite("the activation's threshold", threshold)?,
        Activation::ShiftedRelu { shift } => finite("the activation's shift", shift)?,
        Activation::ClampedSilu { slope, limit } => {
            finite("the activation's slope", slope).and(finite("the activation's limit", limit))?;
        }
        _ => {}
    }
    if let Some(predictor) = layer.ffn.predictor {
        ensure!(layer.ffn.activation.is_sparse(), "a layer that is not sparse has a predictor")?;
        count("a predictor's rank", predictor.rank, MAX_RANK)?;
        finite("a predictor's threshold", predictor.threshold)?;
    }
    layer.ffn.routing.map_or(Ok(()), routing)
}

fn routing(Routing { experts, active, scoring, scale, groups, .. }: Routing) -> Check {
    count("the number of experts", experts, MAX_EXPERTS)?;
    count("the number of active experts", active, experts)?;
    finite("the experts' scale", scale.unwrap_or(1.0))?;
    let Some(groups) = groups else { return Ok(()) };
    ensure!(scoring == Scoring::Sigmoid, "grouped experts require a sigmoid router")?;
    count("the number of groups of experts", groups.count, ExpertGroups::MOST.min(experts / 2))?;
    count("the number of active groups", groups.active, groups.count)?;
    ensure!(
        experts.is_multiple_of(groups.count),
        "{experts} experts cannot form {} groups",
        groups.count
    )?;
    count("the number of active experts", active, experts / groups.count * groups.active)
}
