//! Setting up a cache for a model's geometry, and dividing it among the sizes of cluster.

use std::collections::VecDeque;

use bevy_ecs::prelude::*;
use ganglion_plan::{Tactics, tie_break};
use ganglion_trace::recording::Geometry;

use super::{
    CacheSegment, ClusterMap, Heat, Hot, Needed, NeuronCluster, Place, Residency, Stream, Transfers,
};
use crate::{Counters, Guesses, Misses};

/// The cache's size, and the groups of clusters that share slots.
#[derive(Resource)]
pub(crate) struct Classes {
    /// The model whose clusters these are.
    pub model: Entity,
    /// Zero is no cache at all. Any other size gets at least a slot for each class.
    pub bytes: u64,
    /// The most that a stream segment takes in a prefill.
    pub most_streamed: u64,
    /// What a stream segment takes while decoding.
    pub decode_stream: u64,
    /// See [`Tactics::prefetch_depth`].
    pub prefetch_depth: Option<usize>,
    pub(super) all: Vec<Class>,
}

/// Sizes are in bytes of slots.
#[derive(Clone, Copy)]
pub(super) struct Class {
    pub hot: Entity,
    pub stream: Entity,
    pub largest: u64,
    pub widest_layer: u64,
    pub whole: u64,
}

impl Classes {
    /// Takes up those of the `tactics` that are the cache's.
    pub fn follow(&mut self, tactics: &Tactics) {
        (self.decode_stream, self.prefetch_depth) = (tactics.stream.0, tactics.prefetch_depth);
    }

    /// The smallest cache that works.
    pub fn least(&self) -> u64 {
        self.all.iter().map(|class| class.largest).sum()
    }

    /// A class's share: one slot, and as large a part of its other clusters as any class has.
    pub(super) fn capacity(&self, class: usize) -> u64 {
        let (Class { largest, whole, .. }, least) = (self.all[class], self.least());
        let wanted = self.all.iter().map(|class| class.whole).sum::<u64>() - least;
        let granted = u128::from(self.bytes.saturating_sub(least).min(wanted));
        let share = u128::from(whole - largest) * granted / u128::from(wanted.max(1));
        if self.bytes == 0 { 0 } else { largest + share as u64 }
    }
}

/// Spawns the segments and clusters of `model`, with the first `bytes` of the cache filled: with
/// the hot set, and then the hottest by `heats`, which is empty or has each cluster's to start with.
/// Returns each of the geometry's clusters, and whether it is in the cache.
pub(crate) fn spawn_cache(
    world: &mut World,
    model: Entity,
    geometry: &Geometry,
    tactics: &Tactics,
    heats: &[f32],
    bytes: u64,
) -> Vec<(Entity, bool)> {
    let shapes = &geometry.clusters;
    let count = shapes.iter().map(|shape| shape.class + 1).max().unwrap_or(0);
    let all = (0..count).map(|class| spawn_class(world, geometry, class)).collect();
    let (decode_stream, prefetch_depth) = (tactics.stream.0, tactics.prefetch_depth);
    let classes =
        Classes { model, bytes, most_streamed: u64::MAX, decode_stream, prefetch_depth, all };

    let mut widths = vec![0; geometry.layers.len()];
    let mut next_in = |layer: usize| (widths[layer], widths[layer] += 1).0;
    let indices: Vec<usize> = shapes.iter().map(|shape| next_in(shape.layer)).collect();
    let tie = |&cluster: &usize| {
        tie_break(shapes[cluster].layer, indices[cluster], widths[shapes[cluster].layer])
    };
    let mut order: Vec<usize> = (0..shapes.len()).collect();
    let heat = |cluster: usize| heats.get(cluster).map_or(0.0, |&heat| f64::from(heat));
    order.sort_by(|a, b| heat(*b).total_cmp(&heat(*a)).then(tie(a).total_cmp(&tie(b))));
    order.sort_by_key(|&cluster| tactics.hot_set.binary_search(&(cluster as u32)).is_err());

    let (mut used, mut ranks) = (vec![0; count], vec![(0, false); shapes.len()]);
    for (precedence, cluster) in (0..).zip(order) {
        let (class, bytes) = (shapes[cluster].class, shapes[cluster].slot_bytes);
        let cached = used[class] + bytes <= classes.capacity(class);
        used[class] += if cached { bytes } else { 0 };
        ranks[cluster] = (precedence, cached);
    }
    for (class, used) in classes.all.iter().zip(used) {
        world.entity_mut(class.hot).insert(CacheSegment { capacity: used, used });
    }
    let mut clusters = Vec::new();
    for ((&shape, index), (precedence, cached)) in shapes.iter().zip(indices).zip(ranks) {
        let place = if cached { Place::Hot } else { Place::Flash };
        let cluster = NeuronCluster { shape, index, precedence };
        let books = (Residency { place, ..Residency::default() }, Heat(heat(clusters.len())));
        clusters.push((world.spawn((cluster, books)).id(), cached));
    }

    let entities: Vec<_> = clusters.iter().map(|&(entity, _)| entity).collect();
    world.entity_mut(model).insert((ClusterMap::new(geometry, &entities), Counters::default()));
    let widest = widths.into_iter().max().unwrap_or(0);
    world.insert_resource(classes);
    world.insert_resource(Needed(Vec::with_capacity(widest)));
    world.insert_resource(Misses(Vec::with_capacity(widest)));
    world.insert_resource(Guesses::with_room(shapes.len()));
    world.insert_resource(Transfers(VecDeque::with_capacity(shapes.len())));
    clusters
}

fn spawn_class(world: &mut World, geometry: &Geometry, class: usize) -> Class {
    let members = geometry.clusters.iter().filter(|shape| shape.class == class);
    let mut layers = vec![0; geometry.layers.len()];
    members.clone().for_each(|shape| layers[shape.layer] += shape.slot_bytes);
    Class {
        hot: world.spawn(Hot::new(members.clone().count())).id(),
        stream: world.spawn(Stream::new(members.clone().count())).id(),
        largest: members.map(|shape| shape.slot_bytes).max().unwrap_or(0),
        widest_layer: layers.iter().copied().max().unwrap_or(0),
        whole: layers.iter().sum(),
    }
}
