//! Cache segments: who holds the arena's slots.

use std::{cmp::Ordering, collections::BinaryHeap, mem};

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;

/// A share of the arena, in slots of one size.
#[derive(Component, Debug)]
pub(crate) struct CacheSegment {
    pub slot_bytes: usize,
    /// How many slots it may hold. A stream segment may also use what its hot one leaves.
    pub capacity: usize,
    /// The clusters that hold its slots, coldest on top.
    members: BinaryHeap<Member>,
    /// Whether a policy may have changed their heat since they were put in order.
    pub stale: bool,
}

/// A cluster and its heat. The colder is the greater.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub cluster: Entity,
    pub heat: f64,
}

impl CacheSegment {
    /// A segment with no capacity yet, and room in its list for `clusters`.
    pub fn new(slot_bytes: usize, clusters: usize) -> Self {
        Self { slot_bytes, capacity: 0, members: BinaryHeap::with_capacity(clusters), stale: true }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn clusters(&self) -> impl Iterator<Item = Entity> {
        self.members.iter().map(|member| member.cluster)
    }

    pub fn insert(&mut self, cluster: Entity, heat: f64) {
        self.members.push(Member { cluster, heat });
    }

    pub fn remove(&mut self, cluster: Entity) {
        if self.members.peek().is_some_and(|top| top.cluster == cluster) {
            self.members.pop();
        } else {
            self.members.retain(|member| member.cluster != cluster);
        }
    }

    /// The coldest member. Only the first call after the order went stale looks at them all.
    pub fn coldest(&mut self, heat_of: impl Fn(Entity) -> f64) -> Option<Member> {
        if mem::take(&mut self.stale) {
            let mut members = mem::take(&mut self.members).into_vec();
            members.iter_mut().for_each(|member| member.heat = heat_of(member.cluster));
            self.members = members.into();
        }
        self.members.peek().copied()
    }
}

impl Ord for Member {
    fn cmp(&self, other: &Self) -> Ordering {
        other.heat.total_cmp(&self.heat)
    }
}

impl PartialOrd for Member {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Member {}

/// The segment that holds what every token needs: attention, norms, routers, the output matrix.
#[derive(Component, Debug)]
pub(crate) struct Fixed(pub Slot);

/// A segment of the clusters that are most worth keeping. The dense queue computes them.
#[derive(Component, Debug)]
pub(crate) struct Hot;

/// A segment that reads land in. A cluster stays in it, and can be hit, until its slot is reused.
#[derive(Component, Debug)]
pub(crate) struct Stream;
