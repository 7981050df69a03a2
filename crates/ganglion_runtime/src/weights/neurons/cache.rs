//! The cold segment's index: which neuron is in which slot.
//!
//! As with clusters, a slot is assigned when the miss is found, so hits never depend on timing. The segment
//! grows in chunks of a cluster's size, so it can adopt a cluster that a hot segment evicts, with its
//! neurons, without copying or reading anything.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_flash::{Arena, Buffer};

use super::Reading;
use crate::{
    compute::Allocator,
    weights::{ClusterCache, ClusterMap, NeuronCluster, Segment, Split, Transfers},
};

/// Stands for no neuron, and for no slot.
const NONE: u32 = u32::MAX;

/// A neuron that some row needs, and the location of its bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Located {
    pub expert: u32,
    pub neuron: u32,
    pub place: u32,
}

/// A neuron that the current layer needs, of a cluster that is not in memory.
#[derive(Clone, Copy)]
pub(crate) struct Neuron {
    /// Its place is its slot, if it has one.
    pub at: Located,
    /// Its number among all the model's.
    pub id: u32,
    pub cluster: Entity,
    pub reading: Reading,
}

impl Neuron {
    pub fn slot(&self) -> Option<usize> {
        (self.at.place != NONE).then_some(self.at.place as usize)
    }
}

/// The cache of single neurons, which a policy in [`Stage::NeuronRetention`](crate::Stage) evicts from.
/// Access it with a `Single<&mut NeuronCache>`.
///
/// Slots are numbered from 0, and neurons by layer and then by expert. Misses take empty slots automatically.
/// A miss that gets no slot is still read and computed, but is not cached. No sequence of calls can change
/// the model's output.
#[derive(Component)]
pub struct NeuronCache {
    tenants: Vec<Tenant>,
    empty: Vec<u32>,
    /// The slot of each of the model's neurons.
    slots: Vec<u32>,
    bundle_bytes: usize,
    chunk_bytes: usize,
    most_chunks: usize,
    /// Counts the layers that have been run.
    pass: u32,
    pub(crate) hits: Vec<Neuron>,
    pub(crate) misses: Vec<Neuron>,
    /// The misses that are still waiting for a slot. Earlier misses have one.
    waiting: Range<usize>,
    /// How many neurons this layer missed, including those whose clusters are read whole.
    pub(crate) missed: u64,
    /// The clusters whose slots have become chunks in this step, each with the chunk's index.
    pub(crate) adopted: Vec<(Entity, usize)>,
}

#[derive(Clone, Copy)]
struct Tenant {
    /// Set only once the slot's whole bundle has been read.
    neuron: u32,
    last_pass: u32,
    heat: f32,
}

impl NeuronCache {
    /// How many slots there are.
    pub fn slots(&self) -> usize {
        self.tenants.len()
    }

    /// How many more slots to evict: the misses that still need one, limited to the slots that this layer is not using.
    pub fn shortfall(&self) -> usize {
        self.waiting.len().min(self.slots() - self.hits.len() - self.waiting.start)
    }

    /// The neuron in `slot`, or `None` if the slot is empty.
    pub fn neuron(&self, slot: usize) -> Option<usize> {
        self.tenants.get(slot).filter(|it| it.neuron != NONE).map(|it| it.neuron as usize)
    }

    /// How many layers have run since the neuron in `slot` was last needed. At 0 it cannot be evicted.
    pub fn idle(&self, slot: usize) -> u32 {
        self.tenants.get(slot).map_or(0, |tenant| self.pass.wrapping_sub(tenant.last_pass))
    }

    /// The policy's own score for the neuron in `slot`. It is 0 when the neuron arrives.
    pub fn heat(&self, slot: usize) -> f32 {
        self.tenants.get(slot).map_or(0.0, |tenant| tenant.heat)
    }

    /// Sets the policy's score for the neuron in `slot`.
    pub fn set_heat(&mut self, slot: usize, heat: f32) {
        self.tenants.get_mut(slot).into_iter().for_each(|tenant| tenant.heat = heat);
    }

    /// Applies `update` to the heat of each neuron that was a hit in this layer.
    pub fn update_hits(&mut self, mut update: impl FnMut(f32) -> f32) {
        for hit in &self.hits {
            let heat = &mut self.tenants[hit.at.place as usize].heat;
            *heat = update(*heat);
        }
    }

    /// The neuron that the next eviction makes room for.
    pub fn next_miss(&self) -> Option<usize> {
        self.misses[self.waiting.clone()].first().map(|miss| miss.id as usize)
    }

