//! Cache segments: who holds the arena's slots.

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;

/// A share of the arena, in slots of one size.
#[derive(Component, Debug)]
pub(crate) struct CacheSegment {
    pub slot_bytes: usize,
    /// How many slots it may hold. A stream segment may also use what its hot one leaves.
    pub capacity: usize,
    /// The clusters that hold its slots.
    pub clusters: Vec<Entity>,
}

impl CacheSegment {
    /// A segment with no capacity yet, and room in its list for `clusters`.
    pub fn new(slot_bytes: usize, clusters: usize) -> Self {
        Self { slot_bytes, capacity: 0, clusters: Vec::with_capacity(clusters) }
    }

    pub fn remove(&mut self, cluster: Entity) {
        self.clusters.retain(|&member| member != cluster);
    }
}

/// The segment that holds what every token needs: attention, norms, routers, the output matrix.
#[derive(Component, Debug)]
pub(crate) struct Fixed(pub Slot);

/// A segment of the clusters that are most worth keeping. The dense queue computes them.
#[derive(Component, Debug)]
pub(crate) struct Hot;

/// A segment that reads land in. A cluster stays in it, and can be hit, until its slot is reused.
#[derive(Component, Debug)]
pub(crate) struct Stream;
