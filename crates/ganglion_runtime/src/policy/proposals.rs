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

/// How a cluster's missing neurons are read. Only a model with a predictor has this.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reading {
    /// Each with one read, which its near neighbours share.
    #[default]
    Bundles,
    /// The gate row, and the other two only if the gate is open.
    GateFirst,
    /// Each row with a read of its own, as if the matrices were stored apart.
    Rows,
    /// The whole cluster with one read, as in a model without a predictor.
    Cluster,
}

impl Reading {
    /// In the order of their numbers.
    pub(crate) const ALL: [Self; 4] = [Self::Bundles, Self::GateFirst, Self::Rows, Self::Cluster];
}

/// How a step's cache is divided between whole clusters and single neurons, in bytes. Unless a
/// policy proposes otherwise, it is all for clusters.
#[derive(Debug, Resource)]
pub struct Split {
    pub(crate) cache: u64,
    /// What the hot segment needs in any case.
    pub(crate) least: u64,
    pub(crate) whole: u64,
    pub(crate) token: u64,
    pub(crate) planned: Option<f32>,
    pub(crate) dense_lead: f32,
    pub(crate) proposal: Option<Shares>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shares {
    pub hot: u64,
    pub cold: u64,
}

impl Split {
    pub(crate) const EMPTY: Self = Self {
        cache: 0,
        least: 0,
        whole: 0,
        token: 0,
        planned: None,
        dense_lead: 0.0,
        proposal: None,
    };

    /// What there is to divide.
    pub fn cache_bytes(&self) -> u64 {
        self.cache
    }

    /// The size of all the clusters, which the cache never exceeds.
    pub fn whole_bytes(&self) -> u64 {
        self.whole
    }

    /// The size of the clusters of the experts that one token goes through.
    pub fn token_bytes(&self) -> u64 {
        self.token
    }

    /// What the plan gives the cold segment in a step of this size, if it says.
    pub fn planned_cold_bytes(&self) -> Option<u64> {
        self.planned.map(|share| (self.cache as f64 * f64::from(share)) as u64)
    }

    /// How much more of its resident work an accelerator has been winning than the plan gave it, at
    /// this step's batch size, from -1 to 1. It is 0 without one.
    pub fn dense_lead(&self) -> f32 {
        self.dense_lead
    }

    /// Asks for these sizes. The hot segment keeps a slot in any case, and gives way after that.
    pub fn propose(&mut self, hot: u64, cold: u64) {
        self.proposal = Some(Shares { hot, cold });
    }

    pub(crate) fn granted(&self) -> Shares {
        let Shares { hot, cold } = self.proposal.unwrap_or(Shares { hot: self.cache, cold: 0 });
        let least = self.least.min(self.cache);
        let cold = cold.min(self.cache - least);
        Shares { hot: hot.clamp(least, self.cache - cold), cold }
    }
}