    /// Sorts the misses so that the neuron with the smallest `key` gets a slot first.
    pub fn sort_misses_by_key<K: Ord>(&mut self, mut key: impl FnMut(usize) -> K) {
        self.misses[self.waiting.clone()].sort_unstable_by_key(|it| (key(it.id as usize), it.id));
    }

    /// Evicts the neuron in `slot`, and gives the slot to the next miss. Returns false, and does nothing, if
    /// no miss is waiting or this layer needs the slot.
    pub fn evict(&mut self, slot: usize) -> bool {
        let is_possible = self.idle(slot) > 0 && !self.waiting.is_empty();
        if is_possible {
            self.forget(slot);
            self.tenants[slot] = Tenant { neuron: NONE, last_pass: self.pass, heat: 0.0 };
            self.misses[self.waiting.start].at.place = slot as u32;
            self.waiting.start += 1;
        }
        is_possible
    }
}

impl NeuronCache {
    /// An empty index for a model with this many `neurons`, of which `widest` are in its widest layer.
    pub(super) fn declare(
        alloc: &mut Allocator,
        (neurons, widest): (usize, usize),
        (bundle_bytes, chunk_bytes): (usize, usize),
    ) -> Self {
        Self {
            tenants: Vec::new(),
            empty: Vec::new(),
            slots: alloc.repeat(neurons, |_| NONE),
            bundle_bytes,
            chunk_bytes,
            most_chunks: 0,
            pass: 0,
            hits: alloc.list(widest),
            misses: alloc.list(widest),
            waiting: 0..0,
            missed: 0,
            adopted: Vec::new(),
        }
    }

    pub(crate) fn holds(&self, neuron: usize) -> bool {
        self.slots[neuron] != NONE
    }

    pub(super) fn chunks(&self) -> usize {
        self.slots() / self.chunk_slots()
    }

    /// Starts a layer. The previous layer's slots become evictable, and any that it never filled become empty.
    pub(super) fn begin_pass(&mut self) {
        let unfilled = self.misses.drain(..).filter_map(|miss| miss.slot());
        self.empty
            .extend(unfilled.filter(|&it| self.tenants[it].neuron == NONE).map(|it| it as u32));
        self.hits.clear();
        (self.pass, self.waiting, self.missed) = (self.pass.wrapping_add(1), 0..0, 0);
    }

    /// Lists a needed `neuron` as a hit, or as a miss.
    pub(super) fn look_up(&mut self, mut neuron: Neuron) {
        neuron.at.place = self.slots[neuron.id as usize];
        match neuron.slot() {
            Some(slot) => {
                self.tenants[slot].last_pass = self.pass;
                self.hits.push(neuron);
            }
            None => self.misses.push(neuron),
        }
    }

    /// Lets the misses be kept, and gives them the slots that are empty or can be added.
    pub(super) fn admit_misses(&mut self) {
        self.waiting = 0..self.misses.len();
        while !self.waiting.is_empty() {
            if self.empty.is_empty() && self.chunks() < self.most_chunks {
                self.add_chunk(0..0);
            }
            let Some(slot) = self.empty.pop() else { return };
            self.evict(slot as usize);
        }
    }

    /// Ends the policy's stage, and puts the misses back in file order.
    pub(crate) fn close(&mut self) {
        self.waiting.end = self.waiting.start;
        self.misses.sort_unstable_by_key(|miss| miss.id);
    }

    /// Records that the slot of a `miss`, if it has one, now has its whole bundle.
    pub(crate) fn keep(&mut self, miss: Neuron) {
        if let Some(slot) = miss.slot() {
            (self.tenants[slot].neuron, self.slots[miss.id as usize]) = (miss.id, slot as u32);
        }
    }

    /// Empties a `chunk` whose neurons could not be read.
    pub(super) fn forget_chunk(&mut self, chunk: usize) {
        for slot in chunk * self.chunk_slots()..(chunk + 1) * self.chunk_slots() {
            self.empty.extend(self.neuron(slot).map(|_| slot as u32));
            self.forget(slot);
        }
    }

    /// Sets the capacity to `bytes`, and evicts whatever exceeds it.
    fn resize(&mut self, bytes: u64) {
        let numbered = (1 << 31) / self.chunk_slots();
        let most_chunks = (bytes / self.chunk_cost() as u64).min(numbered as u64) as usize;
        self.begin_pass();
        if std::mem::replace(&mut self.most_chunks, most_chunks) != most_chunks {
            let slots = most_chunks * self.chunk_slots();
            (slots..self.slots()).for_each(|slot| self.forget(slot));
            self.tenants.truncate(slots);
            self.empty.retain(|&slot| (slot as usize) < slots);
            self.tenants.shrink_to(slots);
            self.empty.shrink_to(slots);
            // No more can be filled than the model has neurons, whatever size a replay is given.
            let slots = slots.min(self.slots.len());
            self.tenants.reserve_exact(slots.saturating_sub(self.tenants.len()));
            self.empty.reserve_exact(slots.saturating_sub(self.empty.len()));
        }
    }

