//! A hot segment, and the choice of which cluster to evict.
//!
//! Reads go into a part of the segment called the ring. Once the ring is full, a read waits for the slot of
//! an earlier read, so that a layer with many misses cannot flush the rest. A cluster leaves the ring without
//! being copied.

use std::{
    cmp::Ordering,
    collections::{BinaryHeap, VecDeque, binary_heap::PeekMut},
    mem,
};

use bevy_ecs::prelude::*;

use super::{Clusters, Heat, NeuronCluster, Place, Residency, Segment, Split, Urgency};
use crate::weights::SegmentKind;

/// The segment of the clusters that have one size of slot. Sizes are in bytes of slots.
#[derive(Component, Debug, Default)]
#[require(Segment::new(SegmentKind::Hot, 0))]
pub(crate) struct Hot {
    /// The sizes of its largest cluster, of its largest layer, and of all its clusters.
    pub largest: u64,
    pub widest_layer: u64,
    pub whole: u64,
    /// Its share of the ring for decoding. Strips divide that with the other clusters of their layers.
    pub ring_share: f64,
    pub ring_capacity: u64,
    /// The clusters whose place is [`Place::Used`], oldest first, and their size.
    pub used: (VecDeque<Entity>, u64),
    /// The same for [`Place::Prefetched`].
    pub prefetched: (VecDeque<Entity>, u64),
    /// All the clusters that it has, in no order. Each knows its [place here](Residency::member).
    pub members: Vec<Entity>,
    /// Eviction candidates: the clusters outside the ring, with some stale entries. It never reallocates.
    pub spare: BinaryHeap<EvictionKey>,
    pub ranking: Ranking,
}

/// How long [`Hot::spare`] stays valid. Rebuilding it visits every member, so that is done only on demand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ranking {
    #[default]
    Stale,
    ThisLayer,
    NextLayer,
}

impl Hot {
    /// Its share of a cache of `bytes`: one slot, plus the same fraction of its other clusters as every segment gets.
    pub fn capacity(&self, bytes: u64, &Split { least, whole, .. }: &Split) -> u64 {
        let granted = u128::from(bytes.clamp(least, whole) - least);
        let share =
            u128::from(self.whole - self.largest) * granted / u128::from(whole - least).max(1);
        if bytes == 0 { 0 } else { self.largest + share as u64 }
    }

    /// Adds a cluster's new claim to the ranking, if that is being kept and has room.
    pub fn rerank(&mut self, claim: EvictionKey) {
        if self.ranking != Ranking::Stale && self.spare.len() < self.spare.capacity() {
            self.spare.push(claim);
        } else {
            self.ranking = Ranking::Stale;
        }
    }
}

/// A hot segment with its clusters.
pub(super) struct HotIndex<'a, 'w, 's> {
    pub segment: &'a mut Segment,
    pub hot: &'a mut Hot,
    pub clusters: &'a mut Clusters<'w, 's>,
}

