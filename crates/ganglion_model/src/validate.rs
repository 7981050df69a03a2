//! The one place where a model's sizes are checked, so that all other code can index with them.
//!
//! The architecture comes first. Once its sizes are within the limits no product of them overflows,
//! and a layout only has to agree with it.

use ganglion_kernels::Format;

use crate::{
    Activation, Architecture, Attention, Bundle, BundleRow, Cluster, ClusterLayout, DeltaNet,
    EXTENT_ALIGN, Extent, Ffn, KvSource, LayerLayout, LayerSpec, Manifest, Mixer, Part, Projection,
    TENSOR_ALIGN, Tensor, TextFiles, Vector,
    manifest::{MAX_TEXT_BYTES, MAX_TEXT_FILES, text_too_long},
    part::{Home, Presence, Slot},
};

pub(crate) const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_HEAD_DIM: usize = ganglion_kernels::MAX_HEAD_DIM;
pub(crate) const MAX_CLUSTERS: usize = 1 << 18;
const MAX_VOCAB: usize = 1 << 21;
const MAX_HIDDEN: usize = 1 << 16;
const MAX_CONTEXT: usize = 1 << 30;
const MAX_HEADS: usize = 1 << 10;
const MAX_NEURONS: usize = 1 << 18;
const MAX_RANK: usize = 1 << 16;
const MAX_TAPS: usize = 16;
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
    let experts = model.layers.iter().map(|layer| layer.ffn.experts()).sum();
    count("the number of experts in all layers", experts, MAX_CLUSTERS)
}

fn attention(model: &Architecture, layer: usize, attention: Attention) -> Check {
    let (heads, kv_heads, head_dim) = (attention.heads, attention.kv_heads, attention.head_dim);
    count("the number of heads", heads, MAX_HEADS)?;
    count("the number of KV heads", kv_heads, heads)?;
    ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} KV heads")?;
    let rotated = model.ropes.get(attention.rope).map_or(0, |rope| 2 * rope.frequencies.len());
    count("the head size", head_dim, MAX_HEAD_DIM)?;
    let fits = (1..=head_dim).contains(&rotated);
    ensure!(fits, "the head size is {head_dim}, but RoPE turns {rotated} values")?;
    finite("the attention scale", attention.scale)?;
    count("the attention window", attention.window.unwrap_or(1), MAX_CONTEXT)?;
    let KvSource::Layer(source) = attention.kv else { return Ok(()) };
    let source = model.layers[..layer].get(source).and_then(|it| it.mixer.attention());
    let is_alike =
        source.is_some_and(|it| (it.cached_heads(), it.head_dim) == (kv_heads, head_dim));
    ensure!(is_alike, "no earlier layer has the keys and values that layer {layer} shares")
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
    }
    count("the shared expert's size", layer.ffn.shared.unwrap_or(1), MAX_NEURONS)?;
    count("the feed-forward size", layer.ffn.neurons, MAX_NEURONS)?;
    match layer.ffn.activation {
        Activation::FatRelu { threshold } => finite("the activation's threshold", threshold)?,
        Activation::ShiftedRelu { shift } => finite("the activation's shift", shift)?,
        Activation::ClampedSilu { slope, limit } => {
            finite("the activation's slope", slope).and(finite("the activation's limit", limit))?;
        }
        Activation::Silu | Activation::Gelu | Activation::Relu | Activation::DoubleRelu => {}
    }
    if let Some(predictor) = layer.ffn.predictor {
        ensure!(layer.ffn.activation.is_sparse(), "a layer that is not sparse has a predictor")?;
        count("a predictor's rank", predictor.rank, MAX_RANK)?;
        finite("a predictor's threshold", predictor.threshold)?;
    }
    layer.ffn.routing.map_or(Ok(()), |routing| {
        count("the number of experts", routing.experts, MAX_EXPERTS)?;
        count("the number of active experts", routing.active, routing.experts)
    })
}

