//! Neuron clusters: the unit of reading, caching and computing.

use std::ops::Range;

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_model::Cluster;
use ganglion_trace::recording::{ClusterShape, Geometry, LayerShape};

use crate::step::{Batch, Routes};

/// A run of feed-forward neurons whose gate, up and down weights are read and cached together.
///
/// It is a whole expert, part of a large expert, or part of a dense layer. In a GGUF file that runs in place,
/// a large expert's down weights form separate clusters, which are needed whenever its other clusters are.
///
/// A policy can add its own component to every cluster with
/// `app.register_required_components::<NeuronCluster, Mine>()`.
#[derive(Component, Debug)]
#[component(immutable)]
#[require(Residency = Residency::ON_FLASH, Heat, Placement)]
pub struct NeuronCluster {
    pub(crate) shape: ClusterShape,
    /// Its index among its layer's clusters.
    pub(crate) index: usize,
    /// Its first neuron, counted within its expert.
    pub(crate) first_neuron: usize,
    /// Breaks ties in heat: the cluster with the lower number is kept.
    pub(crate) precedence: u32,
}

impl NeuronCluster {
    /// The layer that it belongs to.
    pub fn layer(&self) -> usize {
        self.shape.layer
    }

    /// The index of the expert that it belongs to, which is 0 in a dense layer.
    pub fn expert(&self) -> usize {
        self.shape.expert
    }

    /// The bytes that it occupies in the cache.
    #[expect(clippy::misnamed_getters, reason = "policies need no other size")]
    pub fn bytes(&self) -> u64 {
        self.shape.slot_bytes
    }

    /// Whether it is a strip of a down matrix, which waits for its expert's other clusters.
    pub(crate) fn is_strip(&self) -> bool {
        self.shape.neurons == 0
    }

    pub(crate) fn neurons(&self) -> Range<usize> {
        self.first_neuron..self.first_neuron + self.shape.neurons
    }
}

/// Where a cluster's matrices lie in its slot.
#[derive(Component)]
pub(crate) struct ClusterTensors(pub Cluster);

/// The retention policy's score for keeping a cluster cached. The lowest (coldest) is evicted first.
///
/// Only the order matters, and any value is safe. It starts at zero. Ties are broken so that the cache keeps
/// the same fraction of every layer, which spreads reads evenly over the layers.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq)]
pub struct Heat(pub f64);

/// Which compute queue handles a cluster when it is a cache hit. Misses always go to the sparse queue.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// The queue that computes while reads are in flight. An NPU may take work from it.
    #[default]
    Dense,
    /// The queue that also computes misses as they arrive. An NPU takes no work from it.
    Sparse,
}

/// A [`NeuronCluster`]'s state in the cache index. The index changes first, so a read may still be pending.
#[derive(Component, Debug)]
pub struct Residency {
    pub(crate) place: Place,
    /// Its index among its segment's members, unless it is on flash.
    pub(crate) member: usize,
    /// Whether the current layer needs it.
    pub(crate) needed: bool,
    /// Whether an accelerator has been computing it from its own copy. It is then evicted first, and is not prefetched.
    pub(crate) accelerated: bool,
}

impl Residency {
    pub(crate) const ON_FLASH: Self =
        Self { place: Place::Flash, member: 0, needed: false, accelerated: false };

    /// Where the cluster is.
    pub fn place(&self) -> Place {
        self.place
    }

    /// Whether an accelerator has been computing the cluster from its own copy.
    pub fn is_accelerated(&self) -> bool {
        self.accelerated
    }
}

/// Where a cluster is, according to its [`Residency`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// Only on flash.
    #[default]
    Flash,
    /// Cached, and evicted when it becomes the coldest in its segment.
    Hot,
    /// Read for the current layer, and still in its segment's ring (the space for incoming reads).
    Used,
    /// Prefetched for a later layer, and still in its segment's ring.
    Prefetched,
}

/// Maps a model's layers and experts to its cluster entities.
#[derive(Component, Debug)]
pub(crate) struct ClusterMap(pub Vec<LayerClusters>);

#[derive(Debug)]
pub(crate) struct LayerClusters {
    pub shape: LayerShape,
    /// By expert. A dense layer has one expert.
    pub clusters: Vec<Entity>,
    /// Where each expert's clusters start, and where the last's end.
    starts: Vec<usize>,
    /// The number of neurons in an expert.
    pub neurons: usize,
    /// How many neurons the layers before it have.
    first_neuron: usize,
}

impl LayerClusters {
    /// An expert's part of `clusters`, which is empty if there is no such expert.
    pub fn of(&self, expert: usize) -> Range<usize> {
        self.starts
            .get(expert..)
            .and_then(|it| it.first_chunk())
            .map_or(0..0, |&[start, end]| start..end)
    }

    /// A neuron's number among all the model's.
    pub fn neuron_id(&self, expert: usize, neuron: usize) -> usize {
        self.first_neuron + expert * self.neurons + neuron
    }
}

impl ClusterMap {
    /// `entities` has one for each of the geometry's clusters.
    pub fn new(geometry: &Geometry, entities: &[Entity]) -> Self {
        let mut order: Vec<_> = geometry.clusters.iter().zip(entities).collect();
        order.sort_by_key(|(shape, _)| (shape.layer, shape.expert));
        let (mut rest, mut first_neuron) = (&order[..], 0);
        let layer = |(layer, &shape): (usize, &LayerShape)| {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|(it, _)| it.layer == layer));
            let start = |expert| own.partition_point(|(it, _)| it.expert < expert);
            let neurons = own[..start(1)].iter().map(|(it, _)| it.neurons).sum();
            let first = first_neuron;
            first_neuron += shape.experts * neurons;
            LayerClusters {
                shape,
                clusters: own.iter().map(|&(_, &entity)| entity).collect(),
                starts: (0..=shape.experts).map(start).collect(),
                neurons,
                first_neuron: first,
            }
        };
        Self(geometry.layers.iter().enumerate().map(layer).collect())
    }
}

/// The clusters that the current layer's routes lead to.
#[derive(SystemParam)]
pub(crate) struct Needs<'w, 's> {
    pub batch: Res<'w, Batch>,
    pub routes: Res<'w, Routes>,
    maps: Query<'w, 's, &'static ClusterMap>,
}

impl Needs<'_, '_> {
    pub fn layers(&self) -> &[LayerClusters] {
        self.maps.get(self.batch.model).map_or(&[], |map| &map.0)
    }

    pub fn layer(&self) -> &LayerClusters {
        &self.layers()[self.batch.layer]
    }

    /// The clusters that the cache has to look up, without duplicates, in file order.
    pub fn clusters(&self) -> impl Iterator<Item = Entity> {
        let (layer, routes) = (self.layer(), &*self.routes);
        let needs_all = self.batch.on_gpu().streams_all;
        let chosen = (0..layer.shape.experts)
            .filter(move |&expert| needs_all || !routes.of(expert).is_empty());
        let whole =
            chosen.flat_map(|expert| layer.of(expert)).filter(|&it| routes.bypass(it).is_none());
        whole.map(|index| layer.clusters[index])
    }
}
