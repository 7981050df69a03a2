//! What a policy writes about clusters, besides their [`Heat`](crate::Heat).

use std::ops::Deref;

use bevy_ecs::prelude::*;

/// The clusters that the current layer has to read from flash, in read order. They start in file order, and a
/// policy can only reorder them.
#[derive(Debug, Resource)]
pub struct Misses(pub(crate) Vec<Entity>);

impl Misses {
    /// Sorts the reads so that the smallest `key` is read first.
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

/// The clusters to prefetch for later layers, most urgent first. It is empty at the start of each layer.
///
/// They are read after the current layer's misses, while the cache's ring (its space for incoming reads) has
/// room. Entities that are already cached, or are not clusters, are ignored.
#[derive(Debug, Resource)]
pub struct Guesses {
    /// Never grows past its initial capacity.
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

    /// Delays this layer's prefetches until its misses have been read. On a device that serves its queue in
    /// parallel, earlier prefetches would slow those reads down.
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