pub(crate) fn text(files: &TextFiles) -> Check {
    ensure!(files.len() <= MAX_TEXT_FILES, "it has more than {MAX_TEXT_FILES} text files")?;
    files.iter().try_for_each(|(name, bytes)| {
        ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "{}", text_too_long(name))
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

    let start = layout.predictors_start();
    ensure!(start <= layout.fixed.len, "the predictors lie outside their extent")?;
    let before_predictors = Extent { len: start, ..layout.fixed };
    let own = |part: Part, tensor, extent| weight(model, part.of(0), tensor, extent);
    own(Part::FinalNorm, Some(layout.final_norm.into()), before_predictors)?;
    own(Part::Output, Some(layout.output), before_predictors)?;
    let (table, layered) = (layout.embedding.table(), layout.layer_embedding);
    for (part, table) in
        [(Part::Embedding, table), (Part::LayerEmbedding, layered.map(|it| it.table))]
    {
        own(part, table.map(|it| it.tensor), table.map(|it| it.extent).unwrap_or_default())?;
    }
    own(Part::LayerProjection, layered.map(|it| it.projection), before_predictors)?;
    own(Part::LayerProjectionNorm, layered.map(|it| it.norm.into()), before_predictors)?;
    let mut next = start;
    for (index, (spec, layer)) in model.layers.iter().zip(&layout.layers).enumerate() {
        fixed_weights(model, index, layer, before_predictors)?;
        predictors(model.hidden, spec.ffn, layer, layout.fixed, &mut next)
            .and_then(|()| clusters(model.hidden, spec, layer))
            .map_err(|problem| format!("in layer {index}, {problem}"))?;
    }
    Ok(())
}

fn fixed_weights(model: &Architecture, index: usize, layer: &LayerLayout, fixed: Extent) -> Check {
    let is_known = layer.weights.keys().all(|part| part.home() == Home::Layer);
    ensure!(is_known, "layer {index} lists a part that is not one of a layer's fixed weights")?;
    (Part::fixed_in_layer()).try_for_each(|part| {
        weight(model, part.of(index), layer.weights.get(&part).copied(), fixed)
    })
}

/// Checks what a layout has, or does not have, for a `slot`.
fn weight(model: &Architecture, slot: Slot, found: Option<Tensor>, extent: Extent) -> Check {
    let Some(found) = found else {
        return ensure!(slot.presence(model) != Presence::Always, "{slot} is missing");
    };
    ensure!(slot.presence(model) != Presence::Never, "the architecture has no use for {slot}")?;
    ensure!(!slot.part.is_exact() || found.format == Format::F32, "{slot} is not in F32")?;
    let shape = slot.shape(model);
    tensor(&slot.to_string(), found, (shape.rows, shape.cols), extent)
}

/// Predictors follow one another without overlap, from `next` on, so that they can be rewritten.
fn predictors(
    hidden: usize,
    ffn: Ffn,
    layer: &LayerLayout,
    fixed: Extent,
    next: &mut u64,
) -> Check {
    let (experts, rank) = ffn.predictor.map_or((0, 0), |it| (ffn.experts(), it.rank));
    let found = layer.predictors.len();
    ensure!(found == experts, "there are {found} predictors, not {experts}")?;
    for predictor in &layer.predictors {
        for (what, weights, shape) in [
            ("a first predictor matrix", predictor.first, (rank, hidden)),
            ("a second predictor matrix", predictor.second, (ffn.neurons, rank)),
        ] {
            projection(what, weights, shape, fixed)?;
            for tensor in weights.tensors() {
                inside(what, tensor.offset, tensor.bytes(), fixed)?;
                ensure!(tensor.offset >= *next, "{what} overlaps what comes before it")?;
                *next = tensor.offset + tensor.bytes();
            }
        }
    }
    Ok(())
}

fn clusters(hidden: usize, spec: &LayerSpec, layer: &LayerLayout) -> Check {
    let (mut expert, mut neuron) = (0, 0);
    for cluster in &layer.clusters {
        let follows = (cluster.expert, cluster.first_neuron) == (expert, neuron);
        ensure!(follows, "no cluster starts at neuron {neuron} of expert {expert}")?;
        count("a cluster's number of neurons", cluster.neurons, spec.ffn.neurons - neuron)?;
        match (cluster.layout, spec.ffn.activation.is_sparse()) {
            (ClusterLayout::Panels, false) => panels(hidden, cluster)?,
            (ClusterLayout::Bundles, true) => bundles(hidden, cluster, &layer.clusters[0])?,
            _ => return Err("a cluster's layout does not suit the activation".to_owned()),
        }
        neuron += cluster.neurons;
        if neuron == spec.ffn.neurons {
            (expert, neuron) = (expert + 1, 0);
        }
    }
    ensure!((expert, neuron) == (spec.ffn.experts(), 0), "the clusters do not cover the neurons")?;
    let (rates, clusters) = (layer.firing.len(), layer.clusters.len());
    ensure!(rates == 0 || rates == clusters, "{clusters} clusters have {rates} firing rates")?;
    (layer.firing.iter())
        .try_for_each(|rate| ensure!((0.0..=1.0).contains(rate), "a firing rate is {rate}"))
}

fn panels(hidden: usize, cluster: &Cluster) -> Check {
    tensor("a gate matrix", cluster.gate, (cluster.neurons, hidden), cluster.extent)?;
    tensor("an up matrix", cluster.up, (cluster.neurons, hidden), cluster.extent)?;
    tensor("a down matrix", cluster.down, (hidden, cluster.neurons), cluster.extent)
}

/// The formats of a layer's `first` cluster settle every other number.
fn bundles(hidden: usize, cluster: &Cluster, first: &Cluster) -> Check {
    let formats = [first.gate, first.up, first.down].map(|tensor| tensor.format);
    for format in formats {
        ensure!(format.suits_bundles(), "a bundle has a row in {format}")?;
        ensure!(hidden.is_multiple_of(format.block_len()), "a bundle splits a block of {format}")?;
    }
    let bundle = Bundle::new(formats, hidden);
    let expected = BundleRow::ALL.map(|row| bundle.tensor(row, cluster.neurons, hidden));
    let found = [cluster.gate, cluster.up, cluster.down];
    ensure!(found == expected, "a cluster's bundles are not of the layer's shape")?;
    let len = cluster.neurons as u64 * bundle.bytes() as u64;
    ensure!(cluster.extent.len == len, "a cluster's bundles do not fill its extent")
}

fn projection(what: &str, projection: Projection, shape: (usize, usize), extent: Extent) -> Check {
    tensor(what, projection.weight, shape, extent)?;
    projection.bias.map_or(Ok(()), |bias| vector(what, bias, shape.0, extent))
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
