//! The weights and arithmetic that a token needs, from the model's manifest.

use ganglion_model::{Manifest, Tensor};

use crate::{FormatCost, StateShape, tie_break};

/// Weights that a row goes through.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Weights {
    pub bytes: f64,
    pub count: f64,
    /// The sums of their [`FormatCost`]s.
    first_row: f64,
    next_row: f64,
}

impl Weights {
    fn add(&mut self, costs: &[FormatCost], share: f64, tensors: impl IntoIterator<Item = Tensor>) {
        for tensor in tensors {
            let count = share * tensor.rows as f64 * tensor.cols as f64;
            let cost = costs.iter().find(|cost| cost.format == tensor.format);
            self.bytes += share * tensor.bytes() as f64;
            self.count += count;
            self.first_row += count * cost.map_or(1.0, |cost| cost.first_row);
            self.next_row += count * cost.map_or(1.0, |cost| cost.next_row);
        }
    }

    /// The work of taking `rows` rows through them, in multiply-adds of a batch in `Q4_0`.
    pub fn macs(&self, rows: f64) -> f64 {
        self.first_row + (rows - 1.0) * self.next_row
    }
}

/// Sizes are of the whole model, and its layers are taken to be alike.
#[derive(Clone, Debug)]
pub(super) struct Work {
    pub layers: f64,
    /// Mixers, routers and shared experts.
    pub fixed: Weights,
    /// Those of the predictors that one row uses.
    pub predictors: Weights,
    pub output: Weights,
    /// All the clusters.
    pub clusters: Weights,
    /// The size of each of them.
    pub sizes: Vec<f64>,
    /// The [`tie_break`] of each.
    pub tie_breaks: Vec<f64>,
    /// The size of a bundle, if clusters are made of them.
    pub bundle: Option<f64>,
    /// How many experts a layer has and how many a row chooses, if there are routers.
    pub routing: Option<(usize, usize)>,
    /// The multiply-adds of attention for one row and one earlier position.
    pub attention: f64,
    /// The number of floats in the matrices of a sequence's recurrent state.
    pub state: f64,
}

impl Work {
    pub fn of(manifest: &Manifest, by_neuron: bool, costs: &[FormatCost]) -> Self {
        let Manifest { architecture, layout, .. } = manifest;
        let [mut fixed, mut predictors, mut output, mut clusters] = [Weights::default(); 4];
        let (mut routing, mut attention, mut state) = (None, 0.0, 0.0);
        for (spec, layer) in architecture.layers.iter().zip(&layout.layers) {
            fixed.add(costs, 1.0, layer.matrices());
            let own = spec.ffn.routing.map(|routing| (spec.ffn.experts(), routing.active));
            let chosen = own.map_or(1.0, |(experts, active)| active as f64 / experts as f64);
            let used = layer.predictors.iter().filter(|_| by_neuron);
            predictors.add(costs, chosen, used.flat_map(|it| [it.first.weight, it.second.weight]));
            routing = routing.or(own);
            attention += spec.mixer.attention().map_or(0, |it| 2 * it.heads * it.head_dim) as f64;
            state +=
                StateShape::of(spec.mixer, architecture.hidden).map_or(0, |it| it.matrices) as f64;
        }
        fixed.add(costs, 1.0, layout.layer_embedding.map(|it| it.projection));
        output.add(costs, 1.0, [layout.output]);
        let sizes: Vec<_> = layout.clusters().map(|it| it.extent.padded_len() as f64).collect();
        clusters.add(costs, 1.0, layout.clusters().flat_map(|it| [it.gate, it.up, it.down]));
        clusters.bytes = sizes.iter().sum();
        let tie_breaks = layout.layers.iter().enumerate().flat_map(|(layer, own)| {
            (0..own.clusters.len()).map(move |index| tie_break(layer, index, own.clusters.len()))
        });
        let bundles = layout.clusters().filter_map(|cluster| cluster.bundle());
        Self {
            layers: layout.layers.len() as f64,
            fixed,
            predictors,
            output,
            clusters,
            sizes,
            tie_breaks: tie_breaks.collect(),
            bundle: bundles.map(|bundle| bundle.bytes() as f64).next(),
            routing,
            attention,
            state,
        }
    }

    /// The mean size of a cluster.
    pub fn cluster(&self) -> f64 {
        self.clusters.bytes / self.sizes.len() as f64
    }

    /// The work of a step that needs `needed` bytes of clusters, and whose rows go through `routed`
    /// bytes in all.
    pub fn macs(&self, needed: f64, routed: f64) -> f64 {
        self.clusters.macs(routed / needed.max(1.0)) * needed / self.clusters.bytes
    }
}