    /// Adds a chunk that starts with the bundles of `neurons`.
    fn add_chunk(&mut self, mut neurons: Range<usize>) {
        for slot in self.slots() as u32..(self.slots() + self.chunk_slots()) as u32 {
            let neuron = neurons.next().filter(|&neuron| !self.holds(neuron));
            match neuron {
                Some(neuron) => self.slots[neuron] = slot,
                None => self.empty.push(slot),
            }
            let neuron = neuron.map_or(NONE, |neuron| neuron as u32);
            self.tenants.push(Tenant { neuron, last_pass: self.pass.wrapping_sub(1), heat: 0.0 });
        }
    }

    fn forget(&mut self, slot: usize) {
        self.neuron(slot).into_iter().for_each(|neuron| self.slots[neuron] = NONE);
        self.tenants[slot].neuron = NONE;
    }

    fn chunk_slots(&self) -> usize {
        self.chunk_bytes / self.bundle_bytes
    }

    fn chunk_cost(&self) -> usize {
        let records = self.chunk_slots() * size_of::<(Tenant, u32)>();
        self.chunk_bytes + records + size_of::<Option<Buffer>>() + Arena::SLOT_RECORD_BYTES
    }
}

/// Resizes the cold segment for this step. While it has room, it adopts the slots that the hot segments have
/// just evicted, coldest first.
pub(super) fn resize(
    split: Res<Split>,
    clusters: Query<&NeuronCluster>,
    model: Single<(&ClusterMap, &mut Transfers), With<ClusterCache>>,
    cold: Single<(&mut Segment, &mut NeuronCache)>,
) {
    let ((map, mut transfers), (mut segment, mut cache)) = (model.into_inner(), cold.into_inner());
    segment.capacity = split.granted().cold;
    cache.resize(segment.capacity);
    cache.adopted.clear();
    transfers.retain(|transfer| {
        let released = transfer.from.filter(|_| transfer.to.is_none());
        let Some((entity, cluster)) = released.and_then(|it| Some((it, clusters.get(it).ok()?)))
        else {
            return true;
        };
        let (layer, chunk) = (&map.0[cluster.layer()], cache.chunks());
        let fits = chunk < cache.most_chunks && cluster.bytes() == cache.chunk_bytes as u64;
        if fits {
            let first = layer.neuron_id(cluster.expert(), cluster.first_neuron);
            let is_usable = layer.shape.bundle_bytes == cache.bundle_bytes;
            cache.add_chunk(first..first + if is_usable { cluster.shape.neurons } else { 0 });
            cache.adopted.push((entity, chunk));
        }
        !fits
    });
    segment.used = (cache.chunks() * cache.chunk_cost()) as u64;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cache of three slots, one to a chunk, with the first three of ten neurons.
    fn filled() -> NeuronCache {
        let mut cache = NeuronCache::declare(&mut Allocator::default(), (10, 10), (64, 64));
        cache.resize(3 * cache.chunk_cost() as u64);
        run(&mut cache, &[0, 1, 2]);
        cache
    }

    /// Runs a layer that needs `neurons` and tries to evict from every slot. Returns what it then holds.
    fn run(cache: &mut NeuronCache, neurons: &[u32]) -> Vec<usize> {
        cache.begin_pass();
        for &id in neurons {
            let at = Located { expert: 0, neuron: id, place: 0 };
            cache.look_up(Neuron {
                at,
                id,
                cluster: Entity::PLACEHOLDER,
                reading: Reading::Bundles,
            });
        }
        cache.admit_misses();
        let shortfall = cache.shortfall();
        assert_eq!((0..9).filter(|&slot| cache.evict(slot)).count(), shortfall);
        cache.misses.clone().into_iter().for_each(|miss| cache.keep(miss));
        (0..10).filter(|&neuron| cache.holds(neuron)).collect()
    }

    #[test]
    fn a_layer_never_evicts_what_it_needs() {
        assert_eq!(run(&mut filled(), &[0, 2, 5, 6, 7]), [0, 2, 5]);
    }

    #[test]
    fn shrinking_forgets_what_was_in_the_last_chunks() {
        let mut cache = filled();
        cache.resize(3 * cache.chunk_cost() as u64 - 1);
        assert_eq!((run(&mut cache, &[]), cache.chunks()), (vec![0, 1], 2));
        cache.resize(0);
        assert!(run(&mut cache, &[3]).is_empty());
    }
}
