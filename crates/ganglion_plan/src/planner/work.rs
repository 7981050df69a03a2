//! What a token asks of a model's weights, from its manifest.

use ganglion_model::{Manifest, Tensor};

use crate::{StateShape, tie_break};

/// Weights that a row goes through.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Weights {
    pub bytes: f64,
    pub count: f64,
}

impl Weights {
    fn add(&mut self, share: f64, tensors: impl IntoIterator<Item = Tensor>) {
        for tensor in tensors {
            self.bytes += share * tensor.bytes() as f64;
            self.count += share * tensor.rows as f64 * tensor.cols as f64;
        }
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
    pub fn of(Manifest { architecture, layout, .. }: &Manifest, by_neuron: bool) -> Self {
        let [mut fixed, mut predictors, mut output, mut clusters] = [Weights::default(); 4];
        let (mut routing, mut attention, mut state) = (None, 0.0, 0.0);
        for (spec, layer) in architecture.layers.iter().zip(&layout.layers) {
            fixed.add(1.0, layer.matrices());
            let own = spec.ffn.routing.map(|routing| (spec.ffn.experts(), routing.active));
            let chosen = own.map_or(1.0, |(experts, active)| active as f64 / experts as f64);
            let used = layer.predictors.iter().filter(|_| by_neuron);
            predictors.add(chosen, used.flat_map(|it| [it.first.weight, it.second.weight]));
            routing = routing.or(own);
            attention += spec.mixer.attention().map_or(0, |it| 2 * it.heads * it.head_dim) as f64;
            state +=
                StateShape::of(spec.mixer, architecture.hidden).map_or(0, |it| it.matrices) as f64;
        }
        fixed.add(1.0, layout.layer_embedding.map(|it| it.projection));
        output.add(1.0, [layout.output]);
        let sizes: Vec<_> = layout.clusters().map(|it| it.extent.padded_len() as f64).collect();
        let neurons: usize = layout.clusters().map(|cluster| cluster.neurons).sum();
        (clusters.bytes, clusters.count) =
            (sizes.iter().sum(), 3.0 * neurons as f64 * architecture.hidden as f64);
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

    /// The multiply-adds of one row through `bytes` of clusters.
    pub fn macs(&self, bytes: f64) -> f64 {
        bytes * self.clusters.count / self.clusters.bytes
    }
}
