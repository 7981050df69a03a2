//! The cold segment: single neurons, from clusters that are not worth keeping whole.
//!
//! Victims are chosen by a clock, which is close to least recently used and costs a hit one write.
//! As with clusters, a slot is given out when the miss is found, so hits never depend on timing.
//!
//! Its memory comes in chunks of a cluster's size. So it grows by taking over the clusters that the
//! hot segment gives up, neurons and all, with nothing copied or read.

use std::{io, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::{Arena, Buffer, Pages, Slot};
use ganglion_plan::{NeuronFootprint, TRANSIT_SLOTS};

use super::Staging;
use crate::NeuronCluster;
use crate::world::{FlashExtent, LayerId, Ledger};

/// How many turns of the clock a neuron can outlast on the strength of its hits.
const MOST_CREDIT: u8 = 3;

/// Slots are numbered from [`TRANSIT_SLOTS`]. Those below it hold the neurons that are not kept.
#[derive(Component)]
pub(crate) struct Cold {
    slot_bytes: usize,
    chunk_bytes: usize,
    arena: Arena,
    transit: Pages,
    chunks: Vec<Chunk>,
    most_chunks: usize,
    /// How many slots have ever been given out, of those that exist.
    taken: usize,
    /// Each of the model's neurons' slot, or zero.
    slots: Vec<u32>,
    hand: usize,
    /// Counts the layers that have been run.
    pass: u32,
    /// How many slots this pass has used.
    pinned: usize,
}

struct Chunk {
    bundles: Buffer,
    tenants: Box<[Tenant]>,
}

#[derive(Clone, Copy, Default)]
struct Tenant {
    /// A slot has none until its bundle has landed whole.
    neuron: Option<usize>,
    last_pass: u32,
    credit: u8,
}

impl Cold {
    /// An empty segment, which grows by slots of `chunk_bytes` from `arena`.
    pub fn new(footprint: NeuronFootprint, arena: Arena, chunk_bytes: usize) -> io::Result<Self> {
        let slot_bytes = footprint.bundle;
        Ok(Self {
            slot_bytes,
            chunk_bytes,
            arena,
            transit: Pages::new(TRANSIT_SLOTS * slot_bytes)?,
            chunks: Vec::new(),
            most_chunks: 0,
            taken: 0,
            slots: vec![0; footprint.neurons],
            hand: 0,
            pass: 0,
            pinned: 0,
        })
    }

    /// Lets it grow to `bytes`, and gives up what it has beyond that.
    pub fn resize(&mut self, bytes: u64) {
        let numbered = (u32::MAX as usize - TRANSIT_SLOTS) / self.chunk_slots();
        self.most_chunks = (bytes / self.chunk_cost() as u64).min(numbered as u64) as usize;
        for chunk in self.chunks.drain(self.most_chunks.min(self.chunks.len())..) {
            let neurons = chunk.tenants.iter().filter_map(|tenant| tenant.neuron);
            neurons.for_each(|neuron| self.slots[neuron] = 0);
        }
        self.taken = self.taken.min(self.chunks.len() * self.chunk_slots());
    }

    /// Takes over a cluster's `slot`, if it has room for another chunk and this is one. The slot holds
    /// the bundles of `neurons`, of `bundle_bytes` each.
    fn adopt(&mut self, slot: Slot, neurons: Range<usize>, bundle_bytes: usize) {
        let fits = self.chunks.len() < self.most_chunks && slot.capacity() == self.chunk_bytes;
        let is_usable = bundle_bytes == self.slot_bytes;
        let Some(memory) = slot.into_memory().ok().filter(|_| fits) else { return };
        let first = TRANSIT_SLOTS + self.chunks.len() * self.chunk_slots();
        self.add_chunk(memory);
        self.taken = self.chunks.len() * self.chunk_slots();
        for (slot, neuron) in (first..).zip(neurons) {
            if is_usable && !self.holds(neuron) {
                self.keep(slot, neuron);
            }
        }
    }

    /// Starts a layer, which frees the last one's slots for eviction.
    pub fn begin_pass(&mut self) {
        (self.pass, self.pinned) = (self.pass.wrapping_add(1).max(1), 0);
    }

    pub fn holds(&self, neuron: usize) -> bool {
        self.slots[neuron] != 0
    }

    /// A neuron's slot, which then stays for this pass.
    pub fn find(&mut self, neuron: usize) -> Option<usize> {
        let slot = Some(self.slots[neuron] as usize).filter(|&slot| slot != 0)?;
        let (pass, tenant) = (self.pass, self.tenant(slot));
        (tenant.last_pass, tenant.credit) = (pass, MOST_CREDIT.min(tenant.credit + 1));
        self.pinned += 1;
        Some(slot)
    }

    /// An empty slot for this pass, unless it is using them all.
    pub fn claim(&mut self) -> io::Result<Option<usize>> {
        let slot = if self.taken < self.most_chunks * self.chunk_slots() {
            if self.taken == self.chunks.len() * self.chunk_slots() {
                let memory = self.arena.slot(self.chunk_bytes).and_then(|it| it.into_memory().ok());
                self.add_chunk(memory.ok_or(io::ErrorKind::OutOfMemory)?);
            }
            self.taken += 1;
            Some(TRANSIT_SLOTS + self.taken - 1)
        } else {
            self.sweep()
        };
        Ok(slot.inspect(|&slot| {
            let vacant = Tenant { neuron: None, last_pass: self.pass, credit: 0 };
            if let Some(evicted) = std::mem::replace(self.tenant(slot), vacant).neuron {
                self.slots[evicted] = 0;
            }
            self.pinned += 1;
        }))
    }

    /// Records that a slot from [`claim`](Self::claim) now has a neuron's bundle.
    pub fn keep(&mut self, slot: usize, neuron: usize) {
        (self.tenant(slot).neuron, self.slots[neuron]) = (Some(neuron), slot as u32);
    }

    pub fn bundle(&self, slot: usize) -> &[u8] {
        let (pages, at) = match self.locate(slot) {
            Some((chunk, at)) => (&*self.chunks[chunk].bundles, at),
            None => (&*self.transit, slot),
        };
        &pages[at * self.slot_bytes..][..self.slot_bytes]
    }

    pub fn bundle_mut(&mut self, slot: usize) -> &mut [u8] {
        let (pages, at) = match self.locate(slot) {
            Some((chunk, at)) => (&mut *self.chunks[chunk].bundles, at),
            None => (&mut *self.transit, slot),
        };
        &mut pages[at * self.slot_bytes..][..self.slot_bytes]
    }

    fn add_chunk(&mut self, bundles: Buffer) {
        let tenants = vec![Tenant::default(); self.chunk_slots()].into();
        self.chunks.push(Chunk { bundles, tenants });
    }

    /// Moves the hand on to a slot that has no credit left, and that this pass is not using.
    fn sweep(&mut self) -> Option<usize> {
        let steps =
            if self.pinned < self.taken { self.taken * usize::from(MOST_CREDIT + 1) } else { 0 };
        (0..steps).find_map(|_| {
            self.hand = (self.hand + 1) % self.taken;
            let (slot, pass) = (TRANSIT_SLOTS + self.hand, self.pass);
            let tenant = Some(self.tenant(slot)).filter(|tenant| tenant.last_pass != pass)?;
            let credit = tenant.credit;
            tenant.credit = credit.saturating_sub(1);
            (credit == 0).then_some(slot)
        })
    }

    fn tenant(&mut self, slot: usize) -> &mut Tenant {
        let (chunk, at) = self.locate(slot).expect("a slot in transit has no tenant");
        &mut self.chunks[chunk].tenants[at]
    }

    fn locate(&self, slot: usize) -> Option<(usize, usize)> {
        let slot = slot.checked_sub(TRANSIT_SLOTS)?;
        Some((slot / self.chunk_slots(), slot % self.chunk_slots()))
    }

    fn chunk_slots(&self) -> usize {
        self.chunk_bytes / self.slot_bytes
    }

    fn chunk_cost(&self) -> usize {
        self.chunk_bytes + self.chunk_slots() * size_of::<Tenant>() + size_of::<Chunk>()
    }
}

/// Offers the cold segment the slots that the hot one has given up, coldest first, and frees the rest.
pub(super) fn adopt_clusters(
    ledger: Ledger,
    clusters: Query<(&NeuronCluster, &FlashExtent)>,
    mut staging: ResMut<Staging>,
    mut cold: Single<&mut Cold>,
) -> Result {
    for (cluster, slot) in staging.given_up.iter_mut().flat_map(|slots| slots.drain(..)) {
        let (cluster, FlashExtent { shape, .. }) = clusters.get(cluster)?;
        if let Some(bundles) = &ledger.model()?.layer(LayerId(cluster.layer())).bundles {
            let first = bundles.id(shape.expert, shape.first_neuron);
            cold.adopt(slot, first..first + shape.neurons, bundles.bundle.bytes());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ganglion_flash::page_size;

    use super::*;

    /// A segment of `slots` slots, one to a chunk.
    fn segment(slots: usize) -> Cold {
        let mut footprint = NeuronFootprint::default();
        (footprint.bundle, footprint.neurons) = (page_size(), 10);
        let mut cold = Cold::new(footprint, Arena::default(), page_size()).unwrap();
        cold.resize((slots * cold.chunk_cost()) as u64);
        cold
    }

    /// Runs a layer that needs `neurons`, and returns those that it then holds.
    fn run(cold: &mut Cold, neurons: &[usize]) -> Vec<usize> {
        cold.begin_pass();
        let missing: Vec<_> =
            neurons.iter().filter(|&&neuron| cold.find(neuron).is_none()).collect();
        for &neuron in missing {
            cold.claim().unwrap().inspect(|&slot| cold.keep(slot, neuron));
        }
        (0..10).filter(|&neuron| cold.holds(neuron)).collect()
    }

    #[test]
    fn a_neuron_that_was_used_again_outlasts_those_that_were_not() {
        let mut cold = segment(3);
        run(&mut cold, &[0, 1, 2]);
        run(&mut cold, &[1]);
        assert_eq!(run(&mut cold, &[3, 4]), [1, 3, 4]);
    }

    #[test]
    fn a_layer_never_evicts_what_it_needs() {
        let mut cold = segment(3);
        run(&mut cold, &[0, 1, 2]);
        assert_eq!(run(&mut cold, &[0, 2, 5, 6, 7]), [0, 2, 5]);
    }

    #[test]
    fn shrinking_frees_memory_and_forgets_what_was_in_it() {
        let mut cold = segment(3);
        run(&mut cold, &[0, 1, 2]);
        cold.resize(3 * cold.chunk_cost() as u64 - 1);
        assert_eq!((run(&mut cold, &[]), cold.chunks.len()), (vec![0, 1], 2));
        cold.resize(0);
        assert_eq!((run(&mut cold, &[3]), cold.arena.live_bytes()), (vec![], 0));
    }
}
