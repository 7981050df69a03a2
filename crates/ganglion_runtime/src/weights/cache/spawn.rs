//! Setting up the hot segments and their clusters for a model's geometry.

use std::collections::{BinaryHeap, HashMap, VecDeque};

use bevy_ecs::prelude::*;
use ganglion_plan::{Tuning, tie_break};
use ganglion_trace::recording::{ClusterShape, Geometry};

use super::{ClusterCache, Guesses, Hot, Misses, hot::EvictionKey};
use crate::{
    usage::Counters,
    weights::{
        ClusterMap, Heat, NeuronCluster, Place, Residency, Segment, SegmentKind, Slots, Split,
        Transfer, Transfers, WeightGroup,
    },
};

/// The maximum prefill ring in a model with a predictor. Its prefill is compute-bound, and everything that
/// the ring displaces from the segment has to be read again afterwards.
const SPARSE_PREFILL_RING: u64 = 64 << 20;

/// The size of the lists that have an entry for each of this many `clusters`.
pub(crate) fn index_bytes(clusters: usize) -> usize {
    // The ring's two lists, the members, the prefetches and the map.
    clusters * (5 * size_of::<Entity>() + size_of::<EvictionKey>() + size_of::<Transfer>())
}

/// Spawns the segments and clusters of `model`, each cluster with the `extra` for its index. The first
/// `bytes` of the cache count as filled: with the hot set, and then with the hottest.
///
/// Returns the clusters that are in the cache, in that order.
pub(crate) fn spawn_cache<B: Bundle>(
    world: &mut World,
    model: Entity,
    (geometry, tuning, bytes): (&Geometry, &Tuning, u64),
    extra: impl Fn(usize) -> B,
) -> Vec<Entity> {
    let shapes = &geometry.clusters;
    let classes = shapes.iter().map(|shape| shape.class + 1).max().unwrap_or(0);
    let hots: Vec<_> = (0..classes).map(|class| hot_segment(geometry, class)).collect();
    let mut layer_bytes = vec![0; geometry.layers.len()];
    shapes.iter().for_each(|shape| layer_bytes[shape.layer] += shape.slot_bytes);
    let layers = geometry.layers.iter().zip(&layer_bytes);
    let token = layers.map(|(it, bytes)| bytes / it.experts as u64 * it.active.max(1) as u64).sum();
    let split = Split::new(hots.iter().map(|it| it.largest).sum(), layer_bytes.iter().sum(), token);

    let mut widths = vec![0; geometry.layers.len()];
    let indices: Vec<_> = shapes.iter().map(|shape| take(&mut widths[shape.layer], 1)).collect();
    let tie = |&cluster: &usize| {
        tie_break(shapes[cluster].layer, indices[cluster], widths[shapes[cluster].layer])
    };
    let heat = |cluster: usize| geometry.first_heats.get(cluster).map_or(0.0, |&it| f64::from(it));
    let mut order: Vec<usize> = (0..shapes.len()).collect();
    order.sort_by(|a, b| heat(*b).total_cmp(&heat(*a)).then(tie(a).total_cmp(&tie(b))));
    order.sort_by_key(|&cluster| tuning.hot_set.binary_search(&(cluster as u32)).is_err());

    let (mut used, mut ranks) = (vec![0; classes], vec![(0, false); shapes.len()]);
    for (precedence, cluster) in (0..).zip(order) {
        let ClusterShape { class, slot_bytes, .. } = shapes[cluster];
        let is_cached = used[class] + slot_bytes <= hots[class].capacity(bytes, &split);
        used[class] += if is_cached { slot_bytes } else { 0 };
        ranks[cluster] = (precedence, is_cached);
    }
    let spawn = |(hot, used)| world.spawn((hot, Segment::new(SegmentKind::Hot, used))).id();
    let segments: Vec<_> = hots.into_iter().zip(used).map(spawn).collect();

    let (mut members, mut neurons, mut clusters) = (vec![0; classes], HashMap::new(), Vec::new());
    let mut residents = vec![Vec::new(); classes];
    for ((&shape, index), (precedence, is_cached)) in shapes.iter().zip(indices).zip(ranks) {
        let first_neuron =
            take(neurons.entry((shape.layer, shape.expert)).or_default(), shape.neurons);
        let (segment, slot_bytes) = (segments[shape.class], shape.slot_bytes as usize);
        let place = if is_cached { Place::Hot } else { Place::Flash };
        let member = residents[shape.class].len();
        let cluster = world.spawn((
            NeuronCluster { shape, index, first_neuron, precedence },
            WeightGroup { segment, index: take(&mut members[shape.class], 1), slot_bytes },
            Residency { place, member, ..Residency::ON_FLASH },
            Heat(heat(clusters.len())),
            extra(clusters.len()),
        ));
        residents[shape.class].extend(is_cached.then_some(cluster.id()));
        clusters.push((cluster.id(), is_cached.then_some(precedence)));
    }
    for (&segment, residents) in segments.iter().zip(residents) {
        world
            .entity_mut(segment)
            .get_mut::<Hot>()
            .into_iter()
            .for_each(|mut hot| hot.members.extend(&residents));
    }
    world.insert_batch(segments.iter().copied().zip(members.into_iter().map(Slots::new)));

    let entities: Vec<_> = clusters.iter().map(|&(entity, _)| entity).collect();
    let widest = widths.into_iter().max().unwrap_or(0);
    let mut cache = ClusterCache {
        segments,
        bytes,
        is_whole: false,
        prefill_ring: if geometry.read_rates.is_empty() { u64::MAX } else { SPARSE_PREFILL_RING },
        decode_ring: 0,
        prefetch_depth: None,
        needed: Vec::with_capacity(widest),
    };
    cache.follow(tuning);
    let transfers = Transfers(VecDeque::with_capacity(shapes.len()));
    world.entity_mut(model).insert((cache, ClusterMap::new(geometry, &entities), transfers));
    world.entity_mut(model).insert_if_new(Counters::default());
    world.insert_resource(split);
    world.insert_resource(Misses(Vec::with_capacity(widest)));
    world.insert_resource(Guesses::with_room(shapes.len()));
    clusters.retain(|(_, precedence)| precedence.is_some());
    clusters.sort_unstable_by_key(|&(_, precedence)| precedence);
    clusters.into_iter().map(|(entity, _)| entity).collect()
}

/// Adds `count` to a running `total`, and returns what that was before.
fn take(total: &mut usize, count: usize) -> usize {
    std::mem::replace(total, *total + count)
}

fn hot_segment(geometry: &Geometry, class: usize) -> Hot {
    let members = geometry.clusters.iter().filter(|shape| shape.class == class);
    let (count, mut layers) = (members.clone().count(), vec![0; geometry.layers.len()]);
    members.clone().for_each(|shape| layers[shape.layer] += shape.slot_bytes);
    let is_strip = members.clone().any(|shape| shape.neurons == 0);
    let bytes = |strips| {
        let kind = geometry.clusters.iter().filter(|shape| (shape.neurons == 0) == strips);
        kind.map(|shape| shape.slot_bytes as f64).sum::<f64>()
    };
    Hot {
        ring_share: bytes(is_strip) / (bytes(false) + bytes(true)),
        largest: members.map(|shape| shape.slot_bytes).max().unwrap_or(0),
        widest_layer: layers.iter().copied().max().unwrap_or(0),
        whole: layers.iter().sum(),
        used: (VecDeque::with_capacity(count), 0),
        prefetched: (VecDeque::with_capacity(count), 0),
        members: Vec::with_capacity(count),
        spare: BinaryHeap::with_capacity(count),
        ..Hot::default()
    }
}
