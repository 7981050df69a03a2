//! What a policy writes about clusters, besides their [`Heat`](crate::Heat).

use std::ops::Deref;

use bevy_ecs::prelude::*;

/// The clusters that the current layer has to read, in the order in which it will. They start in
/// the order of the pack, and a policy can only rearrange them.
#[derive(Debug, Resource)]
pub struct Misses(pub(crate) Vec<Entity>);

impl Misses {
    /// Reads those with the least `key` first.
    pub fn sort_by_key<K: Ord>(&mut self, mut key: impl FnMut(Entity) -> K) {
        self.0.sort_by_key(|&cluster| key(cluster));
    }

    /// Exchanges two reads, if both exist.
    pub fn swap(&mut self, a: usize, b: usize) {
        if a.max(b) < self.0.len() {
            self.0.swap(a, b);
        }
    }
}

impl Deref for Misses {
    type Target = [Entity];

    fn deref(&self) -> &[Entity] {
        &self.0
    }
}

/// The clusters that later layers are expected to need, most urgent first. It starts each layer empty.
///
/// They are read behind the current layer's misses, for as long as the ring that reads land in has room.
/// What is cached already, or is not a cluster, is passed over.
#[derive(Debug, Resource)]
pub struct Guesses {
    /// Never grows past its first capacity.
    pub(crate) clusters: Vec<Entity>,
    pub(crate) deferred: bool,
}

impl Guesses {
    pub(crate) fn with_room(clusters: usize) -> Self {
        Self { clusters: Vec::with_capacity(clusters), deferred: false }
    }

    /// Adds a cluster to prefetch.
    pub fn push(&mut self, cluster: Entity) {
        self.extend([cluster]);
    }

    /// Holds this layer's prefetches back until its own reads have landed. Sent sooner they would
    /// delay those, on a device that serves its queue together.
    pub fn defer(&mut self) {
        self.deferred = true;
    }
}

impl Extend<Entity> for Guesses {
    fn extend<I: IntoIterator<Item = Entity>>(&mut self, clusters: I) {
        let room = self.clusters.capacity() - self.clusters.len();
        self.clusters.extend(clusters.into_iter().take(room));
    }
}

impl<'a> Extend<&'a Entity> for Guesses {
    fn extend<I: IntoIterator<Item = &'a Entity>>(&mut self, clusters: I) {
        self.extend(clusters.into_iter().copied());
    }
}
