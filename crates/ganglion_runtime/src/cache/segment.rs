//! Cache segments, and the choice of the cluster that gives up its slot.

use std::{
    cmp::Ordering,
    collections::{BinaryHeap, VecDeque},
    mem,
};

use bevy_ecs::prelude::*;

use super::{Clusters, Heat, NeuronCluster, Place, Residency, Urgency};

/// A share of the cache, in bytes. The two segments of a class may each use what the other leaves.
#[derive(Component, Debug, Default)]
pub(crate) struct CacheSegment {
    pub capacity: u64,
    pub used: u64,
}

/// The segment of the clusters that are kept from one layer to the next.
#[derive(Component, Debug)]
#[require(CacheSegment)]
pub(crate) struct Hot {
    /// Those that the current layer does not need, coldest on top.
    spare: BinaryHeap<Claim>,
    /// Whether that has to be worked out again.
    pub stale: bool,
}

impl Hot {
    pub fn new(clusters: usize) -> Self {
        Self { spare: BinaryHeap::with_capacity(clusters), stale: true }
    }
}

/// The segment that reads land in. Once it is full it is a ring: a read waits for the slot of an
/// earlier one, so that a layer with many misses cannot flush the hot segment.
#[derive(Component, Debug)]
#[require(CacheSegment)]
pub(crate) struct Stream {
    /// The clusters whose place is [`Place::Used`], oldest first.
    pub used: VecDeque<Entity>,
    /// The clusters whose place is [`Place::Ahead`], oldest first.
    pub ahead: VecDeque<Entity>,
    /// Their size.
    ahead_bytes: u64,
}

impl Stream {
    pub fn new(clusters: usize) -> Self {
        let list = || VecDeque::with_capacity(clusters);
        Self { used: list(), ahead: list(), ahead_bytes: 0 }
    }
}

/// The two segments of the clusters that share slots.
pub(super) struct Segments<'a, 'w, 's> {
    pub class: usize,
    pub clusters: &'a mut Clusters<'w, 's>,
    pub hot: (&'a mut CacheSegment, &'a mut Hot),
    pub stream: (&'a mut CacheSegment, &'a mut Stream),
}

impl Segments<'_, '_, '_> {
    /// Whether there is room for `bytes` more.
    pub fn has_room(&self, bytes: u64) -> bool {
        let (hot, stream) = (&self.hot.0, &self.stream.0);
        hot.used + stream.used + bytes <= hot.capacity + stream.capacity
    }

    /// Whether guesses may take `bytes` more. They pass their slots on to each other, so without a
    /// limit of their own they would keep for good all that a prefill had lent them.
    pub fn may_guess(&self, bytes: u64) -> bool {
        self.stream.1.ahead_bytes + bytes <= self.stream.0.capacity
    }

    /// Changes a cluster's place. The caller has taken it off any list of the stream's.
    pub fn put(&mut self, cluster: Entity, to: Place) -> Result {
        let (_, shape, mut residency, _) = self.clusters.get_mut(cluster)?;
        let from = mem::replace(&mut residency.place, to);
        let ahead = |place| if place == Place::Ahead { shape.bytes() } else { 0 };
        self.stream.1.ahead_bytes = self.stream.1.ahead_bytes + ahead(to) - ahead(from);
        match from {
            Place::Flash => {}
            Place::Hot => self.hot.0.used -= shape.bytes(),
            Place::Used | Place::Ahead => self.stream.0.used -= shape.bytes(),
        }
        match to {
            Place::Flash => {}
            Place::Hot => self.hot.0.used += shape.bytes(),
            Place::Used | Place::Ahead => self.stream.0.used += shape.bytes(),
        }
        match to {
            Place::Flash | Place::Hot => {}
            Place::Used => self.stream.1.used.push_back(cluster),
            Place::Ahead => self.stream.1.ahead.push_back(cluster),
        }
        Ok(())
    }

    /// Evicts a cluster for a read of `bytes`, if any may be for one of this `urgency`.
    pub fn evict(&mut self, bytes: u64, urgency: Urgency) -> Result<Option<Entity>> {
        let full = self.stream.0.used + bytes > self.stream.0.capacity;
        let coldest = self.coldest_spare();
        let oldest = self.stream.1.used.pop_front_if(|_| full || coldest.is_none());
        let victim = match (oldest, coldest) {
            (Some(oldest), Some(coldest)) if self.claim(oldest)? < coldest => {
                self.put(oldest, Place::Hot)?;
                self.hot.1.spare.pop().map(|claim| claim.cluster)
            }
            (Some(oldest), _) => Some(oldest),
            (None, _) if urgency == Urgency::Prefetch && (full || coldest.is_none()) => None,
            (None, Some(_)) => self.hot.1.spare.pop().map(|claim| claim.cluster),
            // The cache is smaller than the layer: a guess goes, or else a hit once it is computed.
            (None, None) => {
                let guess = self.stream.1.ahead.pop_back();
                guess.or_else(|| Some(claims(self.clusters, self.class, true).max()?.cluster))
            }
        };
        victim.map(|victim| self.put(victim, Place::Flash).map(|()| victim)).transpose()
    }

    /// Only the first call after the order went stale looks at every cluster.
    fn coldest_spare(&mut self) -> Option<Claim> {
        let Hot { spare, stale } = self.hot.1;
        if mem::take(stale) {
            spare.clear();
            spare.extend(claims(self.clusters, self.class, false));
        }
        spare.peek().copied()
    }

    fn claim(&self, cluster: Entity) -> Result<Claim> {
        Ok(Claim::new(self.clusters.get(cluster)?))
    }
}

/// The claims of a class's hot clusters: those that the current layer has `needed`, or the others.
fn claims<'a>(
    clusters: &'a Clusters,
    class: usize,
    needed: bool,
) -> impl Iterator<Item = Claim> + 'a {
    let members = clusters.iter().filter(move |(_, cluster, residency, _)| {
        residency.place == Place::Hot && residency.needed == needed && cluster.shape.class == class
    });
    members.map(Claim::new)
}

/// A cluster's claim to its slot. The weaker is the greater.
#[derive(Clone, Copy, Debug)]
struct Claim {
    cluster: Entity,
    heat: f64,
    precedence: u32,
}

impl Claim {
    fn new(
        (entity, cluster, residency, heat): (Entity, &NeuronCluster, &Residency, &Heat),
    ) -> Self {
        let heat = if residency.lent { f64::NEG_INFINITY } else { heat.0 };
        Self { cluster: entity, heat, precedence: cluster.precedence }
    }
}

impl Ord for Claim {
    fn cmp(&self, other: &Self) -> Ordering {
        other.heat.total_cmp(&self.heat).then(self.precedence.cmp(&other.precedence))
    }
}

impl PartialOrd for Claim {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Claim {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Claim {}
