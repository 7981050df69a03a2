//! A layout, against its architecture and the size of its file.

use ganglion_kernels::Format;

use super::{Check, MAX_CLUSTERS, architecture, count, ensure};
use crate::{
    Architecture, Bundle, BundleRow, Cluster, ClusterLayout, EXTENT_ALIGN, Extent, Ffn,
    LayerLayout, LayerSpec, Manifest, Part, Projection, TENSOR_ALIGN, Table, Tensor, Vector,
    part::{Home, Presence, Slot},
};

/// Checks the manifest of a pack whose weights must end by the offset `end`.
pub(crate) fn manifest(manifest: &Manifest, end: u64) -> Check {
    let Manifest { architecture: model, layout } = manifest;
    architecture(model)?;
    ensure!(layout.layers.len() == model.layers.len(), "the layout has the wrong layer count")?;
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
    own(Part::FinalNorm, layout.final_norm.map(Tensor::from), before_predictors)?;
    own(Part::Output, Some(layout.output), before_predictors)?;
    let (table, layered) = (layout.embedding.table(), layout.layer_embedding);
    for (part, table) in
        [(Part::Embedding, table), (Part::LayerEmbedding, layered.map(|it| it.table))]
    {
        own(part, table.map(|it| it.tensor), table.map(|it| it.extent).unwrap_or_default())?;
    }
    own(Part::LayerProjection, layered.map(|it| it.projection), before_predictors)?;
    own(Part::LayerProjectionNorm, layered.map(|it| it.norm.into()), before_predictors)?;
    let is_complete = layout.ngram_tables.keys().eq(model.ngrams.iter().map(|it| &it.layer));
    ensure!(is_complete, "the tables of n-grams are not those of its layers")?;
    for (ngrams, table) in model.ngrams.iter().zip(layout.ngram_tables.values()) {
        let shape = (ngrams.place(ngrams.rows - 1) + 1, ngrams.width);
        tensor("a table of n-grams", table.tensor, shape, table.extent)?;
        let is_sealed =
            table.tensor.offset == 0 && table.extent.len == Table::sealed_bytes(table.tensor);
        ensure!(is_sealed, "a table of n-grams does not fill its extent")?;
    }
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
            (ClusterLayout::Panels, false) => panels(hidden, spec.ffn, cluster)?,
            (ClusterLayout::Bundles, true) => bundles(hidden, cluster, &layer.clusters[0])?,
            _ => return Err("a cluster's layout does not suit the activation".to_owned()),
        }
        neuron += cluster.neurons;
        if neuron == spec.ffn.neurons {
            (expert, neuron) = (expert + 1, 0);
        }
    }
    let experts = if spec.ffn.is_absent() { 0 } else { spec.ffn.experts() };
    ensure!((expert, neuron) == (experts, 0), "the clusters do not cover the neurons")?;
    let (rates, clusters) = (layer.firing.len(), layer.clusters.len());
    ensure!(rates == 0 || rates == clusters, "{clusters} clusters have {rates} firing rates")?;
    (layer.firing.iter())
        .try_for_each(|rate| ensure!((0.0..=1.0).contains(rate), "a firing rate is {rate}"))
}

fn panels(hidden: usize, ffn: Ffn, cluster: &Cluster) -> Check {
    let gates = if ffn.activation.is_gated() { cluster.neurons } else { 0 };
    tensor("a gate matrix", cluster.gate, (gates, hidden), cluster.extent)?;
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
