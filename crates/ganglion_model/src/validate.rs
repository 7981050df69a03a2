//! The one place where a model's sizes are checked, so that all other code can index with them.
//!
//! The architecture comes first. Once its sizes are within the limits no product of them overflows,
//! and a layout only has to agree with it.

use ganglion_kernels::Format;

use crate::{
    Architecture, EXTENT_ALIGN, Embedding, Extent, LayerLayout, LayerSpec, Manifest, Mixer,
    TENSOR_ALIGN, Tensor, Vector,
};

pub(crate) const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_HEAD_DIM: usize = 256;
pub(crate) const MAX_CLUSTERS: usize = 1 << 18;
const MAX_VOCAB: usize = 1 << 21;
const MAX_HIDDEN: usize = 1 << 16;
const MAX_CONTEXT: usize = 1 << 30;
const MAX_HEADS: usize = 1 << 10;
const MAX_NEURONS: usize = 1 << 18;
const MAX_EXPERTS: usize = 1 << 12;

/// What is wrong, as a clause.
pub(crate) type Check = Result<(), String>;

macro_rules! ensure {
    ($holds:expr, $($problem:tt)+) => {
        if $holds { Ok(()) } else { Err(format!($($problem)+)) }
    };
}

pub(crate) fn count(what: &str, value: usize, limit: usize) -> Check {
    ensure!((1..=limit).contains(&value), "{what} is {value}, and must be from 1 to {limit}")
}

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
    for rope in &model.ropes {
        count("a RoPE's number of pairs", rope.frequencies.len(), MAX_HEAD_DIM / 2)?;
        finite("the RoPE magnitude", rope.magnitude)?;
        rope.frequencies.iter().try_for_each(|&value| finite("a RoPE frequency", value))?;
    }
    model.layers.iter().try_for_each(|layer| layer_spec(model, layer))?;
    let experts = model.layers.iter().map(|layer| layer.ffn.experts()).sum();
    count("the number of experts in all layers", experts, MAX_CLUSTERS)
}

fn layer_spec(model: &Architecture, layer: &LayerSpec) -> Check {
    let Mixer::Attention(attention) = layer.mixer;
    let (heads, kv_heads, head_dim) = (attention.heads, attention.kv_heads, attention.head_dim);
    count("the number of heads", heads, MAX_HEADS)?;
    count("the number of KV heads", kv_heads, heads)?;
    ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} KV heads")?;
    let rotated = model.ropes.get(attention.rope).map_or(0, |rope| 2 * rope.frequencies.len());
    count("the head size", head_dim, MAX_HEAD_DIM)?;
    ensure!(rotated == head_dim, "the head size is {head_dim}, but RoPE turns {rotated} values")?;
    finite("the attention scale", attention.scale)?;
    count("the attention window", attention.window.unwrap_or(1), MAX_CONTEXT)?;
    count("the feed-forward size", layer.ffn.neurons, MAX_NEURONS)?;
    layer.ffn.routing.map_or(Ok(()), |routing| {
        count("the number of experts", routing.experts, MAX_EXPERTS)?;
        count("the number of active experts", routing.active, routing.experts)
    })
}

/// Checks the manifest of a pack whose weights must end by the offset `end`.
pub(crate) fn manifest(manifest: &Manifest, end: u64) -> Check {
    let Manifest { architecture: model, layout } = manifest;
    architecture(model)?;
    ensure!(layout.layers.len() == model.layers.len(), "the layers and their weights differ")?;
    count("the number of clusters", layout.clusters().count(), MAX_CLUSTERS)?;

    let mut next = EXTENT_ALIGN;
    for (Extent { offset, len }, _) in layout.extents() {
        ensure!(offset == next, "an extent starts at {offset}, not at {next}")?;
        next = (len.checked_next_multiple_of(EXTENT_ALIGN))
            .and_then(|padded| offset.checked_add(padded))
            .filter(|&padded_end| padded_end <= end && isize::try_from(len).is_ok())
            .ok_or_else(|| format!("the extent at {offset}, of {len} bytes, is too long"))?;
    }

    let table = (model.vocab, model.hidden);
    vector("the final norm", layout.final_norm, model.hidden, layout.fixed)?;
    tensor("the output matrix", layout.output, table, layout.fixed)?;
    if let Embedding::Table { extent, tensor: embedding, .. } = layout.embedding {
        tensor("the embedding table", embedding, table, extent)?;
    }
    for (index, (spec, layer)) in model.layers.iter().zip(&layout.layers).enumerate() {
        fixed_weights(model.hidden, spec, layer, layout.fixed)
            .and_then(|()| clusters(model.hidden, spec, layer))
            .map_err(|problem| format!("in layer {index}, {problem}"))?;
    }
    Ok(())
}

