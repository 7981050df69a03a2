//! What policies write, besides a cluster's [`Heat`](crate::Heat) and [`Placement`](crate::Placement).

use std::ops::Deref;

use bevy_ecs::prelude::*;

use crate::world::Choice;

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
/// They are read behind the current layer's misses, for as long as the stream segment has room.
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

    /// Adds a guess.
    pub fn push(&mut self, cluster: Entity) {
        self.extend([cluster]);
    }

    /// Holds this layer's guesses back until its own reads have landed. Sent sooner they would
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

/// The experts that a replaced predictor sends each row through. It starts each layer empty.
///
/// Unlike a policy's proposals, these decide the answer. A row may take as many different experts
/// as the router would give it, or fewer. Anything else fails the step's requests.
#[derive(Debug, Resource)]
pub struct Prediction(pub(crate) Vec<Choice>);

impl Prediction {
    /// Adds `weight` times an expert's output to a row's.
    pub fn choose(&mut self, row: usize, expert: usize, weight: f32) {
        let [row, expert] = [row, expert].map(|index| u32::try_from(index).unwrap_or(u32::MAX));
        self.0.push(Choice { row, expert, weight });
    }
}
