//! Neuron clusters: the unit of reading, caching and computing.

use bevy_ecs::prelude::*;
use ganglion_trace::recording::{ClusterShape, Geometry};

/// A run of feed-forward neurons whose gate, up and down weights are stored together: an expert, a
/// slice of a large one, or a tile of a dense layer.
///
/// A policy gives every cluster a component of its own with
/// `app.register_required_components::<NeuronCluster, Mine>()`.
#[derive(Component, Debug)]
#[component(immutable)]
#[require(Residency, Heat, Placement)]
pub struct NeuronCluster {
    pub(crate) shape: ClusterShape,
    /// Its place among its layer's clusters.
    pub(crate) index: usize,
    /// Of two that are equally hot, the one with the lower number is kept.
    pub(crate) precedence: u32,
}

impl NeuronCluster {
    /// The layer that it belongs to.
    pub fn layer(&self) -> usize {
        self.shape.layer
    }

    /// The expert that it is, or is a slice of. It is 0 in a dense layer.
    pub fn expert(&self) -> usize {
        self.shape.expert
    }

    /// What it takes of the cache.
    #[expect(clippy::misnamed_getters, reason = "policies need no other size")]
    pub fn bytes(&self) -> u64 {
        self.shape.slot_bytes
    }
}

/// How much the retention policy wants a cluster kept. The coldest is evicted first.
///
/// Only the order matters, and any value is safe. It starts at zero. Among equals, the cache keeps
/// the same share of every layer, so that flash has work during all of them.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq)]
pub struct Heat(pub f64);

/// The queue that computes a cluster when it is a hit. A miss is always the sparse queue's.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// The queue that works beside the reads, or the accelerator behind it.
    #[default]
    Dense,
    /// The queue that goes on to the clusters that arrive. It is always the CPU's.
    Sparse,
}

/// A cluster's place in the cache's books. Its weights may be a little behind.
#[derive(Component, Debug, Default)]
pub(crate) struct Residency {
    pub place: Place,
    /// Whether the current layer needs it.
    pub needed: bool,
    /// Whether an accelerator has been computing it from a copy of its own. It is then the first to
    /// be evicted, and is not read ahead.
    pub lent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Place {
    #[default]
    Flash,
    /// In the hot segment, until it is the coldest there.
    Hot,
    /// In the stream segment, for the current layer.
    Used,
    /// In the stream segment, on a guess about a layer that is still to come.
    Ahead,
}

/// The way from a model's layers and experts to its clusters.
#[derive(Component, Debug)]
pub(crate) struct ClusterMap(pub Vec<LayerClusters>);

#[derive(Debug)]
pub(crate) struct LayerClusters {
    /// How many experts a token chooses, unless the layer is dense.
    pub active: Option<usize>,
    /// Each expert's clusters. A dense layer has one expert.
    pub experts: Vec<Vec<Entity>>,
}

impl ClusterMap {
    /// `entities` has one for each of the geometry's clusters.
    pub fn new(geometry: &Geometry, entities: &[Entity]) -> Self {
        let layers = geometry.layers.iter().map(|layer| LayerClusters {
            active: Some(layer.active).filter(|&active| active > 0),
            experts: vec![Vec::new(); layer.experts],
        });
        let mut layers: Vec<_> = layers.collect();
        for (shape, &entity) in geometry.clusters.iter().zip(entities) {
            layers[shape.layer].experts[shape.expert].push(entity);
        }
        Self(layers)
    }
}