impl HotIndex<'_, '_, '_> {
    /// Whether there is room for `bytes` more.
    pub fn has_room(&self, bytes: u64) -> bool {
        self.segment.used + bytes <= self.segment.capacity
    }

    /// Whether prefetches may take `bytes` more. They reuse each other's slots, so without their own limit
    /// they would permanently keep all the room that a prefill had given them.
    pub fn may_prefetch(&self, bytes: u64) -> bool {
        self.hot.prefetched.1 + bytes <= self.hot.ring_capacity
    }

    /// Changes a cluster's place. The caller has taken it off any list of the ring's.
    pub fn put(&mut self, cluster: Entity, to: Place) -> Result {
        if to == Place::Hot {
            self.hot.rerank(EvictionKey::new(self.clusters.get(cluster)?));
        }
        let (_, shape, mut residency, _) = self.clusters.get_mut(cluster)?;
        let (from, Hot { used, prefetched, members, .. }) =
            (mem::replace(&mut residency.place, to), &mut *self.hot);
        let bytes = |is_there: bool| if is_there { shape.bytes() } else { 0 };
        self.segment.used =
            self.segment.used + bytes(to != Place::Flash) - bytes(from != Place::Flash);
        for ((list, size), place) in [(used, Place::Used), (prefetched, Place::Prefetched)] {
            *size = *size + bytes(to == place) - bytes(from == place);
            list.extend((to == place).then_some(cluster));
        }
        if from == Place::Flash {
            residency.member = members.len();
            members.push(cluster);
        } else if to == Place::Flash {
            let member = residency.member;
            members.swap_remove(member);
            if let Some(&moved) = members.get(member) {
                self.clusters.get_mut(moved)?.2.member = member;
            }
        }
        Ok(())
    }

    /// Resolves the prefetches for a `layer` that has just been looked up as useful or wasted.
    pub fn begin_layer(&mut self, layer: usize) -> Result {
        if self.hot.ranking == Ranking::NextLayer {
            self.hot.ranking = Ranking::ThisLayer;
        }
        for _ in 0..self.hot.prefetched.0.len() {
            let Some(entity) = self.hot.prefetched.0.pop_front() else { break };
            let (_, cluster, residency, _) = self.clusters.get(entity)?;
            let place = match (cluster.layer() == layer, residency.needed) {
                (false, _) => Place::Prefetched,
                (true, true) => Place::Used,
                (true, false) => Place::Hot,
            };
            self.put(entity, place)?;
        }
        Ok(())
    }

    pub fn end_layer(&mut self) -> Result {
        if self.hot.ranking != Ranking::NextLayer {
            self.hot.ranking = Ranking::Stale;
        }
        while let Some(used) = self.hot.used.0.pop_front() {
            self.put(used, Place::Hot)?;
        }
        Ok(())
    }

    /// Evicts a cluster for a read of `bytes`, if any may be for one of this `urgency`.
    pub fn evict(&mut self, bytes: u64, urgency: Urgency) -> Result<Option<Entity>> {
        let is_full = self.hot.used.1 + self.hot.prefetched.1 + bytes > self.hot.ring_capacity;
        let coldest = self.coldest_spare();
        let oldest = self.hot.used.0.pop_front_if(|_| is_full || coldest.is_none());
        let victim = match (oldest, coldest) {
            (Some(oldest), Some(coldest))
                if EvictionKey::new(self.clusters.get(oldest)?) < coldest =>
            {
                self.put(oldest, Place::Hot)?;
                Some(coldest.cluster)
            }
            (Some(oldest), _) => Some(oldest),
            (None, _) if urgency == Urgency::Prefetch && (is_full || coldest.is_none()) => None,
            (None, Some(coldest)) => Some(coldest.cluster),
            // The cache is smaller than the layer: a prefetch goes, or else a hit once it is computed.
            (None, None) => {
                let prefetched = self.hot.prefetched.0.pop_back();
                prefetched.or_else(|| Some(claims(self.clusters, &self.hot.members).max()?.cluster))
            }
        };
        victim.map(|victim| self.put(victim, Place::Flash).map(|()| victim)).transpose()
    }

    /// The coldest cluster outside the ring that the current layer does not need.
    fn coldest_spare(&mut self) -> Option<EvictionKey> {
        let Hot { spare, ranking, members, .. } = self.hot;
        if *ranking == Ranking::Stale {
            *ranking = Ranking::ThisLayer;
            spare.clear();
            spare.extend(claims(self.clusters, members));
        }
        loop {
            let mut top = spare.peek_mut()?;
            let item = self.clusters.get(top.cluster).ok();
            match item
                .filter(|(_, _, it, _)| it.place == Place::Hot && !it.needed)
                .map(EvictionKey::new)
            {
                Some(claim) if claim == *top => return Some(claim),
                // Its heat has been written since it was ranked.
                Some(claim) => *top = claim,
                None => _ = PeekMut::pop(top),
            }
        }
    }
}

/// The claims of those of a segment's `members` that are outside the ring.
fn claims<'a>(
    clusters: &'a Clusters,
    members: &'a [Entity],
) -> impl Iterator<Item = EvictionKey> + 'a {
    let members = members.iter().filter_map(|&member| clusters.get(member).ok());
    members.filter(|(_, _, it, _)| it.place == Place::Hot).map(EvictionKey::new)
}

/// A cluster's eviction priority. Ordered so that a heap pops the coldest first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EvictionKey {
    cluster: Entity,
    heat: f64,
    precedence: u32,
}

impl EvictionKey {
    pub fn new(
        (entity, cluster, residency, heat): (Entity, &NeuronCluster, &Residency, &Heat),
    ) -> Self {
        let heat = if residency.accelerated { f64::NEG_INFINITY } else { heat.0 };
        Self { cluster: entity, heat, precedence: cluster.precedence }
    }
}

impl Ord for EvictionKey {
    fn cmp(&self, other: &Self) -> Ordering {
        other.heat.total_cmp(&self.heat).then(self.precedence.cmp(&other.precedence))
    }
}

impl PartialOrd for EvictionKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for EvictionKey {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for EvictionKey {}