fn fixed_weights(hidden: usize, spec: &LayerSpec, layer: &LayerLayout, fixed: Extent) -> Check {
    let Mixer::Attention(attention) = spec.mixer;
    let queries = attention.heads * attention.head_dim;
    let keys = attention.kv_heads * attention.head_dim;
    vector("the mixer's norm", layer.mixer_norm, hidden, fixed)?;
    vector("the feed-forward norm", layer.ffn_norm, hidden, fixed)?;
    for (what, projection, shape) in [
        ("the query projection", layer.query, (queries, hidden)),
        ("the key projection", layer.key, (keys, hidden)),
        ("the value projection", layer.value, (keys, hidden)),
        ("the output projection", layer.output, (hidden, queries)),
    ] {
        tensor(what, projection.weight, shape, fixed)?;
        projection.bias.map_or(Ok(()), |bias| vector(what, bias, shape.0, fixed))?;
    }
    match (spec.ffn.routing, layer.router) {
        (None, None) => Ok(()),
        (Some(routing), Some(router)) if router.format == Format::F32 => {
            tensor("the router", router, (routing.experts, hidden), fixed)
        }
        _ => Err("the router does not suit the routing".to_owned()),
    }
}

fn clusters(hidden: usize, spec: &LayerSpec, layer: &LayerLayout) -> Check {
    let (mut expert, mut neuron) = (0, 0);
    for cluster in &layer.clusters {
        let follows = (cluster.expert, cluster.first_neuron) == (expert, neuron);
        ensure!(follows, "no cluster starts at neuron {neuron} of expert {expert}")?;
        count("a cluster's number of neurons", cluster.neurons, spec.ffn.neurons - neuron)?;
        tensor("a gate matrix", cluster.gate, (cluster.neurons, hidden), cluster.extent)?;
        tensor("an up matrix", cluster.up, (cluster.neurons, hidden), cluster.extent)?;
        tensor("a down matrix", cluster.down, (hidden, cluster.neurons), cluster.extent)?;
        neuron += cluster.neurons;
        if neuron == spec.ffn.neurons {
            (expert, neuron) = (expert + 1, 0);
        }
    }
    ensure!((expert, neuron) == (spec.ffn.experts(), 0), "the clusters do not cover the neurons")
}

fn tensor(what: &str, tensor: Tensor, shape: (usize, usize), extent: Extent) -> Check {
    let Tensor { format, rows, cols, offset } = tensor;
    ensure!((rows, cols) == shape, "{what} is {rows} × {cols}, not {} × {}", shape.0, shape.1)?;
    ensure!(cols.is_multiple_of(format.block_len()), "{what} splits a block of {format}")?;
    inside(what, offset, tensor.bytes(), extent)
}

fn vector(what: &str, vector: Vector, len: usize, extent: Extent) -> Check {
    ensure!(vector.len == len, "{what} has {} values, not {len}", vector.len)?;
    inside(what, vector.offset, vector.bytes(), extent)
}

fn inside(what: &str, offset: u64, bytes: u64, extent: Extent) -> Check {
    ensure!(offset.is_multiple_of(TENSOR_ALIGN), "{what} is not aligned")?;
    ensure!(offset.saturating_add(bytes) <= extent.len, "{what} lies outside its extent")
}
