//! Where the rows of a checkpoint's matrix go in the pack.

use crate::{Cluster, Extent, Layout, Part, Table, Tensor, Vector, part::Slot};

/// A tensor of the pack, and the corner of the checkpoint's matrix at which it starts.
pub(crate) struct Target {
    pub extent: Extent,
    pub tensor: Tensor,
    pub first_row: usize,
    pub first_col: usize,
}

/// The tensors that together hold one expert's matrix in `slot`.
pub(crate) fn targets(layout: &Layout, slot: Slot, expert: usize) -> Vec<Target> {
    let layer = &layout.layers[slot.layer];
    let whole = |extent, tensor| Target { extent, tensor, first_row: 0, first_col: 0 };
    let matrix = |tensor| vec![whole(layout.fixed, tensor)];
    let vector = |vector: Vector| matrix(vector.into());
    let bias = |bias: Option<Vector>| bias.map(vector).unwrap_or_default();

    let clusters = layer.clusters_of(expert).iter();
    let rows =
        |c: &Cluster, tensor| Target { first_row: c.first_neuron, ..whole(c.extent, tensor) };
    let cols = |c: &Cluster| Target { first_col: c.first_neuron, ..whole(c.extent, c.down) };

    let table = |table: Table| vec![whole(table.extent, table.tensor)];
    let (predictor, layered) = (layer.predictors.get(expert), layout.layer_embedding);

    match slot.part {
        Part::Embedding => layout.embedding.table().map(table).unwrap_or_default(),
        Part::FinalNorm => bias(layout.final_norm),
        Part::Output => matrix(layout.output),
        Part::LayerEmbedding => layered.map(|it| table(it.table)).unwrap_or_default(),
        Part::LayerProjection => layered.map(|it| matrix(it.projection)).unwrap_or_default(),
        Part::LayerProjectionNorm => bias(layered.map(|it| it.norm)),
        Part::NGramTable => {
            layout.ngram_tables.get(&slot.layer).copied().map(table).unwrap_or_default()
        }
        Part::Gate => clusters.map(|cluster| rows(cluster, cluster.gate)).collect(),
        Part::Up => clusters.map(|cluster| rows(cluster, cluster.up)).collect(),
        Part::Down => clusters.map(cols).collect(),
        Part::PredictorFirst => predictor.map(|p| matrix(p.first.weight)).unwrap_or_default(),
        Part::PredictorFirstBias => bias(predictor.and_then(|p| p.first.bias)),
        Part::PredictorSecond => predictor.map(|p| matrix(p.second.weight)).unwrap_or_default(),
        Part::PredictorSecondBias => bias(predictor.and_then(|p| p.second.bias)),
        part => layer.weights.get(&part).copied().map(matrix).unwrap_or_default(),
    }
}
